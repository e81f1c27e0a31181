"""Engines that stop while their server answers on."""

import asyncio
import itertools

import aiohttp
import pytest

from lbproxy.fleet import health, stalls
from tests.admin.control import ADAPTER, LOAD, delay
from tests.support.backend import DONE, TOKEN, answer, hold
from tests.support.engine import engines, fleet
from tests.support.lab import PATIENCE, chat, until

STREAM = chat(stream=True)
STILL = "vllm:generation_tokens_total 7\n"


async def probes(backend, count):
    """Lets several stall timeouts pass, by the backend's own count of probes."""
    reads = len(backend.reads)
    await until(lambda: sum(r.target == "/health" for r in backend.reads[reads:]) >= count)


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_stall_moves_waiting_requests_and_cuts_begun_streams(lab, workers):
    frozen, spare = await lab.backend(behave=hold), await lab.backend(models=["not yet"])
    proxy = await lab.process([frozen, spare], stall_timeout=1.5, workers=workers, resume="off")
    calls = []
    for body in (STREAM, STREAM, chat()):
        calls.append(proxy.begin(body))
        request = await lab.arrival()
        if len(calls) == 1:
            request.open_stream(TOKEN)
    spare.models = ["m"]
    with pytest.raises(aiohttp.ClientPayloadError):
        await calls[0]
    assert {(await call).headers["x-lbproxy-backend"] for call in calls[1:]} == {spare.url}
    assert await proxy.metric("backend_up", backend=frozen.url) == 0
    assert {await proxy.where(chat(str(n))) for n in range(10)} == {spare.url}
    assert await proxy.metric("backend_inflight") == 0


async def test_a_stalled_backend_returns_once_it_produces_a_token_for_the_proxy(lab, monkeypatch):
    monkeypatch.setattr(health, "FIRST_BACKOFF", 0.05)
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], stall_timeout=0.2)
    assert (await proxy.post(STREAM)).status == 504
    await lab.arrival()
    canary = await lab.arrival()
    assert (canary.json["max_tokens"], (await proxy.post()).status) == (1, 503)
    backend.behave = answer
    answer(canary)
    await proxy.reaches("backend_up", 1)
    assert await proxy.where() == backend.url


async def test_a_request_that_meets_two_frozen_backends_reaches_the_third_and_no_fourth(lab):
    backends = await lab.backends(4, behave=hold)
    proxy = await lab.proxy(backends, stall_timeout=0.2)
    assert (await proxy.post(STREAM)).status == 504
    assert sorted(len(backend.requests) for backend in backends) == [0, 1, 1, 1]


async def test_a_long_queue_behind_a_flowing_stream_is_no_stall(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], stall_timeout=0.5)
    calls = [proxy.begin(STREAM), proxy.begin(STREAM)]
    flowing, queued = await lab.arrival(), await lab.arrival()
    flowing.open_stream(TOKEN)
    backend.pages["/health"] = lambda probe: (flowing.chunks(TOKEN), probe.reply())
    await probes(backend, 25)
    del backend.pages["/health"]
    flowing.end(DONE)
    answer(queued)
    assert all(response.body.endswith(DONE) for response in await asyncio.gather(*calls))


async def test_keep_alive_comments_do_not_hide_a_stall(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], stall_timeout=0.3)
    call = proxy.begin(STREAM)
    request = await lab.arrival()
    request.open_stream(TOKEN)
    backend.pages["/health"] = lambda probe: (request.chunks(b": keep-alive\n\n"), probe.reply())
    with pytest.raises(aiohttp.ClientPayloadError):
        await call


@pytest.mark.parametrize("body", [STREAM, chat()], ids=["stream", "call"])
async def test_silence_is_a_stall_only_once_the_token_counters_stand_still(lab, body):
    backend, tokens = await lab.backend(behave=hold), itertools.count()
    backend.pages["/metrics"] = lambda read: read.reply(
        body=b"vllm:generation_tokens_total %d\n" % next(tokens)
    )
    proxy = await lab.proxy([backend], stall_timeout=0.4)
    call = proxy.begin(body)
    await probes(backend, 20)
    assert not call.done()
    backend.metrics = STILL
    del backend.pages["/metrics"]
    assert (await call).status == 504


async def test_an_engine_that_says_it_is_asleep_is_left_at_once_and_used_when_it_wakes(lab):
    proxy = await lab.proxy(await lab.backends(2, behave=hold))
    call = proxy.begin()
    sleeper = (await lab.arrival()).backend
    sleeper.metrics = 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0.0\n'
    answer(await lab.arrival())
    assert (await call).headers["x-lbproxy-backend"] != sleeper.url
    assert await proxy.metric("backend_up", backend=sleeper.url) == 0
    sleeper.metrics = sleeper.metrics.replace("0.0", "1.0")
    await proxy.reaches("backend_up", 2)


@pytest.fixture
def quick(monkeypatch):
    """Shortens the fixed times, and leaves the stall timeout far beyond the test's patience."""
    monkeypatch.setattr(stalls, "DOWN_SECONDS", 0.2)
    monkeypatch.setattr(stalls, "FROZEN_SECONDS", 0.2)
    monkeypatch.setattr(stalls, "MISSED_TOKENS", 1)
    monkeypatch.setattr(stalls, "REPORT_SECONDS", 0.05)


async def flow(request, response, count=10):
    for _ in range(count):
        request.chunks(TOKEN)
        await response.content.readuntil(b"\n\n")


async def begun(lab, proxy, count=10):
    opening = asyncio.create_task(proxy.open(STREAM))
    request = await lab.arrival()
    request.open_stream(TOKEN)
    response = await opening
    await response.content.readuntil(b"\n\n")
    await flow(request, response, count)
    return request, response


@pytest.mark.parametrize("removed", [False, True])
async def test_a_call_does_not_outlive_its_backend(lab, quick, removed):
    proxy = await lab.proxy(await lab.backends(2, behave=hold), stall_timeout=0)
    call, gone = proxy.begin(), (await lab.arrival()).backend
    if removed:
        await proxy.core.fleet.remove(gone.url)
    gone.refuse_new()
    answer(await lab.arrival())
    assert (await call).headers["x-lbproxy-backend"] != gone.url


async def test_a_server_that_is_going_away_may_finish_what_it_still_sends(lab, quick):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend])
    request, response = await begun(lab, proxy)
    backend.refuse_new()
    while await proxy.metric("backend_up"):
        await flow(request, response)
    await flow(request, response, 200)
    request.end(DONE)
    assert await response.read() == DONE


async def test_a_frozen_engine_is_found_by_its_own_pace(lab, quick):
    backend = await lab.backend(behave=hold)
    backend.metrics = STILL
    proxy = await lab.proxy([backend], resume="off")
    _, response = await begun(lab, proxy, 3)
    async with asyncio.timeout(PATIENCE):
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


@pytest.mark.parametrize("excuse", ["prefill", "pause", "counters"])
async def test_streams_that_stop_for_a_reason_are_no_stall(lab, quick, excuse):
    backend, tokens = await lab.backend(behave=hold), itertools.count()
    backend.metrics, is_paused = STILL, False
    backend.pages["/is_paused"] = lambda read: read.reply(body={"is_paused": is_paused})
    if excuse == "counters":
        backend.pages["/metrics"] = lambda read: read.reply(
            body=b"vllm:generation_tokens_total %d\n" % next(tokens)
        )
    proxy = await lab.proxy([backend], resume="off")
    other = proxy.begin(chat("x" * (4_000_000 if excuse == "prefill" else 1), stream=True))
    await lab.arrival()
    request, response = await begun(lab, proxy)
    is_paused = excuse == "pause"
    await probes(backend, 20)
    request.end(DONE)
    assert await response.read() == DONE
    other.cancel()


async def flowing_engine(lab, **settings):
    (engine,) = await engines(lab, 1, hold)
    engine.backend.metrics = STILL
    proxy = await lab.proxy([engine], resume="off", admin_key="boss", **settings)
    return engine, proxy, *await begun(lab, proxy)


@pytest.mark.parametrize("route", [LOAD, "wake_up", "reset_prefix_cache"])
async def test_silence_during_a_control_call_is_no_stall(lab, quick, monkeypatch, route):
    monkeypatch.setattr(stalls, "RECOMPUTE_SECONDS", 0)
    engine, proxy, request, response = await flowing_engine(lab, stall_timeout=0.5)
    answers = delay(engine, f"/{route}")
    call = asyncio.create_task(fleet(proxy, route, ADAPTER))
    await probes(engine.backend, 20)
    answers[0]()
    request.end(DONE)
    assert (await response.read(), (await call)[0]) == (DONE, 200)


@pytest.mark.parametrize(
    "routes", [("pause?mode=keep", "resume"), ("reset_prefix_cache?reset_running_requests=true",)]
)
async def test_a_recompute_is_no_stall_but_a_freeze_after_it_is(lab, quick, routes):
    engine, proxy, request, response = await flowing_engine(lab)
    for route in routes:
        await fleet(proxy, route)
    await probes(engine.backend, 15)
    (member,) = proxy.core.fleet.members.values()
    await flow(request, response)
    while member.recomputing:
        await flow(request, response)
    async with asyncio.timeout(PATIENCE):
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_a_server_that_goes_away_in_a_control_call_is_still_given_up(lab, quick):
    engine, proxy, _, response = await flowing_engine(lab)
    answers = delay(engine, f"/{LOAD}")
    call = asyncio.create_task(fleet(proxy, LOAD, ADAPTER))
    await until(lambda: answers)
    engine.backend.refuse_new()
    async with asyncio.timeout(PATIENCE):
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    answers[0]()
    await call


async def test_an_engine_that_is_paused_directly_gets_no_new_requests(lab):
    paused, other = await lab.backends(2)
    paused.pages["/is_paused"] = lambda read: read.reply(body={"is_paused": True})
    proxy = await lab.proxy([paused, other], strategy="round-robin")
    await proxy.reaches("backend_up", 1)
    assert {await proxy.where() for _ in range(4)} == {other.url}
    paused.pages["/is_paused"] = lambda read: read.reply(body={"is_paused": False})
    await proxy.reaches("backend_up", 2)

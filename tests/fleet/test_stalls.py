"""Engines that stop while their server answers on."""

import asyncio
import itertools

import aiohttp
import pytest

from lbproxy.fleet import health
from tests.support.backend import DONE, TOKEN, answer, hold
from tests.support.lab import chat, until

STREAM = chat(stream=True)
STILL = "vllm:generation_tokens_total 7\n"


async def probes(backend, count):
    """Lets several stall timeouts pass, by the backend's own count of probes."""
    reads = len(backend.reads)
    await until(lambda: sum(r.target == "/health" for r in backend.reads[reads:]) >= count)


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_stall_moves_waiting_requests_and_cuts_begun_streams(lab, workers):
    frozen, spare = await lab.backend(behave=hold), await lab.backend(models=["not yet"])
    proxy = await lab.process([frozen, spare], stall_timeout=1.5, workers=workers)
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

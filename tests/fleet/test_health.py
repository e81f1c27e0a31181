import asyncio
import socket

import pytest

from lbproxy import background
from lbproxy.fleet import health, prober
from lbproxy.fleet.health import Health, State
from tests.support.backend import TOKEN, answer, fail, hold
from tests.support.lab import chat, until


def state(proxy, backend):
    return proxy.core.fleet.by_name[backend.url].health.state


async def test_a_fleet_that_is_dead_at_start_or_later_is_used_when_it_comes_up(lab):
    backends = await lab.backends(2, started=False)
    proxy = await lab.proxy(backends)
    for backend in backends:
        statuses = [(await proxy.get(path)).status for path in ("/health", "/ready")]
        assert [*statuses, (await proxy.post()).status] == [200, 503, 503]
        await backend.start()
        await proxy.reaches("backend_up", 1, backend=backend.url)
        assert ((await proxy.get("/ready")).status, await proxy.where()) == (200, backend.url)
        backend.stop()
        await proxy.reaches("backend_up", 0)


async def test_a_dead_engine_behind_a_live_server_is_down(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    backend.pages["/health"] = fail(503)
    await proxy.reaches("backend_up", 0)
    assert (await proxy.post()).status == 503


async def test_a_backend_that_fails_every_request_is_ejected_and_returns_by_trial(lab, monkeypatch):
    monkeypatch.setattr(health, "FIRST_BACKOFF", 0.5)
    broken, sound = await lab.backend(behave=fail(500)), await lab.backend()
    proxy = await lab.proxy([broken, sound], strategy="least-load")
    assert {await proxy.where() for _ in range(200)} == {sound.url}
    assert 3 <= len(broken.requests) < 10
    broken.behave = hold
    await until(lambda: state(proxy, broken) is State.TRIAL)
    trial = proxy.begin()
    await proxy.reaches("backend_inflight", 1, backend=broken.url)
    assert {r.status for r in await asyncio.gather(*(proxy.post() for _ in range(10)))} == {200}
    answer(broken.requests[-1])
    assert (await trial).headers["x-lbproxy-backend"] == broken.url
    assert state(proxy, broken) is State.UP


async def test_a_failing_backend_is_avoided_while_its_retries_are_still_running(lab):
    broken, slow = await lab.backend(behave=fail(500)), await lab.backend(behave=hold)
    proxy, calls = await lab.proxy([broken, slow], strategy="least-load"), []
    for count in range(1, 41):
        calls.append(proxy.begin())
        await until(lambda: len(slow.requests) == count)  # noqa: B023
    for request in slow.requests:
        answer(request)
    assert {response.status for response in await asyncio.gather(*calls)} == {200}
    assert len(broken.requests) == 3


async def test_a_poisonous_request_ejects_nobody(lab):
    def behave(request):
        (fail(500) if b"poison" in request.body else answer)(request)

    backends = await lab.backends(3, behave=behave)
    proxy = await lab.proxy(backends)
    bodies = [chat(f"{word} {number}") for number in range(100) for word in ("poison", "fine")]
    responses = await asyncio.gather(*map(proxy.post, bodies))
    assert [response.status for response in responses] == [500, 200] * 100
    assert [state(proxy, backend) for backend in backends] == [State.UP] * 3


async def test_an_ejected_backend_serves_again_once_it_is_the_last(lab):
    flaky, other = await lab.backend(behave=fail(500)), await lab.backend()
    proxy = await lab.proxy([flaky, other], strategy="round-robin", health_interval=600)
    for _ in range(8):
        await proxy.where()
    assert await proxy.metric("backend_up", backend=flaky.url) == 0
    other.stop()
    assert (await proxy.post()).status == 500
    assert await proxy.metric("backend_up", backend=flaky.url) == 1
    flaky.behave = answer
    assert await proxy.where() == flaky.url


@pytest.mark.parametrize("alone", [True, False])
async def test_a_backend_too_busy_for_probes_is_used_only_if_it_is_the_last(
    lab, monkeypatch, alone
):
    monkeypatch.setattr(prober, "MIN_PROBE_TIMEOUT", 0.1)
    backends = await lab.backends(1 if alone else 2)
    proxy = await lab.proxy(backends, strategy="round-robin")
    backends[0].pages["/health"] = hold
    await until(lambda: state(proxy, backends[0]) is State.SILENT)
    assert (await proxy.get("/ready")).status == 200
    assert {await proxy.where() for _ in range(4)} == {backends[-1].url}


async def test_a_restarted_backends_cache_is_forgotten(lab):
    backend = await lab.backend()
    backend.metrics = "process_start_time_seconds 1000\n"
    proxy, body = await lab.proxy([backend]), chat("a" * 4000)
    member = proxy.core.fleet.by_name[backend.url]

    async def predicted():
        before = await proxy.metric("backend_predicted_cached_tokens_total")
        await proxy.where(body)
        return await proxy.metric("backend_predicted_cached_tokens_total") - before

    await until(lambda: member.stats)
    assert [await predicted(), await predicted()] == [0, 1000]
    backend.metrics = "process_start_time_seconds 2000\n"
    await until(lambda: member.stats.started_at == 2000)
    assert await predicted() == 0


def test_the_backoff_doubles_up_to_a_limit_and_a_success_resets_it():
    machine, waits = Health(), []
    machine.probe_answered(0)
    for _ in range(8):
        machine.doubt("request")
        machine.settle("request", True, 0, "it fails")
        if machine.state is State.EJECTED:
            waits.append(machine.retry_at)
            machine.probe_answered(machine.retry_at - 1)
            assert machine.state is State.EJECTED
            machine.probe_answered(machine.retry_at)
    assert waits == [2, 4, 8, 16, 30, 30]
    machine.served()
    machine.finished()
    machine.stalled(0)
    assert machine.retry_at == 2


@pytest.mark.parametrize(
    "ending", [b"", b'data: {"error":{"code":500}}\n\n'], ids=["drop", "error"]
)
async def test_answers_that_break_off_eject_a_backend_unless_it_is_one_prompts_doing(lab, ending):
    def break_off(request):
        request.open_stream(TOKEN)
        request.end(ending) if ending else request.drop()

    def poisoned_by_a(request):
        is_poison = "messages" in request.json and request.json["messages"][0]["content"] == "a"
        (break_off if is_poison else answer)(request)

    broken, sound = await lab.backend(behave=break_off), await lab.backend(behave=poisoned_by_a)
    proxy = await lab.proxy([broken, sound], strategy="round-robin")
    for texts, expected in (("aaaaaaaa", State.UP), ("bcdefg", State.EJECTED)):
        for text in texts:
            await asyncio.gather(proxy.post(chat(text, stream=True)), return_exceptions=True)
        assert state(proxy, broken) is expected


@pytest.mark.parametrize(
    ("path", "proves"), [("/v1/audio/transcriptions", True), ("/tokenize", False)]
)
async def test_only_a_success_that_needs_the_engine_clears_failures(lab, path, proves):
    flaky, sound = await lab.backends(2)
    proxy = await lab.proxy([flaky, sound], strategy="least-load")
    for behave in (fail(500), answer) * 3:
        flaky.behave, reached = behave, len(flaky.requests)
        for _ in range(2):
            if len(flaky.requests) == reached:
                await proxy.where({"model": "m"}, path)
    assert (state(proxy, flaky) is State.UP) == proves


async def test_the_only_backend_is_used_even_if_it_drops_probes(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    backend.pages["/health"] = lambda probe: probe.drop()
    await until(lambda: state(proxy, backend) is State.SILENT)
    assert await proxy.where() == backend.url


async def test_a_background_loop_that_raises_is_logged_and_started_again(monkeypatch, caplog):
    monkeypatch.setattr(background, "RESTART_SECONDS", 0)
    divisors = [1, 0]

    async def loop():
        return 1 / divisors.pop()

    assert await background.keep_running(loop) == 1
    assert "ZeroDivisionError" in caplog.text


async def test_one_502_from_the_only_backends_probe_costs_no_request(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], health_interval=600)
    backend.pages["/health"] = fail(502)
    await proxy.core.fleet.prober.probe_soon(proxy.core.fleet.by_name[backend.url])
    assert (state(proxy, backend), await proxy.where()) == (State.SILENT, backend.url)


async def test_a_request_sits_out_a_full_accept_queue_on_the_only_backend(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], health_interval=600, connect_timeout=0.5)
    backend.stop()
    full = socket.create_server((backend.host, backend.port), backlog=0, reuse_port=True)
    with full, socket.create_connection(full.getsockname()):
        call = proxy.begin()
        await until(lambda: state(proxy, backend) is State.SILENT)
        await backend.start()
    assert (await call).status == 200

import asyncio

import pytest

from lbproxy.fleet.fleet import Scope
from tests.admin.control import delay, probes_pass
from tests.support.backend import DONE, TOKEN, hold
from tests.support.engine import Engine, engines, fleet
from tests.support.lab import chat, until
from tests.support.pair import Pair, long_body

ABORT = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"abort"}]}\n\n'


async def test_a_call_reaches_each_server_once_and_each_failure_shows(lab):
    (one, two), (other,) = await engines(lab, 2), await engines(lab, 1, models=["n"])
    proxy = await lab.proxy([one, f"{two.url}?ranks=2", other], admin_key="boss")
    assert (await proxy.post(b"", "/admin/fleet/pause")).status == 401
    assert await fleet(proxy, "collective_rpc") == (404, None)
    assert await fleet(proxy, "pause?model=nothing") == (404, None)

    done = {"status": 200, "body": {"success": True}}
    assert await fleet(proxy, "reset_prefix_cache?a=%20&model=m&b", b"{}") == (
        200,
        {one.url: done, two.url: done},
    )
    assert one.calls == two.calls == [("POST", "/reset_prefix_cache?a=%20&b", b"{}")]
    assert other.calls == []

    two.busy = True
    status, results = await fleet(proxy, "reset_prefix_cache")
    assert (status, results[two.url]) == (502, {"status": 200, "body": {"success": False}})
    other.backend.stop()
    status, results = await fleet(proxy, "resume")
    assert (status, [each["status"] for each in results.values()].count(502)) == (502, 1)


@pytest.mark.parametrize(
    ("stop", "go", "workers"), [("pause?mode=keep", "resume", 2), ("sleep?mode=keep", "wake_up", 1)]
)
async def test_in_a_pause_nothing_times_out_and_the_proxy_stays_ready(lab, stop, go, workers):
    servers = one, two = await engines(lab, 2, hold)
    limits = {"queue_timeout": 0.1, "stall_timeout": 1.5, "request_timeout": 2}
    start = lab.proxy if workers == 1 else lab.process
    proxy = await start(servers, admin_key="boss", workers=workers, strategy="least-load", **limits)
    kept = proxy.begin(chat(stream=True))
    (stream,) = await until(lambda: one.served + two.served)
    stream.open_stream(TOKEN)
    assert (await fleet(proxy, stop))[0] == 200

    waiting = [proxy.begin(chat(str(number))) for number in range(6)]
    await proxy.reaches("queue_depth", 6)
    if go == "wake_up":
        await fleet(proxy, "wake_up?tags=weights")
    await probes_pass(one, 44)
    assert ((await proxy.get("/ready")).status, await proxy.metric("backend_on_hold")) == (200, 2)
    assert not any(call.done() for call in (kept, *waiting))
    assert (await proxy.post({"model": "m", "prompt": "Hi"}, "/tokenize")).status == 200

    assert (await fleet(proxy, go))[0] == 200
    stream.end(DONE)
    await until(lambda: len(one.served + two.served) == 7)
    assert min(len(one.served), len(two.served)) == 3  # Both came back at one moment.
    for request in {*one.served, *two.served} - {stream}:
        request.reply()
    assert (await kept).body == TOKEN + DONE
    assert {response.status for response in await asyncio.gather(*waiting)} == {200}


async def test_a_pause_covers_one_model_and_its_newcomers(lab):
    (one, late), (other,) = await engines(lab, 2), await engines(lab, 1, models=["n"])
    proxy = await lab.proxy([one, other], admin_key="boss")
    await fleet(proxy, "pause?model=m")
    waiting = proxy.begin()
    await proxy.reaches("queue_depth", 1)
    await proxy.post({"backend": late.url}, "/admin/add", headers={"x-api-key": "boss"})
    assert await proxy.where(chat(model="n")) == other.url
    assert (await proxy.metric("backend_on_hold"), late.served) == (2, [])
    await fleet(proxy, "resume")
    assert (await waiting).status == 200


async def test_a_pause_covers_both_roles_and_what_waited_is_split(lab):
    pair = Pair()
    (prefiller,), (decoder,) = (
        await engines(lab, 1, pair.prefill),
        await engines(lab, 1, pair.decode),
    )
    proxy = await lab.proxy([f"{prefiller.url}?role=prefill", decoder], admin_key="boss")
    await fleet(proxy, "pause")
    waiting = proxy.begin(long_body())
    await proxy.reaches("queue_depth", 1)
    assert prefiller.paused and decoder.paused
    await fleet(proxy, "resume")
    assert (await waiting).headers["x-lbproxy-prefill-backend"] == prefiller.url
    assert await proxy.metric("billed_requests_total") == 1


async def test_a_pause_ends_with_a_direct_resume_and_never_starts_if_nobody_pauses(lab):
    (engine,) = await engines(lab, 1)
    proxy = await lab.proxy([engine], admin_key="boss")
    await fleet(proxy, "pause")
    waiting = proxy.begin()
    await proxy.reaches("queue_depth", 1)
    engine.paused = False
    assert (await waiting).status == 200

    engine.backend.behave = lambda request: request.reply(404, {"detail": "Not Found"})
    assert (await fleet(proxy, "pause"))[0] == 502
    assert await proxy.metric("backend_on_hold") == 0


@pytest.mark.parametrize(
    ("route", "busy", "cleared"),
    [
        ("reset_prefix_cache", False, True),
        ("reset_prefix_cache", True, False),
        ("pause?mode=keep", False, True),
        ("pause?clear_cache=False", False, False),
        ("sleep", False, True),
        ("sleep?level=0", False, False),
    ],
)
async def test_what_clears_a_cache_clears_the_index(lab, route, busy, cleared):
    (engine,) = await engines(lab, 1)
    proxy, engine.busy = await lab.proxy([engine], admin_key="boss"), busy
    await proxy.where(body := chat("a" * 8000))
    for each in (route, "resume", "wake_up"):
        await fleet(proxy, each)
    await proxy.where(body)
    assert (await proxy.metric("backend_predicted_cached_tokens_total") == 0) == cleared


async def test_an_answer_that_the_admin_aborts_is_not_made_again(lab):
    servers = one, two = await engines(lab, 2, hold)
    proxy = await lab.proxy(servers, admin_key="boss")
    call = proxy.begin(chat(stream=True))
    (stream,) = await until(lambda: one.served + two.served)
    stream.open_stream(TOKEN)
    await fleet(proxy, "abort_requests", b"{}")
    stream.end(ABORT + b"data: [DONE]\n\n")
    assert (await call).body == TOKEN + ABORT + b"data: [DONE]\n\n"
    assert one.served + two.served == [stream]
    assert await proxy.metric("broken_answers_total") == 0


def abort_notices(proxy):
    notices = []
    proxy.core.fleet.abandon_listeners.append(
        lambda name, scope, ids: scope is Scope.ABORTED and notices.append((name, list(ids)))
    )
    return notices


@pytest.mark.parametrize(
    ("route", "body", "ids"),
    [
        ("abort_requests", b"{}", []),
        ("abort_requests", b'{"request_ids": null}', []),
        ("abort_requests", b'{"request_ids": ["resp_1", "resp_2"]}', ["resp_1", "resp_2"]),
        ("abort_requests", b'\xef\xbb\xbf{"request_ids": "resp_1"}', ["resp_1"]),
        ("abort_requests", b"[]", None),  # vLLM answers 400.
        ("pause", b"", []),
        ("sleep?mode=abort", b"", []),
        ("pause?mode=keep", b"", None),
        ("sleep?mode=wait", b"", None),
    ],
)
async def test_an_abort_is_announced_before_the_call_and_after_it(lab, route, body, ids):
    (engine,) = await engines(lab, 1)
    proxy = await lab.proxy([engine], admin_key="boss")
    notices, answers = abort_notices(proxy), delay(engine, "/" + route)
    expected = [] if ids is None else [(engine.url, ids)]
    call = asyncio.create_task(fleet(proxy, route, body))
    (answer,) = await until(lambda: answers)
    assert notices == expected
    answer()
    await call
    assert notices == 2 * expected


async def test_requests_wait_for_an_abort_of_all_but_not_for_a_server_that_hangs_in_it(lab):
    servers = quick, hung = await engines(lab, 2)
    proxy = await lab.proxy(servers, admin_key="boss")
    answers = [delay(each, "/abort_requests") for each in servers]
    call = asyncio.create_task(fleet(proxy, "abort_requests", b"{}"))
    await until(lambda: all(answers))
    waiting = proxy.begin()
    await proxy.reaches("queue_depth", 1)
    answers[0][0]()
    assert (await waiting).headers["x-lbproxy-backend"] == quick.url
    assert await proxy.metric("backend_on_hold", backend=hung.url) == 1
    answers[1][0]()
    assert ((await call)[0], await proxy.metric("backend_on_hold")) == (200, 0)


async def test_a_resume_ends_a_light_sleep_whatever_the_gauge_says(lab):
    (engine,) = await engines(lab, 1)
    proxy = await lab.proxy([engine], admin_key="boss")
    await fleet(proxy, "sleep?level=0")
    engine.backend.metrics = 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0.0\n'
    await probes_pass(engine, 4)
    await fleet(proxy, "resume")
    await proxy.reaches("backend_on_hold", 0)
    await probes_pass(engine, 4)
    assert await proxy.where() == engine.url


@pytest.mark.parametrize(("extra", "warned"), [("/v1/*", True), ("/sleep", True), ("/a/*", False)])
async def test_a_control_route_that_is_open_to_all_gets_a_warning(lab, caplog, extra, warned):
    await lab.proxy([Engine(await lab.backend())], extra_routes=extra)
    assert ("/admin/fleet" in caplog.text) == warned

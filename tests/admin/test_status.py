"""What /admin/status says of errors, events, waits, caches, tenants and aliases."""

import asyncio
import json

import pytest

from lbproxy.admin.status.events import MAX_EVENTS, Events
from tests.support.backend import fail, hold
from tests.support.lab import chat, until
from tests.support.status import ADMIN, end_step, status_of, steps_end_on_demand  # noqa: F401


async def test_errors_name_their_cause_backend_model_and_tenant_for_a_minute(lab):
    good, bad = await lab.backend(), await lab.backend(models=["n"], behave=fail(500))
    proxy = await lab.proxy([good, bad])
    await proxy.where()
    await proxy.get("/v1/models")
    await proxy.post(chat(model="absent"))
    for _ in range(2):
        await proxy.post(chat(model="n"), headers={"x-tenant-id": "batch"})

    status = await status_of(proxy)
    assert status["outcomes"]["minute"] == {"served": 1, "failed": 2, "refused": 1, "left": 0}
    failed, refused = status["outcomes"]["errors"]
    assert (failed["code"], failed["status"]) == ("backend_error", 500)
    assert (refused["code"], refused["status"]) == ("model_not_found", 404)
    for kind, name in {"backends": bad.url, "models": "n", "tenants": "batch"}.items():
        assert failed[kind] == {"count": 1, "most": [[name, 2]]}
    assert [backend["failing"] for backend in status["backends"]] == [False, True]
    assert [backend["faults"] for backend in status["backends"]] == [{}, {"error": 2}]
    for _ in range(12):
        assert (await end_step(proxy))["outcomes"]["lately"]["failed"] == 2
    status = await end_step(proxy)
    assert not status["outcomes"]["errors"] and not status["backends"][1]["failing"]
    assert status["events"][0]["message"] == "A request failed with 500: backend_error"


async def test_a_backends_message_stops_where_it_quotes_the_request(lab):
    said = "1 validation error: {'type': 'missing', 'msg': 'Field required'"
    error = {"error": {"message": said + ", 'input': {'content': 'secret'}}"}}
    proxy = await lab.proxy([await lab.backend(behave=lambda request: request.reply(400, error))])
    await proxy.post()
    assert (await status_of(proxy))["outcomes"]["errors"][0]["message"] == said


async def test_a_retry_that_succeeds_is_no_error_but_shows_on_its_backend(lab):
    bad, good = await lab.backend(behave=fail(500)), await lab.backend()
    proxy = await lab.proxy([bad, good], strategy="round-robin")
    while not bad.requests:
        await proxy.where()
    status = await status_of(proxy)
    assert (status["outcomes"]["errors"], status["outcomes"]["retries"]) == ([], {"error": 1})
    assert status["backends"][0]["faults"] == {"error": 1}


async def test_made_up_names_take_bounded_room_and_are_all_counted(lab, monkeypatch):
    monkeypatch.setattr("lbproxy.admin.status.outcomes._MAX_PLACES", 10)
    proxy = await lab.proxy([await lab.backend()])
    await asyncio.gather(*(proxy.post(chat(model=f"{n}{'x' * 900}")) for n in range(30)))
    (error,) = (await status_of(proxy))["outcomes"]["errors"]
    assert (error["count"], error["models"]["count"]) == (30, 10)
    assert {len(name) for name, _ in error["models"]["most"]} == {200}


def test_a_repeated_event_moves_up_and_pushes_nothing_out():
    events = Events()
    events.add("info", "old")
    for _ in range(2 * MAX_EVENTS):
        events.add("warning", "again")
    assert [(e.message, e.count) for e in events.latest()] == [("again", 100), ("old", 1)]
    for number in range(MAX_EVENTS):
        events.add("info", str(number))
    assert [e.message for e in events.latest()] == [str(n) for n in reversed(range(MAX_EVENTS))]


async def test_events_include_what_the_log_level_keeps_off_stderr(lab):
    backend = await lab.backend()
    proxy = await lab.process([], command=["demo"], admin_key="key", log_level="error")
    await proxy.post({"backend": backend.url}, "/admin/add", headers=ADMIN)
    messages = [event["message"] for event in (await status_of(proxy))["events"]]
    assert f"Backend {backend.url} is up" in messages
    assert " is up" not in proxy.log


async def test_a_tenant_waits_in_one_lane_whatever_its_priorities(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)], max_backend_inflight=1)
    calls = [proxy.begin()]
    await lab.arrival()
    calls += [proxy.begin(chat(priority=priority)) for priority in (1, 5, 9)]
    await proxy.reaches("queue_depth", 3)
    queue = (await status_of(proxy))["queue"]
    (lane,) = queue["lanes"]
    assert (lane["depth"], lane["priorities"], lane["longest_wait"] > 0) == (3, [1, 9], True)
    assert lane["why"] == "backends are at their cap (MAX_BACKEND_INFLIGHT=1)"
    assert queue["limits"] == {"max_backend_inflight": 1}
    for call in calls:
        call.cancel()


async def test_typed_turns_are_timed_and_counted_apart(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], max_backend_inflight=1)
    typed = chat(stream=True, tools=[{"name": "f"}])
    result = typed | {"messages": [*typed["messages"], {"role": "tool", "content": "ok"}]}
    await proxy.post(result)
    assert (await status_of(proxy))["typed_ttft"] is None
    await proxy.post(typed)
    await proxy.reaches("ttft_seconds_count", 2)
    assert await proxy.metric("typed_ttft_seconds_count") == 1
    assert (await status_of(proxy))["typed_ttft"] == await proxy.metric("typed_ttft_seconds_sum")

    backend.behave = hold
    calls = [proxy.begin(result)]
    await until(lambda: len(backend.requests) == 3)
    calls += [proxy.begin(body) for body in (result, result, typed)]
    await proxy.reaches("queue_depth", 3)
    (lane,) = (await status_of(proxy))["queue"]["lanes"]
    assert (lane["depth"], lane["typed"], lane["longest_typed_wait"] > 0) == (3, 1, True)
    for call in calls:
        call.cancel()


async def test_requests_behind_a_backends_own_queue_count_as_waiting(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend])
    calls = [proxy.begin(chat(stream=True)) for _ in range(4)]
    await until(lambda: len(backend.requests) == 4)
    backend.metrics = (
        "vllm:prefix_cache_queries_total 0\nvllm:prefix_cache_hits_total 0\n"
        "vllm:num_requests_running 1\nvllm:num_requests_waiting 3\n"
    )
    await until(lambda: proxy.core.fleet.scheduler.backpressure.windows)
    calls += [proxy.begin(chat(stream=True)) for _ in range(2)]
    await proxy.reaches("queue_depth", 2, model="m")
    queue, why = (await status_of(proxy))["queue"], "its backend has a queue of its own"
    assert (queue["depth"], queue["in_load"], queue["lanes"][0]["why"]) == (2, 2, why)
    explained = json.loads((await proxy.post(None, "/admin/explain")).body)
    assert explained["wait"] == {"why": why, "waiting": 2, "timeout": None}
    for call in calls:
        call.cancel()


async def test_hits_in_an_offload_tier_are_no_thrashing(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    (member,) = proxy.core.fleet.members.values()
    for turn in range(8):
        await proxy.where(chat("abcd" * 10_000))
        backend.metrics = (
            f"vllm:prefix_cache_queries_total {10_000 * turn}\nvllm:prefix_cache_hits_total 0\n"
            f"vllm:external_prefix_cache_hits_total {10_000 * min(turn, 3)}\n"
        )
        await proxy.core.fleet.prober.read_metrics(member, urgent=True)
        (described,) = (await end_step(proxy))["backends"]
        assert turn > 3 or not described["thrashing"]
    assert described["thrashing"]


async def test_models_on_the_same_backends_are_one_pool_of_caches(lab):
    shared, own = (
        await lab.backend(models=["m", "lora"], behave=hold),
        await lab.backend(models="n"),
    )
    proxy = await lab.proxy([f"{shared.url}?cache_tokens=20000", f"{own.url}?cache_tokens=50000"])
    call = proxy.begin(chat("abcd" * 10_000, stream=True))
    await lab.arrival()
    status = await end_step(proxy)
    fuller, emptier = status["caches"]
    assert (fuller["models"], fuller["history"]) == (["lora", "m"], [[10_000, 20_000, 0]])
    assert (emptier["models"], emptier["history"]) == (["n"], [[0, 50_000, 0]])
    assert status["backends"][0]["cache"]["history"] == [0.5]

    shared.models = ["m"]  # The pool's history outlives an adapter.
    await until(lambda: "lora" not in proxy.core.fleet.catalog.named)
    assert len((await end_step(proxy))["caches"][0]["history"]) == 2
    call.cancel()


async def test_tenants_and_aliases_show_only_where_they_are_set(lab, tmp_path):
    backend = await lab.backend(models=["m", "n"])
    plain = await status_of(await lab.proxy([backend]))
    assert (plain["tenants"], plain["aliases"], "demo" in plain) == ([], [], False)

    (tenants := tmp_path / "t").write_text("version = 1\n[tenants.batch]\nrequests_per_minute = 2")
    (models := tmp_path / "m").write_text("version = 1\n[aliases]\nprod = { m = 3, n = 1 }")
    proxy = await lab.proxy([backend], tenants_file=tenants, models_file=models)
    for _ in range(3):
        await proxy.post(chat(model="prod"), headers={"x-tenant-id": "batch"})
    await proxy.post(headers={"x-tenant-id": "stranger"})
    status = await status_of(proxy)
    batch, default = status["tenants"]
    assert (batch["requests"], batch["limited"], default["requests"]) == (2, 1, 1)
    assert batch["limits"] == {"requests": {"limit": 2, "remaining": 0}}
    (targets,) = (alias["targets"] for alias in status["aliases"])
    assert [target["share"] for target in targets] == [0.75, 0.25]
    assert sum(target["requests"] for target in targets) == 3


@pytest.mark.parametrize("name", ["", "__init__.py", "..%2Fstatus.py", "absent.js", "a/main.js"])
async def test_only_the_pages_own_files_are_served(lab, name):
    proxy = await lab.proxy([await lab.backend()])
    assert (await proxy.get("/admin/assets/main.js")).content_type == "text/javascript"
    assert (await proxy.get(f"/admin/assets/{name}")).status == 404

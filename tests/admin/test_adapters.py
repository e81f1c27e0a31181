import asyncio
import json

import pytest

from lbproxy.admin import adapters
from tests.admin.control import ADAPTER, LOAD, UNLOAD, CachingEngine, delay, probes_pass
from tests.support.backend import DONE, TOKEN, hold
from tests.support.engine import engines, fleet
from tests.support.lab import chat, until

IN_PLACE = ADAPTER | {"load_inplace": True}
TUNED = chat("a" * 8000, model="tuned")


async def test_an_adapter_is_routable_at_once(lab):
    servers = await engines(lab, 2)
    proxy = await lab.proxy(servers, admin_key="boss", health_interval=60, strategy="round-robin")
    assert (await proxy.post(chat(model="tuned"))).status == 404
    status, results = await fleet(proxy, "v1/load_lora_adapter", ADAPTER)
    assert (status, results[servers[0].url]["body"][:7]) == (200, "Success")
    assert len({await proxy.where(chat(model="tuned")) for _ in range(2)}) == 2


async def test_an_adapter_is_loaded_again_until_it_is_unloaded(lab):
    one, late, later = await engines(lab, 3)
    proxy = await lab.proxy([one], admin_key="boss")
    assert (await fleet(proxy, "v1/load_lora_adapter", ADAPTER))[0] == 200
    bad = {"lora_name": "bad", "lora_path": "missing"}
    assert (await fleet(proxy, "v1/load_lora_adapter", bad))[0] == 502

    await proxy.post({"backend": late.url}, "/admin/add", headers={"x-api-key": "boss"})
    one.backend.models = ["m"]  # As after a restart between two probes.
    await until(lambda: one.backend.models == late.backend.models == ["m", "tuned"])
    assert [json.loads(body) for *_, body in late.calls] == [ADAPTER]

    assert (await fleet(proxy, "v1/unload_lora_adapter", {"lora_name": "tuned"}))[0] == 200
    await proxy.post({"backend": later.url}, "/admin/add", headers={"x-api-key": "boss"})
    await probes_pass(later, 4)
    assert (one.backend.models, later.calls) == (["m"], [])
    assert (await proxy.post(chat(model="tuned"))).status == 404


async def test_an_adapter_that_is_unloaded_by_its_own_name_stays_unloaded(lab):
    (engine,) = await engines(lab, 1)
    proxy = await lab.proxy([engine], admin_key="boss")
    await fleet(proxy, "v1/load_lora_adapter", ADAPTER)
    assert (await fleet(proxy, "v1/unload_lora_adapter?model=tuned", ADAPTER))[0] == 200
    await probes_pass(engine, 4)
    assert engine.backend.models == ["m"]


@pytest.mark.parametrize("scope", ["", "?model=tuned"])
async def test_requests_wait_while_their_adapter_is_swapped_in_a_pause(lab, scope):
    (engine,) = await engines(lab, 1)
    proxy = await lab.proxy([engine], admin_key="boss")
    await fleet(proxy, "v1/load_lora_adapter", ADAPTER)
    await fleet(proxy, f"pause{scope}")
    waiting = [proxy.begin(chat(model="tuned"))]
    await proxy.reaches("queue_depth", 1)
    await fleet(proxy, f"v1/unload_lora_adapter{scope}", ADAPTER)
    assert await proxy.metric("queue_depth") == 1
    waiting.append(proxy.begin(chat(model="tuned")))
    await proxy.reaches("queue_depth", 2)
    await fleet(proxy, f"v1/load_lora_adapter{scope}", ADAPTER)
    await fleet(proxy, f"resume{scope}")
    assert [response.status for response in await asyncio.gather(*waiting)] == [200, 200]

    for route in ("pause", "v1/unload_lora_adapter", "resume"):
        await fleet(proxy, route + scope, ADAPTER)
    assert (await proxy.post(chat(model="tuned"))).status == 404


async def test_a_stream_that_outlives_its_adapter_is_billed_under_its_name(lab):
    (engine,) = await engines(lab, 1, hold)
    proxy = await lab.proxy([engine], admin_key="boss")
    await fleet(proxy, "v1/load_lora_adapter", ADAPTER)
    call = proxy.begin(chat(model="tuned", stream=True))
    (stream,) = await until(lambda: engine.served)
    stream.open_stream(TOKEN)
    await fleet(proxy, "v1/unload_lora_adapter", {"lora_name": "tuned"})
    stream.end(TOKEN, DONE)
    await call
    assert await proxy.metric("output_tokens_total", model="tuned") == 2


async def used_adapter(lab, adapter=ADAPTER, **options):
    """A server that has cached a prompt under the first version of the adapter."""
    engine = CachingEngine(await lab.backend(), **options)
    proxy = await lab.proxy([engine], admin_key="boss")
    await fleet(proxy, LOAD, adapter)
    assert await weights(proxy.post(TUNED)) == 1
    return engine, proxy


async def weights(call):
    return json.loads((await call).body)["weights"]


@pytest.mark.parametrize("resets", [200, 404], ids=["dev mode", "no reset route"])
@pytest.mark.parametrize("way", ["in place", "unloaded", "unloaded directly"])
async def test_a_replaced_adapter_never_answers_from_the_earlier_ones_blocks(lab, way, resets):
    engine = CachingEngine(await lab.backend(), resets=resets)
    async with lab.http.post(f"{engine.url}/{LOAD}", json=ADAPTER):  # As by --lora-modules.
        proxy, engine.busy = await lab.proxy([engine], admin_key="boss"), True
    assert await weights(proxy.post(TUNED)) == 1
    if way == "unloaded":
        await fleet(proxy, UNLOAD, ADAPTER)
    elif way == "unloaded directly":
        del engine.backend.models[1:]
        await until(lambda: "tuned" not in proxy.core.fleet.catalog.named)
    assert (await fleet(proxy, LOAD, IN_PLACE if way == "in place" else ADAPTER))[0] == 200
    assert await weights(proxy.post(TUNED)) == 2


async def test_requests_wait_from_before_the_load_until_the_cache_is_reset(lab):
    engine, proxy = await used_adapter(lab)
    engine.busy = True
    resets = delay(engine, "/reset_prefix_cache?reset_running_requests=true")
    call = asyncio.create_task(fleet(proxy, LOAD, IN_PLACE))
    (reset,) = await until(lambda: resets)
    waiting = proxy.begin(TUNED)
    await proxy.reaches("queue_depth", 1)
    reset()
    assert (await weights(waiting), (await call)[0]) == (2, 200)
    assert await proxy.metric("backend_predicted_cached_tokens_total") == 0


@pytest.mark.parametrize("admin_pauses", [None, "before", "meanwhile"])
async def test_open_requests_take_no_step_between_an_in_place_load_and_its_reset(lab, admin_pauses):
    engine, proxy = await used_adapter(lab)
    engine.behave, running = hold, proxy.begin(TUNED)
    await until(lambda: len(engine.served) == 2)
    if admin_pauses == "before":
        await fleet(proxy, "pause?mode=keep")
    loads = delay(engine, f"/{LOAD}")
    resets = delay(engine, "/reset_prefix_cache?reset_running_requests=true")
    call = asyncio.create_task(fleet(proxy, LOAD, IN_PLACE))
    for step in (loads, resets):
        (answer,) = await until(lambda step=step: step)
        await probes_pass(engine, 2)
        assert engine.paused
        if admin_pauses == "meanwhile":
            await fleet(proxy, "pause?mode=keep")
        answer()
    assert ((await call)[0], engine.paused) == (200, admin_pauses is not None)
    running.cancel()


async def test_a_request_that_outlives_its_adapter_caches_nothing_for_the_next(lab):
    engine, proxy = await used_adapter(lab)
    answer, engine.behave = engine.behave, hold
    running = proxy.begin(TUNED)
    await until(lambda: len(engine.served) == 2)
    engine.behave = answer
    await fleet(proxy, UNLOAD, ADAPTER)
    await fleet(proxy, LOAD, ADAPTER)
    engine.compute(ADAPTER["lora_path"], weights=1)  # The reset has preempted it.
    assert await weights(proxy.post(TUNED)) == 2
    running.cancel()


async def test_a_new_name_or_a_load_that_is_refused_costs_no_cache(lab):
    engine = CachingEngine(await lab.backend())
    proxy = await lab.proxy([engine], admin_key="boss")
    engine.blocks = {"the base model's": 0}
    assert [(await fleet(proxy, LOAD, body))[0] for body in (IN_PLACE, ADAPTER)] == [200, 502]
    assert (engine.blocks, engine.path) == ({"the base model's": 0}, ADAPTER["lora_path"])


@pytest.mark.parametrize(("path", "version"), [("org/on-a-hub", "0.32.0"), ("/a", "0.9.2")])
async def test_a_replacement_that_cannot_be_made_safe_is_refused(lab, path, version):
    adapter = IN_PLACE | {"lora_path": path}
    engine, proxy = await used_adapter(lab, adapter, resets=404, version=version)
    status, results = await fleet(proxy, LOAD, adapter)
    assert (status, results[engine.url]["status"], engine.weights) == (502, 409, 1)
    assert "VLLM_SERVER_DEV_MODE" in results[engine.url]["body"]


async def test_a_server_whose_reset_fails_does_not_keep_the_adapter(lab, monkeypatch):
    monkeypatch.setattr(adapters, "RESET_GAP", 0)
    servers = sound, failing = [CachingEngine(backend) for backend in await lab.backends(2)]
    proxy = await lab.proxy(servers, admin_key="boss", strategy="round-robin", health_interval=60)
    await fleet(proxy, LOAD, ADAPTER)
    failing.resets = 500
    status, results = await fleet(proxy, LOAD, IN_PLACE)
    assert (status, results[failing.url]["status"], failing.backend.models) == (502, 502, ["m"])
    assert {await proxy.where(TUNED) for _ in range(2)} == {sound.url}


async def test_an_adapter_that_comes_back_after_a_failed_reset_gets_one(lab, monkeypatch):
    monkeypatch.setattr(adapters, "RESET_GAP", 0)
    monkeypatch.setattr(adapters, "RELOAD_SECONDS", 0)
    engine, proxy = await used_adapter(lab)
    engine.busy, engine.resets = True, 500
    assert (await fleet(proxy, LOAD, IN_PLACE))[0] == 502
    engine.resets = 200
    await until(lambda: engine.weights > 2 and "tuned" in proxy.core.fleet.catalog.named)
    assert await weights(proxy.post(TUNED)) == engine.weights


async def test_an_adapter_for_vllms_resolver_is_forwarded_once_its_source_names_it(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([f"{backend.url}?model=on-demand"])
    statuses = [(await proxy.post(chat(model=name))).status for name in ("on-demand", "other")]
    assert (statuses, len(backend.requests)) == ([200, 404], 1)

"""The demo's controls, and the simulated servers that they act on."""

import asyncio
import json

import aiohttp
import pytest

from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.server import Condition, SimulatedServer, answer_text
from tests.support.lab import CHAT, chat, until
from tests.support.status import status_of


@pytest.fixture
async def server():
    server = SimulatedServer(EngineSpec())
    await server.become(Condition.RUNNING)
    server.url = f"http://127.0.0.1:{server.port}"
    yield server
    await server.become(Condition.KILLED)


async def test_a_killed_server_drops_its_streams_and_comes_back_cold(lab, server):
    body = chat("A long document. " * 500, model="demo", max_tokens=1)

    async def cached_tokens():
        async with lab.http.post(server.url + CHAT, json=body) as response:
            return (await response.json())["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [await cached_tokens() > 0 for _ in range(2)] == [False, True]
    stream = await lab.http.post(
        server.url + CHAT, json=body | {"stream": True, "max_tokens": 9999}
    )
    await server.become(Condition.KILLED)
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    with pytest.raises(aiohttp.ClientConnectionError):
        await cached_tokens()
    await server.become(Condition.RUNNING)
    assert await cached_tokens() == 0


async def test_a_frozen_server_answers_only_once_it_is_thawed(lab, server):
    await server.become(Condition.FROZEN)
    health = asyncio.ensure_future(lab.http.get(f"{server.url}/health"))
    proxy = await lab.proxy([server])
    assert (await status_of(proxy))["backends"][0]["state"] != "up" and not health.done()
    await server.become(Condition.RUNNING)
    assert (await health).status == 200


async def test_a_server_continues_an_answer_from_its_last_word(lab, server):
    async def choice(path, body):
        async with lab.http.post(server.url + path, json=body) as response:
            return (await response.json())["choices"][0]

    begun, body = answer_text(17), chat(model="demo")
    whole = (await choice(CHAT, body))["message"]["content"]
    body["messages"].append({"role": "assistant", "content": begun})
    rest = await choice(CHAT, body | {"continue_final_message": True})
    assert begun + rest["message"]["content"] == whole
    rest = await choice("/v1/completions", {"prompt": f"Hello{begun}", "max_tokens": 3})
    assert begun + rest["text"] == answer_text(20)


async def test_the_demo_drains_and_takes_orders_without_a_key_but_adds_nothing(lab):
    demo = await lab.process([], command=["demo"], workers=2)
    url = (await status_of(demo))["backends"][0]["url"]
    for route, status in [("drain", 200), ("undrain", 200), ("add", 401), ("remove", 401)]:
        assert (await demo.post({"backend": url}, f"/admin/{route}")).status == status
    for change, status in [
        ({"agents": 10_000}, 400),
        ({"agent": 1}, 400),
        ({"backends": {url: "burnt"}}, 400),
        ({"backends": {(await lab.backend()).url: "killed"}}, 404),
    ]:
        assert (await demo.post(change, "/admin/demo")).status == status

    change = {"agents": 2, "admission": False, "backends": {url: "killed"}}
    state = json.loads((await demo.post(change, "/admin/demo")).body)
    assert (state["agents"], state["admission"], state["backends"][url]) == (2, False, "killed")
    await demo.reaches("backend_up", 0, backend=url)


async def test_a_real_proxy_has_no_demo_route(lab):
    proxy = await lab.proxy([await lab.backend()], admin_key="key")
    response = await proxy.post({"agents": 1}, "/admin/demo", headers={"x-api-key": "key"})
    assert response.status == 404


async def test_the_split_demo_splits_and_outlives_its_prefill_backend(lab):
    demo = await lab.process([], command=["demo", "--split"])
    (prefiller,) = [b["url"] for b in (await status_of(demo))["backends"] if b["role"] == "prefill"]
    document = chat("A long document. " * 600, model="demo", max_tokens=1)
    await until(lambda: demo.metric("splits_total", outcome="split"))
    state = json.loads((await demo.post({"backends": {prefiller: "killed"}}, "/admin/demo")).body)
    assert await demo.where(document) != prefiller
    assert state["answers"]["broken"] == 0

"""The demo's controls, and the simulated servers that they act on."""

import asyncio
import json
import re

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


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
async def test_the_proxy_resumes_the_stream_of_a_killed_server(lab, path):
    servers = [SimulatedServer(EngineSpec()) for _ in range(2)]
    for each in servers:
        await each.become(Condition.RUNNING)
    by_url = {f"http://127.0.0.1:{each.port}": each for each in servers}
    proxy = await lab.proxy(by_url)
    body = chat(model="demo") if "chat" in path else {"model": "demo", "prompt": "Hello"}
    stream = await proxy.open(body | {"stream": True, "max_tokens": 60}, path)
    begun = await stream.content.readany()
    await by_url[stream.headers["x-lbproxy-backend"]].become(Condition.KILLED)
    texts = re.findall(r'"(?:content|text)":"(.*?)"', (begun + await stream.read()).decode())
    for each in servers:
        await each.become(Condition.KILLED)
    assert "".join(texts) == answer_text(60)
    await proxy.reaches("resumes_total", 1, outcome="resumed")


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

"""A trainer's loop and the bills, before idle vLLM servers that nobody else is using.

    VLLM_URLS=http://a:8000,http://b:8000 VLLM_ADAPTER=/adapters/one pytest -m vllm -s -k training

The servers need `--enable-prompt-tokens-details`, and for the loop the flags for pauses and
adapters in docs/deploying.md. VLLM_ADAPTER is a LoRA adapter's folder on them.
"""

import asyncio
import json
import os
import re
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.engine import fleet
from tests.support.lab import CHAT, clean_environment

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
COUNTERS = {
    "prompt": "prompt_tokens",
    "cached": "prompt_tokens_cached",
    "output": "generation_tokens",
}
PROSE = " ".join(re.findall(r"(?m)^[A-Za-z].*", (ROOT / "docs/tenants.md").read_text()))


class Books:
    """What the proxy has billed, beside what the servers have counted."""

    def __init__(self, proxy, urls):
        self.proxy, self._urls, self._last = proxy, urls, {}

    async def since_last(self):
        await self.proxy.reaches("backend_inflight", 0)
        pages = ""
        for url in self._urls:
            async with self.proxy.http.get(
                f"{url}/metrics", headers={"Accept-Encoding": ""}
            ) as page:
                pages += await page.text()
        now, last = {}, self._last
        for kind, name in COUNTERS.items():
            theirs = sum(map(float, re.findall(rf"(?m)^vllm:{name}_total\S* (\S+)", pages)))
            now[kind] = (int(await self.proxy.metric(f"{kind}_tokens_total")), int(theirs))
        self._last = now
        return {k: (now[k][0] - last[k][0], now[k][1] - last[k][1]) for k in last}


@pytest.fixture
async def books(lab):
    urls = os.environ["VLLM_URLS"].split(",")
    key = os.environ.get("VLLM_API_KEY", "")
    proxy = await lab.process(
        urls, backend_api_key=key, health_interval=2, admin_key="boss", workers=2
    )
    cards = json.loads((await proxy.get("/v1/models")).body)["data"]
    books = Books(proxy, urls)
    books.model = next(card["id"] for card in cards if not card["parent"])
    await books.since_last()
    return books


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.skipif("VLLM_ADAPTER" not in os.environ, reason="needs VLLM_ADAPTER")
async def test_the_trainers_loop_loses_nothing_and_is_billed_as_vllm_counts(books):
    proxy = books.proxy
    trainer = await asyncio.create_subprocess_exec(
        *(sys.executable, ROOT / "examples/trainer_loop.py"),
        *(books.model, os.environ["VLLM_ADAPTER"]),
        env=clean_environment(OPENAI_BASE_URL=f"{proxy.url}/v1", LBPROXY_ADMIN_KEY="boss"),
        stdout=asyncio.subprocess.PIPE,
    )
    output = (await trainer.communicate())[0].decode()
    counts = await books.since_last()
    print(f"\n{output}Billed, counted: {counts}")
    assert trainer.returncode == 0
    assert "'policy'" in output and "abort" not in output
    assert await proxy.metric("errors_total") == await proxy.metric("retries_total") == 0
    assert await proxy.metric("estimated_tokens_total") == 0
    assert all(billed == counted for billed, counted in counts.values())
    assert (await fleet(proxy, "v1/unload_lora_adapter", {"lora_name": "policy"}))[0] == 200


@pytest.mark.skipif("VLLM_ADAPTER" not in os.environ, reason="needs VLLM_ADAPTER")
@pytest.mark.parametrize("in_place", [True, False])
async def test_a_replaced_adapter_finds_nothing_cached(books, in_place):
    proxy, name = books.proxy, uuid.uuid4().hex
    adapter = {"lora_name": name, "lora_path": os.environ["VLLM_ADAPTER"]}

    async def cached_tokens():
        response = await proxy.post(asking(PROSE[:300]) | {"model": name, "max_tokens": 1})
        return json.loads(response.body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    await fleet(proxy, "v1/load_lora_adapter", adapter)
    assert await cached_tokens() == 0 < await cached_tokens()
    if not in_place:
        await fleet(proxy, "v1/unload_lora_adapter", adapter)
    status, _ = await fleet(proxy, "v1/load_lora_adapter", adapter | {"load_inplace": in_place})
    assert (status, await cached_tokens()) == (200, 0)
    await fleet(proxy, "v1/unload_lora_adapter", adapter)


async def test_reported_usage_is_vllms_own_on_every_route(books):
    text = f"{uuid.uuid4()} {PROSE[:600]}"
    for route, body in (
        (CHAT, asking(text) | {"max_tokens": 8}),
        ("/v1/completions", {"prompt": text, "max_tokens": 8}),
        ("/v1/messages", asking(text) | {"max_tokens": 8}),
        ("/v1/responses", {"input": text, "max_output_tokens": 16}),
    ):
        asks = {"stream_options": {"include_usage": True}} if "completions" in route else {}
        for stream in ({}, {"stream": True} | asks):
            await books.proxy.where(body | stream | {"model": books.model}, route)
            counts = await books.since_last()
            assert all(billed == counted for billed, counted in counts.values()), (route, counts)
    assert await books.proxy.metric("estimated_tokens_total") == 0 < counts["cached"][0]

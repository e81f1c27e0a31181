"""Holds the dashboard's figures against real vLLM's metrics and the client's clock.

    VLLM_URLS=http://gpu-1:8000,http://gpu-2:8000 pytest -m vllm -s -k dashboard

It needs Chromium, and servers that nobody else is using.
"""

import asyncio
import os
import time
import uuid
from collections import Counter
from statistics import mean

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.services.browser import look, next_update, open_dashboard, page, row  # noqa: F401
from tests.support.lab import until
from tests.support.status import status_of

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(300)]

CLIENTS, SECONDS = 3, 25  # All of it must fall into the page's minute.


async def counters(lab, url):
    totals = Counter()
    async with lab.http.get(f"{url}/metrics", headers={"Accept-Encoding": "identity"}) as response:
        for family in text_string_to_metric_families(await response.text()):
            for sample in family.samples:
                totals[sample.name.removeprefix("vllm:")] += sample.value
    return totals


async def converse(client, model, ttfts):
    end, messages = time.monotonic() + SECONDS, []
    while time.monotonic() < end:
        if len(messages) % 8 == 0:
            messages = [{"role": "user", "content": f"{uuid.uuid4()} " + "Tell me a story. " * 12}]
        else:
            messages.append({"role": "user", "content": "Go on."})
        began, ttft, text = time.monotonic(), None, ""
        options = {"model": model, "messages": messages, "max_tokens": 4, "stream": True}
        async for chunk in await client.chat.completions.create(**options):
            ttft = ttft or time.monotonic() - began
            text += chunk.choices[0].delta.content or ""
        ttfts.append(ttft)
        messages.append({"role": "assistant", "content": text})


def figure(text):
    number, _, unit = text.partition(" ")
    return float(number.rstrip("%")) * (0.001 if unit == "ms" else 1)


async def test_requests_cache_hits_and_ttft_agree(lab, page):  # noqa: F811
    urls, ttfts = os.environ["VLLM_URLS"].split(","), []
    key = os.environ.get("VLLM_API_KEY", "")
    proxy = await lab.process(urls, backend_api_key=key, admin_key="key", health_interval=1)
    client = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="x", max_retries=0)
    model = next(card.id for card in (await client.models.list()).data if not card.parent)
    await page.add_init_script("sessionStorage.lbproxyKey = 'key'")
    await open_dashboard(page, proxy)

    async def steps_pass(count):
        async def steps():
            await asyncio.sleep(0.2)
            return len((await status_of(proxy))["history"])

        target = await steps() + count

        async def reached():
            return await steps() >= target

        await until(reached)

    await steps_pass(1)  # Hits are counted between two readings of a backend's metrics.
    before = [await counters(lab, url) for url in urls]
    await asyncio.gather(*(converse(client, model, ttfts) for _ in range(CLIENTS)))
    await steps_pass(2)
    await next_update(page)
    seconds = 5 * min(12, len((await status_of(proxy))["history"]))
    shown = {"fleet": (await page.locator("#tiles b").all_inner_texts())[2:5]}
    for url in urls:
        rate, hits, _, ttft = (await row(page, url).locator(".figure").all_inner_texts())[1:]
        shown[url] = [rate, ttft, hits]
    steps = (await status_of(proxy))["history"]
    await look(page, "real-vllm")

    real = {url: await counters(lab, url) - was for url, was in zip(urls, before, strict=True)}
    real["fleet"] = fleet = sum(real.values(), Counter())
    print(f"\nThe clients: {len(ttfts)} requests, mean TTFT {mean(ttfts):.3f} s")
    print(
        "The status: requests, prompt, cached, TTFT ms, streams:",
        *map(sum, zip(*steps, strict=True)),
    )
    for name, vllm in real.items():
        requests, queried = vllm["request_success_total"], vllm["prefix_cache_queries_total"]
        found, ttft = vllm["prefix_cache_hits_total"], vllm["time_to_first_token_seconds_sum"]
        print(
            f"{name}: the page {shown[name]} over {seconds} s; vLLM {requests:.0f} requests, "
            f"{ttft / requests:.3f} s, {found:.0f} of {queried:.0f} tokens"
        )
        assert figure(shown[name][0]) == pytest.approx(requests / seconds, abs=0.051)
        assert figure(shown[name][1]) == pytest.approx(ttft / requests, rel=0.2, abs=0.05)
        assert figure(shown[name][2]) == pytest.approx(100 * found / queried, abs=0.51)
    assert sum(step[0] for step in steps) == len(ttfts) == fleet["request_success_total"]
    assert figure(shown["fleet"][1]) == pytest.approx(mean(ttfts), rel=0.05, abs=0.03)

"""Bills and separate caches, before idle vLLM servers that nobody else is using.

    VLLM_URLS=http://a:8000 pytest -m vllm -s -k real_tenants

The first server needs no flags. It may serve a generative, a pooling or a speech model: each test
takes the routes that it has. Run it once for each kind.
"""

import io
import json
import os
import re
import uuid
import wave
from collections import Counter
from random import Random

import aiohttp
import pytest

from tests.real_vllm.test_real_resume import Relays
from tests.support.lab import CHAT, until
from tests.tenants.bodies import GENERATION, UPLOAD, json_body

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

A, B = {"x-api-key": "one"}, {"x-api-key": "two"}
PROSE = "The sky is blue because air scatters short waves of light more than long ones. "
CODE = "def mean(xs: list[float]) -> float:\n    return sum(xs) / len(xs) if xs else 0.0\n"
DIGITS = "3.14159265358979 2.71828182845904 "


def turns(text):
    return [{"role": "user", "content": text}]


def generating(text, tokens=6):
    limit = {"max_tokens": tokens, "temperature": 0}
    return {
        CHAT: {"messages": turns(text)} | limit,
        "/v1/completions": {"prompt": text} | limit,
        "/v1/messages": {"messages": turns(text)} | limit,
        "/v1/responses": {"input": text, "max_output_tokens": tokens, "temperature": 0},
    }


def requests(text):
    """Every kind of request, as routes and bodies."""
    for route, body in generating(text).items():
        yield from ((route, body), (route, body | {"stream": True}))
    yield CHAT, generating(text)[CHAT] | {"stream": "true", "stream_interval": 100_000}
    yield f"{CHAT}/batch", {"messages": [turns(text), turns("")], "max_tokens": 2}
    yield "/v1/completions", {"prompt": [text, "Hi"], "max_tokens": 2, "stream": True}
    yield "/generative_scoring", {"query": text, "items": ["a"], "label_token_ids": [5, 6]}
    for route in ("/v1/embeddings", "/pooling", "/classify"):
        yield route, {"input": [text, "Hi"]}
    yield "/v1/embeddings", {"input": text, "encoding_format": "bytes"}
    yield "/v1/embeddings", {"input": text, "encoding_format": "bytes_only"}
    yield "/v2/embed", {"texts": [text]}
    for route in ("/score", "/v1/score"):
        yield route, {"text_1": text, "text_2": "Hi"}
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        yield route, {"query": text, "documents": ["Hi"]}


class Server:
    """One real server, and a proxy with two tenants before it."""

    def __init__(self, lab, url, model, paths):
        self.lab, self.url, self.model, self.paths = lab, url, model, paths

    async def start_proxy(self, backends):
        self.proxy = await self.lab.process(backends, api_keys="a:one,b:two", health_interval=2)

    async def is_idle(self):
        return not await self.value("num_requests_running")

    async def counter(self, name):
        return await self.value(f"{name}_total")

    async def metrics(self):
        async with self.lab.http.get(f"{self.url}/metrics", headers={"Accept-Encoding": ""}) as r:
            return await r.text()

    async def value(self, name):
        samples = re.findall(rf"(?m)^vllm:{name}{{\S* (\S+)", await self.metrics())
        return int(sum(map(float, samples)))

    async def counted(self):
        return Counter(
            prompt=await self.counter("prompt_tokens"),
            output=await self.counter("generation_tokens"),
        )

    async def billed(self, tenant):
        kinds = ("prompt", "output")
        return Counter(
            {k: await self.proxy.metric(f"{k}_tokens_total", tenant=tenant) for k in kinds}
        )

    async def post(self, route, body, headers):
        """Return once the request has been billed."""
        before = await self.proxy.metric("billed_requests_total")
        response = await self.proxy.post(body | {"model": self.model}, route, headers=headers)
        assert response.status == 200, (route, response.body)
        await self.proxy.reaches("billed_requests_total", before + 1)

    async def reported(self, route, body):
        """What the server says of this request, without the proxy and without a stream."""
        body = {k: v for k, v in body.items() if not k.startswith(("stream", "encoding_format"))}
        async with self.lab.http.post(self.url + route, json=body | {"model": self.model}) as r:
            answer = await r.json()
        usage = answer.get("usage") or answer["meta"]["billed_units"]
        cached = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
        return Counter(
            prompt=usage.get("prompt_tokens") or usage["input_tokens"] + sum(cached),
            output=usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        )


@pytest.fixture
async def server(lab):
    url = os.environ["VLLM_URLS"].split(",")[0]
    paths = (await (await lab.http.get(f"{url}/openapi.json")).json())["paths"]
    model = (await (await lab.http.get(f"{url}/v1/models")).json())["data"][0]["id"]
    await (server := Server(lab, url, model, paths)).start_proxy([url])
    if "/v2/embed" in paths:
        has_cache = 'enable_prefix_caching="True"' in await server.metrics()
        response = await server.proxy.post({"texts": ["Hi"]}, "/v2/embed", headers=A)
        assert response.status == (403 if has_cache else 200)
        if has_cache:
            del paths["/v2/embed"]
        await server.start_proxy([url])  # With empty bills.
    return server


def needs(server, route):
    if route not in server.paths:
        pytest.skip(f"the server has no {route}")


async def test_each_tenants_totals_are_what_vllm_reports(server):
    relays = Relays(server.lab, ignored=())
    if CHAT in server.paths:  # To cut streams, and to have a second backend for their rest.
        await server.start_proxy([await relays.before(server.url) for _ in range(2)])
    expected, count = {"a": Counter(), "b": Counter()}, 0
    for route, body in requests(PROSE):
        if route in server.paths:
            for tenant, key in (("a", A), ("b", B))[: 1 + count % 2]:
                await server.post(route, body, key)
                expected[tenant] += await server.reported(route, body)
                assert await server.billed(tenant) == expected[tenant], (route, body)
            count += 1
    for route, body in generating("The sky is blue because", 12).items():
        if route in server.paths:
            relays.cut_after = 7
            await server.post(route, body | {"stream": True}, A)
            expected["a"] += await server.reported(route, body)
            assert await server.billed("a") == expected["a"], (route, "resumed")
    if not count:
        pytest.skip("the server takes no text")
    resumed = await server.proxy.metric("resumes_total", outcome="resumed")
    print(f"\n{count} kinds of request, {resumed:g} resumed: {expected}")
    assert resumed == 4 * (CHAT in server.paths)
    for kind in ("prompt", "output"):
        assert await server.proxy.metric("estimated_tokens_total", kind=kind) == 0


async def test_a_second_tenant_gets_no_cache_hit(server):
    if not await server.counter("prefix_cache_queries"):
        await server.post(*next(each for each in requests("Hi") if each[0] in server.paths), A)
    if not await server.counter("prefix_cache_queries"):
        pytest.skip("the server has no prefix cache")
    print("\nCached tokens for the first tenant, for it again, and for the second:")
    for number, (route, _) in enumerate(requests("")):
        if route in server.paths:
            _, body = [*requests(f"{uuid.uuid4()} {PROSE * 8}")][number]
            own_salt, hits = {"cache_salt": str(uuid.uuid4())}, []
            for key in (A, A, B):
                before = await server.counter("prefix_cache_hits")
                await server.post(route, body | own_salt, key)
                hits.append(await server.counter("prefix_cache_hits") - before)
            print(f"  {route}: {hits}")
            assert hits[1] > 0 == hits[0] == hits[2]


@pytest.mark.parametrize("route", GENERATION)
async def test_an_answer_that_is_left_is_billed_within_a_quarter(server, route):
    needs(server, route)
    print(f"\n{route}, billed and counted:")
    for text in ("Tell me a long story about the sea.", PROSE * 4, CODE * 4, DIGITS * 4):
        body = generating(text, 200)[route] | {"stream": True, "model": server.model}
        billed, counted = await server.billed("a"), await server.counted()
        requests_before = await server.proxy.metric("billed_requests_total")
        response = await server.proxy.open(body | {"ignore_eos": True}, route, headers=A)
        for _ in range(24):
            await response.content.readuntil(b"\n\n")
        response.close()
        await server.proxy.reaches("billed_requests_total", requests_before + 1)
        await until(server.is_idle)
        billed, counted = await server.billed("a") - billed, await server.counted() - counted
        print(f"  {text[:20]!r}: {dict(billed)} {dict(counted)}")
        assert billed == pytest.approx(counted, rel=0.25)


async def test_no_body_is_served_without_its_exact_bill(server):
    needs(server, CHAT)
    random, served, before = Random(2), 0, await server.counted()
    headers = A | {"content-type": "application/json"}
    for route in random.choices((*GENERATION, f"{CHAT}/batch"), k=80):
        body = json_body(random, route, server.model, "other")
        response = await server.proxy.post(body, route, headers=headers)
        served += response.status == 200
        await server.proxy.reaches("billed_requests_total", served)
        billed = await server.billed("a")
        assert billed == await server.counted() - before, (route, body[:500], response.body)
    print(f"\n{served} of 80 served: {dict(billed)}")
    assert served > 30


async def test_a_background_response_that_nobody_reads_is_billed(server):
    needs(server, "/v1/responses")
    body = generating(PROSE)["/v1/responses"]
    response = await server.proxy.post(
        body | {"model": server.model, "background": True}, "/v1/responses", headers=A
    )
    if response.status == 400:
        pytest.skip("the server stores no responses")
    await until(lambda: server.proxy.metric("output_tokens_total"))
    assert await server.billed("a") == await server.reported("/v1/responses", body)


async def transcribe(server, url, **fields):
    with wave.open(audio := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(2 * 16_000 * 3))
    form = aiohttp.FormData({"model": server.model, "max_completion_tokens": "4"} | fields)
    form.add_field("file", audio.getvalue(), filename="silence.wav")
    async with server.lab.http.post(url + UPLOAD, data=form, headers=A) as response:
        assert response.status == 200
        return await response.text()


@pytest.mark.parametrize("response_format", ["json", "verbose_json"])
async def test_an_upload_is_billed_by_its_seconds(server, response_format):
    needs(server, UPLOAD)
    answer = json.loads(await transcribe(server, server.proxy.url, response_format=response_format))
    assert (answer["usage"]["seconds"] if response_format == "json" else answer["duration"]) == 3
    await server.proxy.reaches("audio_seconds_total", 3, tenant="a")


async def test_a_streamed_upload_is_billed_by_its_tokens(server):
    needs(server, UPLOAD)
    assert "usage" not in await transcribe(server, server.proxy.url, stream="true")
    await server.proxy.reaches("billed_requests_total", 1)
    direct = await transcribe(server, server.url, stream="true", stream_include_usage="true")
    usage = json.loads(direct.split("data: ")[-2])["usage"]
    reported = Counter(prompt=usage["prompt_tokens"], output=usage["completion_tokens"])
    assert await server.billed("a") == reported

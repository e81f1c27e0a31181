import asyncio
import json
from collections import Counter

import pytest

from tests.support.backend import answer, hold
from tests.support.lab import CHAT, chat, until

A, B = {"x-api-key": "one"}, {"x-api-key": "two"}


async def test_a_limit_is_exact_across_workers(lab, start):
    backend = await lab.backend()
    proxy = await start([backend], "requests_per_minute = 5", lab.process, workers=2)
    responses = await asyncio.gather(*(proxy.post(headers=A) for _ in range(30)))
    assert Counter(response.status for response in responses) == {200: 5, 429: 25}
    served, refused = ([r.headers for r in responses if r.status == s] for s in (200, 429))
    assert sorted(headers["x-ratelimit-remaining-requests"] for headers in served) == [*"01234"]
    assert 1 < int(refused[0]["Retry-After"]) <= 12
    assert refused[0]["x-ratelimit-limit-requests"] == "5"
    assert "x-ratelimit-limit-tokens" not in refused[0]
    assert "x-ratelimit-limit-requests" not in (await proxy.post(headers=B)).headers
    await proxy.reaches("rate_limited_total", 25, tenant="a")
    assert len(backend.requests) == 6


@pytest.mark.parametrize(("ending", "used"), [("usage", 700), ("error", 0)])
async def test_tokens_are_charged_on_entry_and_settled_at_the_end(lab, start, ending, used):
    proxy = await start([await lab.backend(behave=hold)], "tokens_per_minute = 6000")
    bucket, now = proxy.core.limits.buckets["a"]["tokens"], asyncio.get_running_loop().time
    began, body = now(), chat("a" * 4000, max_tokens=4000)
    call = proxy.begin(body, headers=A)
    request = await lab.arrival()
    assert (await proxy.post(body, headers=A)).status == 429
    if ending == "usage":
        request.reply(body={"usage": {"prompt_tokens": 600, "completion_tokens": 100}})
    else:
        request.reply(400, {"error": {"code": 400}})
    await call
    await proxy.reaches("requests_total", 2)
    assert 6000 - used <= bucket.level(now()) <= 6000 - used + 100 * (now() - began)


async def test_a_new_weight_counts_for_those_that_already_wait(lab, start, tmp_path):
    backend = await lab.backend(behave=hold)
    proxy = await start([backend], max_backend_inflight=1)
    calls = [proxy.begin(chat(user=key["x-api-key"]), headers=key) for key in [A, B] * 8]
    await proxy.reaches("queue_depth", 15)
    (tmp_path / "tenants").write_text("[tenants.a]\nweight = 100")
    await until(lambda: proxy.core.reloader.settings.tenant("a").weight == 100)
    backend.behave = answer
    (await lab.arrival()).reply()
    await asyncio.gather(*calls)
    assert [request.json["user"] for request in backend.requests[-6:]] == ["two"] * 6


async def test_other_models_do_not_exist_for_a_tenant(lab, start):
    backend = await lab.backend(models=["m", "n"])
    proxy = await start([backend], 'models = ["m", "gone"]')
    hidden, unknown = [await proxy.post(chat(model=name), headers=A) for name in "nx"]
    assert (hidden.status, hidden.body) == (404, unknown.body.replace(b"`x`", b"`n`"))
    for body in (chat(model=None), chat(model=["m"]), b'{"model": "n", NaN'):
        assert (await proxy.post(body, headers=A)).status == 400
    assert backend.requests == []
    assert await proxy.where(headers=A) == await proxy.where(chat(model="n"), headers=B)
    for key, names in ((A, ["m"]), (B, ["m", "n"])):
        cards = json.loads((await proxy.get("/v1/models", headers=key)).body)["data"]
        assert [card["id"] for card in cards] == names
    assert (await proxy.get("/v1/models/n", headers=A)).status == 404


@pytest.mark.parametrize("route", ["/v1/chat/completions/batch", "/v1/embeddings", "/score"])
async def test_the_best_priority_binds_where_vllm_reads_only_the_body(lab, start, route):
    backend = await lab.backend()
    proxy = await start([backend], "best_priority = 10")
    claims = ((-5, 10), ("-5", 10), (-5.0, 10), (None, 10), (20, 20), ("high", "high"))
    for claim, granted in claims:
        body = {"model": "m", "input": "Hi"} | ({"priority": claim} if claim else {})
        await proxy.where(body, route, headers=A)
        assert (body | {"priority": granted}).items() <= backend.requests[-1].json.items()
    await proxy.where(b'{"model": "m"}', route, headers=B)
    assert "priority" not in backend.requests[-1].json


async def test_open_requests_past_the_limit_get_429_and_a_slot_comes_back_however_one_ends(
    lab, start
):
    backend = await lab.backend(behave=hold)
    proxy = await start([backend], "max_open_requests = 2", lab.process, workers=2)
    for count, end in enumerate(("reply", "refuse", "leave"), 1):
        calls = [proxy.begin(headers=A) for _ in range(2)]
        requests = [await lab.arrival() for _ in calls]
        assert (await proxy.post(headers=A)).status == 429
        for call, request in zip(calls, requests, strict=True):
            call.cancel() if end == "leave" else request.reply(200 if end == "reply" else 400)
        await proxy.reaches("requests_total", 3 * count)
    backend.behave = answer
    assert {r.status for r in await asyncio.gather(*(proxy.post(headers=A) for _ in "12"))} == {200}


async def test_what_the_proxy_is_too_busy_for_costs_nothing(lab, start):
    backend = await lab.backend(started=False)
    proxy = await start([backend], "requests_per_minute = 1\ntokens_per_minute = 300")
    assert [(await proxy.post(headers=A)).status for _ in range(3)] == [503] * 3
    await backend.start()
    await proxy.reaches("backend_up", 1)
    assert [(await proxy.post(headers=A)).status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, chat("", max_tokens=400)),
        (CHAT, chat(max_tokens=50, n=8)),
        ("/v1/completions", {"model": "m", "prompt": ["a"] * 8, "max_tokens": 50}),
        ("/v1/completions", {"model": "m", "prompt_embeds": "AAAA", "max_tokens": 400}),
        ("/score", {"model": "m", "text_1": "a", "text_2": "b" * 1600}),
    ],
)
async def test_every_kind_of_work_is_charged_on_entry(lab, start, route, fields):
    proxy = await start([await lab.backend()], "tokens_per_minute = 600")
    response = await proxy.post(fields, route, headers=A)
    assert 185 < int(response.headers["x-ratelimit-remaining-tokens"]) <= 200
    assert await proxy.metric("billed_requests_total", tenant="a") == 1

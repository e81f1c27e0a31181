import asyncio
import json
from collections import Counter

import pytest

from tests.support.backend import TOKEN, answer, hold, recorded, replay
from tests.support.lab import chat, until
from tests.support.writer import Writer

A, B = {"x-api-key": "one"}, {"x-api-key": "two"}


@pytest.fixture
def start(lab, tmp_path):
    def start(backends, terms="", run=lab.proxy, **settings):
        (tmp_path / "tenants").write_text(f"[tenants.a]\n{terms}")
        files = {"api_keys": "a:one,b:two", "tenants_file": tmp_path / "tenants"}
        return run(backends, **files, **settings)

    return start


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


@pytest.mark.parametrize(("ending", "used"), [("usage", 700), ("error", 0), ("left", 5005)])
async def test_tokens_are_charged_on_entry_and_settled_at_the_end(lab, start, ending, used):
    proxy = await start([await lab.backend(behave=hold)], "tokens_per_minute = 6000")
    bucket, now = proxy.core.limits.buckets["a"]["tokens"], asyncio.get_running_loop().time
    began, body = now(), chat("a" * 4000, max_tokens=4000)
    call = proxy.begin(body, headers=A)
    request = await lab.arrival()
    assert (await proxy.post(body, headers=A)).status == 429
    if ending == "usage":
        request.reply(body={"usage": {"prompt_tokens": 600, "completion_tokens": 100}})
    elif ending == "error":
        request.reply(400, {"error": {"code": 400}})
    else:
        call.cancel()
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


def store(request):
    """As vLLM, which takes `request_id` for the id."""
    response_id = request.json.get("request_id") or request.target.split("/")[3]
    usage = None if request.json.get("background") else {"input_tokens": 7, "output_tokens": 3}
    request.reply(body={"id": response_id, "object": "response", "usage": usage})


@pytest.mark.parametrize("own_id", [{}, {"request_id": "resp_mine"}])
async def test_a_stored_response_is_its_tenants_alone(lab, start, own_id):
    backend = await lab.backend(behave=store)
    proxy, replica = await start([backend]), await start([backend])
    body = {"model": "m", "input": "Hi"}
    made = json.loads((await proxy.post(body | own_id, "/v1/responses", headers=A)).body)["id"]
    for each in [proxy] if own_id else [proxy, replica]:
        for key, status in ((B, 404), (A, 200)):
            follow_up = body | {"previous_response_id": made}
            assert (await each.get(f"/v1/responses/{made}", headers=key)).status == status
            assert (
                await each.post(b"", f"/v1/responses/{made}/cancel", headers=key)
            ).status == status
            assert (await each.post(follow_up, "/v1/responses", headers=key)).status == status


async def usage(proxy):
    names = ("billed_requests", "prompt_tokens", "output_tokens", "estimated_tokens")
    return [await proxy.metric(f"{name}_total", tenant="a", model="m") for name in names]


@pytest.mark.parametrize(("background", "counts"), [(False, [1, 7, 3, 0]), (True, [1, 10, 3, 10])])
async def test_a_stored_response_is_counted_once(lab, start, background, counts):
    proxy = await start([await lab.backend(behave=store)])
    body = {"model": "m", "input": "a" * 40, "background": background}
    made = json.loads((await proxy.post(body, "/v1/responses", headers=A)).body)["id"]
    for _ in range(2):
        assert (await proxy.get(f"/v1/responses/{made}", headers=A)).status == 200
    assert await usage(proxy) == counts
    assert await proxy.metric("output_tokens_total") == 3


@pytest.mark.parametrize("step", [50, 100_000], ids=["in pieces", "all at once"])
async def test_a_stream_without_usage_is_estimated_and_marked(lab, start, step):
    events = recorded("chat_stream_usage.http").split(b"\n\n")
    reported = json.loads(events[-3][6:])["usage"]
    prompt, output = reported["prompt_tokens"], reported["completion_tokens"]
    backend = await lab.backend(behave=replay(b"\n\n".join(events), step))
    proxy = await start([backend])
    await proxy.where(chat("a" * 400, stream=True), headers=A)
    assert await usage(proxy) == [1, prompt, output, 0]

    backend.behave = replay(b"\n\n".join([*events[:-3], *events[-2:]]), step)
    await proxy.where(chat("b" * 400, stream=True), headers=A)
    await proxy.where({"model": "m", "prompt": "c" * 400}, "/tokenize", headers=A)
    assert await usage(proxy) == [2, prompt + 100, 2 * output, 100 + output]


async def test_a_stream_that_breaks_pays_for_its_output_and_an_error_for_nothing(lab, start):
    backend = await lab.backend(behave=replay(recorded("error_in_stream_bad_regex.http"), 999))
    proxy = await start([backend])
    await proxy.where(chat(stream=True), headers=A)
    assert await usage(proxy) == [0, 0, 0, 0]

    backend.behave = hold
    response = asyncio.create_task(proxy.open(chat("a" * 400, stream=True, n=2), headers=A))
    await until(lambda: len(backend.requests) == 2)
    backend.requests[1].open_stream(TOKEN * 3)
    await response
    backend.requests[1].drop()
    await proxy.reaches("broken_answers_total", 1, model="m")
    assert await usage(proxy) == [1, 100, 3, 103]


async def test_a_message_that_is_left_pays_for_its_output(lab, start):
    """Its first event reports usage, with no output."""
    events = [event + b"\n\n" for event in recorded("messages_stream.http").split(b"\n\n")]
    proxy = await start([await lab.backend(behave=hold)])
    opened = asyncio.create_task(proxy.open(chat(stream=True), "/v1/messages", headers=A))
    (await lab.arrival()).open_stream(b"".join(events[:5]))
    await (response := await opened).content.readuntil(b" How")
    response.close()
    await proxy.reaches("billed_requests_total", 1)
    assert await usage(proxy) == [1, 32, 3, 3]


async def test_a_whole_answer_that_is_aborted_pays_for_what_it_reports(lab, start):
    reported = {"prompt_tokens": 7, "completion_tokens": 3}
    body = {"choices": [{"finish_reason": "abort"}], "usage": reported}
    proxy = await start([await lab.backend(behave=lambda request: request.reply(body=body))])
    await proxy.where(headers=A)
    assert await usage(proxy) == [1, 7, 3, 0]


@pytest.mark.parametrize("reported", [True, False])
async def test_a_resumed_stream_is_billed_as_an_uncut_one(lab, start, reported):
    proxy = await start(await lab.backends(2, behave=(writer := Writer())))
    body = chat(stream=True, stream_options={"include_usage": reported})
    await proxy.where(body, headers=A)
    uncut, writer.cuts = await usage(proxy), [5]
    await proxy.where(body, headers=A)
    assert await proxy.metric("resumes_total", outcome="resumed") == 1
    assert await usage(proxy) == pytest.approx([2 * each for each in uncut], abs=not reported)
    assert await proxy.metric("billed_requests_total") == 2

import asyncio
import json

import aiohttp
import pytest

from tests.support.backend import DONE, TOKEN, cache_config, hold, recorded, replay
from tests.support.lab import chat, until
from tests.support.writer import Writer
from tests.tenants.bodies import form_of

A = {"x-api-key": "one"}
RESPONSES = "/v1/responses"


async def usage(proxy):
    names = ("billed_requests", "prompt_tokens", "output_tokens", "estimated_tokens")
    return [await proxy.metric(f"{name}_total", tenant="a", model="m") for name in names]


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
    assert await usage(proxy) == [2, prompt + 105, 2 * output, 105 + output]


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
    assert await usage(proxy) == [1, 105, 3, 108]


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


def with_tokenizer(request):
    """Its template adds 30 tokens, and each letter is one. Other requests are left to the test."""
    if request.target == "/tokenize":
        request.reply(body={"count": 30 + len(request.json["messages"][-1]["content"])})


async def leave(lab, proxy, body, route="/v1/chat/completions", events=b""):
    call = proxy.begin(body, route, headers=A)
    request = await lab.arrival()
    if events:
        request.open_stream(events)
        await until(lambda: not pending(proxy))
    call.cancel()
    await proxy.reaches("billed_requests_total", 1)


def pending(proxy):
    return any(member.backend.pending for member in proxy.core.fleet.members.values())


@pytest.mark.parametrize(("events", "output"), [(TOKEN * 3, 3), (b"", 0)], ids=["begun", "not"])
async def test_the_backend_counts_the_prompt_of_a_stream_that_is_left(lab, start, events, output):
    proxy = await start([await lab.backend(behave=with_tokenizer)])
    await leave(lab, proxy, chat("1" * 400, stream=True), events=events)
    assert (await usage(proxy))[:3] == [1, 430, output]


async def test_a_request_that_is_left_in_the_queue_is_not_billed(lab, start):
    proxy = await start([await lab.backend(behave=hold)], max_backend_inflight=1)
    running = proxy.begin(headers=A)
    await lab.arrival()
    waiting = proxy.begin(headers=A)
    await proxy.reaches("queue_depth", 1)
    waiting.cancel()
    await proxy.reaches("requests_total", 1)
    assert await usage(proxy) == [0, 0, 0, 0]
    running.cancel()


@pytest.mark.parametrize("unseen", [{}, {"stream": True, "stream_interval": 100_000}])
async def test_output_that_was_never_sent_is_billed_by_the_models_speed(lab, start, unseen):
    fast = {"usage": {"prompt_tokens": 0, "completion_tokens": 10**9}}
    later = asyncio.get_running_loop().call_later
    backend = await lab.backend(behave=lambda request: later(0.01, request.reply, 200, fast))
    proxy = await start([backend], request_timeout=0.6)
    await proxy.where(headers={"x-api-key": "two"})
    backend.behave = hold
    body = chat("a" * 400, max_tokens=4000, n=2, **unseen)
    assert (await proxy.post(body, headers=A)).status == 504
    await proxy.reaches("requests_total", 2)
    assert await usage(proxy) == [1, 105, 8000, 8105]


@pytest.mark.parametrize("ending", ["completed", "read", "lost", "left"])
async def test_a_background_response_is_billed_once_even_if_nobody_reads_it(lab, start, ending):
    stored = {"object": "response", "status": "queued", "usage": None}

    def behave(request):
        if request.target == RESPONSES:
            stored["id"] = request.json["request_id"]
            if ending == "left":
                return
        request.reply(404 if stored["status"] == "lost" else 200, stored)

    backend = await lab.backend(behave=behave)
    proxy = await start([backend], "max_open_requests = 1")
    body = {"model": "m", "input": "a" * 40, "background": True, "max_output_tokens": 2}
    call = proxy.begin(body, RESPONSES, headers=A)
    await lab.arrival()
    call.cancel() if ending == "left" else await call
    await until(lambda: sum(request.method == "GET" for request in backend.requests) > 1)
    assert await usage(proxy) == [1, 0, 0, 0]
    assert (await proxy.post(headers=A)).status == 429
    stored |= {"status": ending, "usage": {"input_tokens": 7, "output_tokens": 3}}
    for _ in range(2 * (ending == "read")):
        assert (await proxy.get(f"{RESPONSES}/{stored['id']}", headers=A)).status == 200
    await until(lambda: proxy.metric("output_tokens_total"))
    assert await usage(proxy) == ([1, 10, 2, 12] if ending == "lost" else [1, 7, 3, 0])
    causes = await proxy.metric("uncached_tokens_total")
    assert causes == await proxy.metric("prompt_tokens_total")
    assert (await proxy.post(headers=A)).status != 429


async def test_a_request_that_follows_a_stored_response_is_charged_for_its_tokens(lab, start):
    def behave(request):
        reported = {"input_tokens": 4000, "output_tokens": 1000}
        request.reply(body={"id": request.json["request_id"], "usage": reported})

    proxy = await start([await lab.backend(behave=behave)], "tokens_per_minute = 6000")
    body = {"model": "m", "input": "Hi", "max_output_tokens": 1}
    made = json.loads((await proxy.post(body, RESPONSES, headers=A)).body)["id"]
    follow_up = await proxy.post(body | {"previous_response_id": made}, RESPONSES, headers=A)
    assert follow_up.status == 429


@pytest.mark.parametrize("encoding", ["bytes", "bytes_only"])
async def test_embeddings_as_bytes_are_billed_as_reported(lab, start, encoding):
    def behave(request):
        has_usage = request.json["encoding_format"] == "bytes"
        metadata = 'metadata: {"usage": {"prompt_tokens": 53, "total_tokens": 53}}\r\n' * has_usage
        request.send(f"HTTP/1.1 200 OK\r\n{metadata}transfer-encoding: chunked\r\n\r\n".encode())
        request.end(b"\0\1")

    proxy = await start([await lab.backend(behave=behave)])
    body = {"model": "m", "input": ["Hi"], "encoding_format": encoding}
    response = await proxy.post(body, "/v1/embeddings", headers=A)
    assert (response.body, "metadata" in response.headers) == (b"\0\1", encoding == "bytes")
    await proxy.reaches("billed_requests_total", 1)
    assert await usage(proxy) == [1, 53, 0, 0]


async def transcribe(lab, start, behave, **fields):
    backend = await lab.backend(behave=behave)
    backend.metrics = cache_config(prefix_caching=False)
    proxy = await start([backend])
    form = aiohttp.FormData({"model": "m"} | fields)
    form.add_field("file", b"RIFF", filename="a.wav")
    async with lab.http.post(f"{proxy.url}/v1/audio/transcriptions", data=form, headers=A) as r:
        return proxy, await r.read()


@pytest.mark.parametrize("asks", ["true", "false", None])
async def test_a_streamed_transcription_is_billed_by_its_tokens(lab, start, asks):
    counts = b'data: {"choices":[],"usage":{"prompt_tokens":304,"completion_tokens":2}}\n\n'

    def behave(request):
        request.open_stream(TOKEN)
        wants_usage = form_of(request).get("stream_include_usage") == "true"
        request.end(counts * wants_usage + DONE)

    fields = {"stream": "true"} | ({"stream_include_usage": asks} if asks else {})
    proxy, answer = await transcribe(lab, start, behave, **fields)
    assert answer == TOKEN + counts * (asks == "true") + DONE
    await proxy.reaches("billed_requests_total", 1)
    assert await usage(proxy) == [1, 304, 2, 0]


@pytest.mark.parametrize(
    "reported",
    [{"usage": {"type": "duration", "seconds": 3}}, {"duration": 2.4}, {"duration": "3"}],
)
async def test_a_transcription_is_billed_by_its_seconds(lab, start, reported):
    proxy, _ = await transcribe(lab, start, lambda r: r.reply(body={"text": "Hi"} | reported))
    await proxy.reaches("audio_seconds_total", 3, tenant="a", model="m")
    assert await usage(proxy) == [1, 0, 0, 0]

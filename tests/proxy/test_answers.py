"""What a backend sends reaches the client as it was sent, and as it arrives."""

import asyncio
import gzip
import json

import aiohttp
import anthropic
import openai
import pytest

from tests.support.backend import DONE, TOKEN, hold, recorded, replay
from tests.support.lab import chat, until
from tests.support.sdks import Sdks
from tests.support.wire import STREAM_BODY, post
from tests.support.writer import ARGUMENTS, Writer

STREAM = chat(stream=True)
USAGE = {"stream_options": {"include_usage": True}}


async def test_each_event_is_passed_on_as_it_arrives(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    opening = asyncio.create_task(proxy.open(STREAM))
    request = await lab.arrival()
    request.open_stream(TOKEN)
    response = await opening
    assert response.headers["X-Accel-Buffering"] == "no"
    assert await response.content.readexactly(len(TOKEN)) == TOKEN
    for event in (TOKEN, b"data: 1\r\n\r\n", b"data: %b\n\n" % (b"a" * (4 << 20)), b": c\n\n"):
        request.chunks(event[:-1], event[-1:])
        assert await response.content.readexactly(len(event)) == event
    for event in (TOKEN, b": c\n\n", TOKEN):  # One read each, as a slow engine gives them.
        request.chunks(event)
        assert await response.content.readexactly(len(event)) == event
    request.end(DONE[:-2])
    assert await response.content.read() == DONE[:-2]


@pytest.mark.parametrize(
    ("name", "path", "usage"),
    [
        ("chat_stream_usage.http", "/v1/chat/completions", (32, 4)),
        ("chat_stream_keepalive_comments.http", "/v1/chat/completions", (2, 2)),
        ("responses_stream.http", "/v1/responses", (32, 3)),
        ("messages_stream.http", "/v1/messages", (32, 3)),
        ("error_engine_died_mid_stream.http", "/v1/chat/completions", (2, 5)),
        ("error_in_stream_bad_regex.http", "/v1/chat/completions", (0, 0)),
    ],
)
async def test_real_streams_pass_unchanged_however_they_are_split(lab, name, path, usage):
    backends, body = await lab.backends(2), recorded(name)
    proxy = await lab.proxy(backends, resume="off" if "died" in name else "auto")
    steps = (1, 2, 3, 7, 100, len(body))
    for step in steps:
        for backend in backends:
            backend.behave = replay(body, step)
        assert (await proxy.post(STREAM | USAGE, path)).body == body
    assert await proxy.metric("retries_total") == 0
    counted = [await proxy.metric(f"{kind}_tokens_total") for kind in ("prompt", "output")]
    assert counted == [tokens * len(steps) for tokens in usage]


@pytest.mark.parametrize(
    ("name", "usage"),
    [("chat.http", [32, 4]), ("responses.http", [31, 3]), ("messages.http", [32, 4])],
)
async def test_real_whole_answers_pass_unchanged_and_are_counted(lab, name, usage):
    body = recorded(name)
    proxy = await lab.proxy([await lab.backend(behave=lambda request: request.reply(body=body))])
    assert (await proxy.post()).body == body
    assert [await proxy.metric(f"{kind}_tokens_total") for kind in ("prompt", "output")] == usage


async def test_cookies_redirects_and_gzip_are_passed_on_and_not_acted_on(lab):
    packed = gzip.compress(b"{}")
    lines = "Set-Cookie: a=1\r\nSet-Cookie: b=2\r\nLocation: /x\r\nContent-Encoding: gzip\r\n"
    backend = await lab.backend(behave=lambda request: request.reply(302, packed, lines))
    proxy = await lab.proxy([backend])
    for _ in range(2):
        response = await proxy.post(allow_redirects=False)
        assert (response.status, response.body, response.headers["Location"]) == (302, packed, "/x")
        assert response.headers.getall("Set-Cookie") == ["a=1", "b=2"]
    assert [request.header("cookie") for request in backend.requests] == [[], []]


async def test_a_large_answer_flows_and_a_cut_one_is_seen_to_be_cut(lab):
    body = json.dumps({"data": "a" * (8 << 20)}).encode()
    backend = await lab.backend(behave=lambda request: request.reply(body=body))
    proxy = await lab.proxy([backend])
    assert (await proxy.post()).body == body
    backend.behave = hold
    opening = asyncio.create_task(proxy.open())
    await lab.arrival()
    request = await lab.arrival()
    request.send(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body[:-1]))
    response = await opening
    request.drop()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


def die_mid_event(first):
    def behave(request):
        request.open_stream(first, b'data: {"cho')
        request.drop()

    return behave


async def test_a_cut_stream_ends_in_an_error_event_and_no_last_chunk(lab):
    backends = await lab.backends(2, behave=die_mid_event(TOKEN))
    reader, _writer = await (await lab.proxy(backends, resume="off")).raw(post(STREAM_BODY))
    received = await reader.read()
    assert TOKEN in received
    assert received.endswith(b'"code":502}}\n\n\r\n')
    assert DONE not in received
    assert sum(len(backend.requests) for backend in backends) == 1


async def test_the_client_libraries_raise_on_a_cut_stream(lab):
    backend = await lab.backend(behave=die_mid_event(TOKEN))
    proxy = await lab.proxy([backend])
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="x") as client:
        with pytest.raises(openai.APIError, match="backend was lost"):
            _ = [chunk async for chunk in await client.chat.completions.create(**STREAM)]
        backend.behave = die_mid_event(b'event: x\ndata: {"type":"response.output_text.delta"}\n\n')
        with pytest.raises(openai.APIError, match="backend was lost"):
            _ = [e async for e in await client.responses.create(model="m", input="", stream=True)]
    backend.behave = die_mid_event(recorded("messages_stream.http").partition(b"!")[0] + b'"}}\n\n')
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key="x") as client:
        with pytest.raises(anthropic.APIError, match="backend was lost"):
            _ = [event async for event in await client.messages.create(**STREAM, max_tokens=9)]


@pytest.mark.parametrize(("ending", "whole"), [(DONE, True), (b"", False)])
async def test_a_stream_without_framing_is_whole_only_with_its_last_event(lab, ending, whole):
    def behave(request):
        request.send(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n" + TOKEN + ending)
        request.drop()

    proxy = await lab.proxy([await lab.backend(behave=behave)])
    reader, _writer = await proxy.raw(post(STREAM_BODY, b"Connection: close\r\n"))
    assert (await reader.read()).endswith(b"\r\n0\r\n\r\n") == whole


async def test_a_client_that_stops_reading_pauses_the_backend_and_loses_nothing(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], stall_timeout=0.2)
    opening = asyncio.create_task(proxy.open(STREAM))
    request, event = await lab.arrival(), b"data: %b\n\n" % (b"a" * 65_000)
    request.open_stream(*[event] * 1000)
    request.end(DONE)
    response, reads = await opening, len(backend.reads)
    await until(lambda: len(backend.reads) > reads + 40)  # Several stall timeouts, by the probes.
    assert request.transport.get_write_buffer_size() > 30 << 20
    assert await proxy.metric("backend_up") == 1
    assert await response.read() == event * 1000 + DONE


@pytest.mark.parametrize("phase", ["call", "before headers", "prefill", "mid-stream"])
async def test_generation_stops_when_the_client_leaves(lab, phase):
    backends = await lab.backends(2, behave=hold)
    proxy = await lab.proxy(backends)
    reader, writer = await proxy.raw(post() if phase == "call" else post(STREAM_BODY))
    request = await lab.arrival()
    if phase == "prefill":
        request.open_stream()
    elif phase == "mid-stream":
        request.open_stream(TOKEN)
        await reader.readuntil(TOKEN)
    assert await proxy.metric("backend_inflight") == 1
    writer.close()
    await request.closed.wait()
    assert (
        await proxy.metric("backend_inflight") == await proxy.metric("backend_pending_tokens") == 0
    )
    assert await proxy.metric("errors_total", error="client_left") == 1
    assert await proxy.metric("backend_up") == 2


async def test_a_callers_text_never_decides_an_events_kind(lab):
    stream = recorded("responses_stream.http").replace(
        b'"metadata":null', b'"metadata":{"k":"x.delta"}'
    )
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    opening = asyncio.create_task(proxy.open({"model": "m", "stream": True}, "/v1/responses"))
    request, (*events, last) = (
        await lab.arrival(),
        [e + b"\n\n" for e in stream.split(b"\n\n")[:-1]],
    )
    request.open_stream(*events)
    response = await opening
    start = await response.content.readuntil(b'"delta":"!"')
    request.chunks(last)  # By itself, as a delta would come.
    start += await response.content.readuntil(last)
    request.end()
    assert start + await response.read() == stream
    assert await proxy.metric("resumes_total") == await proxy.metric("errors_total") == 0


async def test_a_tool_call_is_whole_only_once_its_answer_is(lab):
    writer = Writer(-3, calls_tool=True)
    proxy = await lab.proxy(await lab.backends(2, behave=writer))
    async with Sdks(proxy.url) as sdks:
        with pytest.raises(openai.APIError):
            await sdks.chat()
        assert ARGUMENTS.startswith(cut := sdks.progress["arguments"]) and cut != ARGUMENTS
        assert (await sdks.chat()).arguments == ARGUMENTS


async def test_gpt_oss_giving_up_before_its_first_token_moves_the_request(lab):
    cancelled = b'event: response.completed\ndata: {"type":"response.completed","response":%b}\n\n'
    ends = [
        b'{"status":"incomplete","output":[],"max_output_tokens":9,"usage":{"output_tokens":0}}'
    ]

    def behave(request):
        request.open_stream(cancelled % ends.pop() if ends else recorded("responses_stream.http"))
        request.end()

    proxy = await lab.proxy(await lab.backends(2, behave=behave))
    response = await proxy.post({"model": "m", "stream": True}, "/v1/responses")
    assert response.body == recorded("responses_stream.http")

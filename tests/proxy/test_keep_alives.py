"""What a waiting client is sent, and what coding agents need besides."""

import asyncio
import json

import pytest

from tests.support.backend import hold, recorded
from tests.support.engine import fleet
from tests.support.lab import chat, until
from tests.support.sdks import Sdks
from tests.support.wire import post
from tests.support.writer import CHAT, MESSAGES, RESPONSES, TEXT, Writer, events_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # For completions.

SHELL = {"name": "bash", "description": "Runs.", "parameters": {"type": "object"}}
CLAUDE_CODE = {
    "model": "m",
    "max_tokens": 32000,
    "stream": True,
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
        {"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}},
    ],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Fix it."}]},
        {"role": "system", "content": "A reminder."},
    ],
    "tools": [{"name": "Bash", "input_schema": {"type": "object"}, "defer_loading": True}],
    "output_config": {"effort": "high"},
    "metadata": {"user_id": "{}"},
}
CODEX = {
    "model": "m",
    "stream": True,
    "store": False,
    "instructions": "You are an agent.",
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix"}]}
    ],
    "tools": [{"type": "function", **SHELL}, {"type": "custom", "name": "apply_patch"}],
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
}
OPENCODE = chat(
    "Fix it.",
    stream=True,
    stream_options={"include_usage": True},
    tools=[{"type": "function", "function": SHELL}],
)
AGENTS = {
    "Claude Code": (MESSAGES, CLAUDE_CODE, b'event: ping\ndata: {"type":"ping"}\n\n'),
    "Codex": (RESPONSES, CODEX, b'event: keepalive\ndata: {"type":"keepalive"}\n\n'),
    "opencode": (CHAT, OPENCODE, b": keep-alive\n\n"),
}


async def paused_proxy(lab, writer, **settings):
    backend = await lab.backend(behave=writer)
    settings |= {"admin_key": "boss", "stream_keepalive": "20ms"}
    proxy = await (lab.process if "workers" in settings else lab.proxy)([backend], **settings)
    await fleet(proxy, "pause?mode=keep")
    return proxy, backend


@pytest.mark.parametrize("workers", [{}, {"workers": 2}], ids=["one process", "workers"])
async def test_each_agent_gets_keep_alives_in_its_own_form_and_then_its_answer(lab, workers):
    proxy, _ = await paused_proxy(lab, Writer(calls_tool=True), **workers)
    streams = []
    for path, body, keep_alive in AGENTS.values():
        response = await proxy.open(body, path)
        streams.append((response, await response.content.readuntil(keep_alive * 2)))
    await fleet(proxy, "resume")
    bodies = [start + await response.read() for response, start in streams]
    assert all(b"mode" in body and b'"error"' not in body for body in bodies)
    events = [event for event in events_of(bodies[1]) if event["type"] != "keepalive"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1


@pytest.mark.parametrize("route", ["chat", "completion", "message", "response"])
async def test_plain_sdks_read_a_stream_that_has_waited(lab, route):
    proxy, backend = await paused_proxy(lab, Writer())
    async with Sdks(proxy.url) as sdks:
        call, reads = asyncio.create_task(getattr(sdks, route)()), len(backend.reads)
        await until(lambda: len(backend.reads) > reads + 10)  # The probes are our clock.
        await fleet(proxy, "resume")
        waited = await call
        assert waited == await getattr(sdks, route)()
    assert waited.text == TEXT


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_wait_that_ends_in_a_refusal_still_ends_in_a_real_503(lab, workers):
    settings = {"max_backend_inflight": 1, "queue_timeout": 0.3, "stream_keepalive": "20ms"}
    proxy = await lab.process([await lab.backend(behave=hold)], workers=workers, **settings)
    blocker = proxy.begin()
    await lab.arrival()
    response = await proxy.post(chat(stream=True))
    assert (response.status, "Retry-After" in response.headers) == (503, True)
    blocker.cancel()


async def test_a_client_that_hangs_up_at_the_last_event_was_served(lab):
    events = recorded("responses_stream.http")
    proxy = await lab.proxy([await lab.backend(behave=lambda request: request.open_stream(events))])
    data = post(json.dumps(CODEX).encode()).replace(CHAT.encode(), RESPONSES.encode())
    reader, writer = await proxy.raw(data)
    await reader.readuntil(b'"type":"response.completed"}')
    writer.transport.abort()
    await proxy.reaches("requests_total", 1, status="200")
    assert await proxy.metric("errors_total") == await proxy.metric("estimated_tokens_total") == 0


async def test_a_websocket_is_told_to_use_http(lab):
    proxy = await lab.proxy([await lab.backend()])
    upgrade = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
    reader, _writer = await proxy.raw(b"GET /v1/responses HTTP/1.1\r\nHost: x\r\n%b\r\n" % upgrade)
    assert (await reader.readline()).split()[1] == b"426"


async def test_a_backends_comment_does_not_double_response_created(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)], stream_keepalive="20ms")
    opened = asyncio.create_task(proxy.open({"model": "m", "stream": True}, RESPONSES))
    request, response = await lab.arrival(), await opened
    request.open_stream(b": keep-alive\n\n" + recorded("responses_stream.http"))
    request.end()
    assert (await response.read()).count(b"event: response.created") == 1


async def test_an_extra_route_gets_none_until_it_is_known_to_send_events(lab):
    backend, path = await lab.backend(behave=hold), "/v1/audio/speech"
    proxy = await lab.proxy([backend], stream_keepalive="20ms", extra_routes=path)
    opened = asyncio.create_task(proxy.open({"model": "m", "input": "x", "stream": True}, path))
    request = await lab.arrival()
    later = await proxy.open(chat(stream=True))  # Its keep-alive shows that the time has passed.
    request.send(b"HTTP/1.1 200 OK\r\ncontent-type: audio/pcm\r\ncontent-length: 3\r\n\r\nPCM")
    assert await (await opened).read() == b"PCM"
    later.close()

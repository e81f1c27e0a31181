"""HTTP/1.x itself, over raw sockets."""

import asyncio
import json

import pytest

from tests.support.backend import DONE, TOKEN, hold
from tests.support.lab import chat
from tests.support.wire import BODY, STREAM_BODY, post, read_answer

CHUNKED = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


async def test_an_http_1_0_client_gets_a_plain_stream_and_a_close(lab):
    proxy = await lab.proxy([await lab.backend()])
    reader, _writer = await proxy.raw(post(STREAM_BODY, b"Connection: keep-alive\r\n", b"1.0"))
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert body == TOKEN + DONE
    assert b"chunked" not in head


async def test_a_chunked_upload_after_100_continue_goes_on_with_a_length(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    reader, writer = await proxy.raw(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n"
    )
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b"".join(b"1\r\n%c\r\n" % byte for byte in BODY) + b"0\r\nX-Late: 1\r\n\r\n")
    assert (await read_answer(reader))[0] == 200
    (seen,) = backend.requests
    assert (seen.body, seen.header("content-length")) == (BODY, [str(len(BODY))])
    assert seen.header("expect") == seen.header("transfer-encoding") == seen.header("x-late") == []


async def test_pipelined_requests_are_answered_in_order(lab):
    backend = await lab.backend(behave=lambda request: request.reply(body=request.body))
    proxy = await lab.proxy([backend])
    bodies = [json.dumps(chat(str(number))).encode() for number in range(20)]
    reader, writer = await proxy.raw(b"".join(map(post, bodies)))
    assert [(await read_answer(reader))[2] for _ in bodies] == bodies
    writer.write(post())
    assert (await read_answer(reader))[2] == BODY


async def test_a_request_split_at_any_byte_is_the_same_request(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    data = post(extra=b"X-Note: a b\r\n")
    reader, writer = await proxy.raw(b"")
    for cut in range(1, len(data)):
        writer.write(data[:cut])
        await proxy.get("/health")  # By its answer, the first part has been read.
        writer.write(data[cut:])
        assert (await read_answer(reader))[0] == 200
    assert {(r.body, *r.header("x-note")) for r in backend.requests} == {(BODY, "a b")}


async def test_an_offer_to_upgrade_is_ignored(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    reader, _writer = await proxy.raw(post(extra=offer))
    assert (await read_answer(reader))[0] == 200
    (seen,) = backend.requests
    assert (seen.body, seen.header("upgrade"), seen.header("http2-settings")) == (BODY, [], [])


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 not http", 400),
        (post(extra=b"Transfer-Encoding: chunked\r\n"), 400),
        (post(extra=b"Content-Length: 3\r\n"), 400),
        (post(extra=b"X-Request-Id: a\rb\r\n"), 400),
        (post(extra=b"X-Tenant-Id: a\x00b\r\n"), 400),
        (post(extra=b"X-Folded: a\r\n b\r\n"), 400),
        (
            CHUNKED + b"1\r\na\r\nzz\r\n",
            400,
        ),
        (post(extra=b"X-Big: %b\r\n" % (b"a" * 70_000)), 431),
        (CHUNKED + b"1\r\na\r\n0\r\nX-Endless: " + b"a" * 1_000_000, 431),
        (b"GET /health HTTP/1.1\r\nX-Endless: " + b"a" * 1_000_000, 431),
        (
            CHUNKED + b"1\r\na\r\n" * 140_000,
            400,
        ),
    ],
    ids=range(11),
)
async def test_a_malformed_request_gets_a_json_error_and_a_close(lab, data, status):
    backend = await lab.backend()
    reader, _writer = await (await lab.proxy([backend])).raw(data)
    answered, _, body = await read_answer(reader)
    assert (answered, json.loads(body)["error"]["code"]) == (status, status)
    assert await reader.read() == b""
    assert backend.requests == []


async def test_a_request_before_garbage_is_still_answered(lab):
    reader, _writer = await (await lab.proxy([await lab.backend()])).raw(post() + b"\x01garbage")
    assert [(await read_answer(reader))[0] for _ in range(2)] == [200, 400]


async def test_head_gets_headers_alone(lab):
    proxy = await lab.proxy([await lab.backend()])
    reader, _writer = await proxy.raw(b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n")
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert (head.split()[1], body) == (b"200", b"")


async def test_two_thousand_connections_at_once_are_all_served(lab):
    proxy = await lab.process([await lab.backend()], log_level="info")

    async def call():
        reader, writer = await proxy.raw(post())
        status = (await read_answer(reader))[0]
        writer.close()
        return status

    assert set(await asyncio.gather(*(call() for _ in range(2000)))) == {200}


@pytest.mark.parametrize("data", [post(b"a" * 3_000_000), post() * 2], ids=["large", "pipelined"])
async def test_a_client_that_leaves_is_noticed_whatever_it_has_sent(lab, data):
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    _reader, writer = await proxy.raw(data)
    request = await lab.arrival()
    writer.close()
    await request.closed.wait()
    await proxy.reaches("backend_inflight", 0)


async def test_a_cut_that_http_1_0_cannot_show_is_a_reset(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    reader, _writer = await proxy.raw(post(version=b"1.0"))
    request = await lab.arrival()
    request.send(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\npart\r\n")
    await reader.readuntil(b"part")
    request.drop()
    with pytest.raises(ConnectionResetError):
        await reader.read()

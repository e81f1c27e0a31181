"""HTTP/1.x itself, over raw sockets."""

import asyncio
import json

import pytest

from tests.support.backend import DONE, TOKEN, hold
from tests.support.lab import chat
from tests.support.wire import BODY, STREAM_BODY, post, read_answer

CHUNKED = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"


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


async def test_javas_offer_to_upgrade_is_ignored_on_a_connection_that_stays(lab):
    backend, body = await lab.backend(), b"a" * 300_000
    proxy = await lab.proxy([backend])
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    reader, writer = await proxy.raw(b"")
    for _ in range(10):
        writer.write(post(body, offer))
        assert (await read_answer(reader))[0] == 200
    for seen in backend.requests:
        assert (seen.body, seen.header("upgrade"), seen.header("http2-settings")) == (body, [], [])


async def test_every_connection_line_names_headers_for_one_hop(lab):
    proxy = await lab.proxy([await lab.backend()])
    lines = b"Connection: x-a\r\nConnection: X-B\r\nx-a: 1\r\nx-b: 2\r\nx-c: \xe9\r\n"
    _reader, _writer = await proxy.raw(post(extra=lines))
    seen = await lab.arrival()
    assert [seen.header(f"x-{name}") for name in "abc"] == [[], [], ["\xe9"]]


async def test_a_wrong_method_is_told_the_right_ones(lab):
    response = await (await lab.proxy([await lab.backend()])).get("/v1/completions")
    assert (response.status, response.headers["Allow"]) == (405, "POST")


async def test_a_stream_has_one_head_and_one_last_chunk_on_a_connection_that_stays(lab):
    """Events bypass aiohttp's writer, so this pins what `prepare` and `write_eof` send."""
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    reader, writer = await proxy.raw(b"")
    for _ in range(2):
        writer.write(post(STREAM_BODY))
        request = await lab.arrival()
        request.open_stream(TOKEN)
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200 OK\r\n")
        assert await reader.readuntil(b"\n\r\n") == b"%x\r\n%b\r\n" % (len(TOKEN), TOKEN)
        request.end(DONE)
        assert await reader.readuntil(b"0\r\n\r\n") == b"e\r\n%b\r\n0\r\n\r\n" % DONE


async def test_a_body_that_turns_malformed_gets_400(lab):
    proxy = await lab.proxy([await lab.backend()])
    reader, writer = await proxy.raw(CHUNKED + b"1\r\na\r\n")
    await proxy.get("/health")  # By its answer, the first part has been read.
    writer.write(b"zz\r\n")
    assert (await read_answer(reader))[0] == 400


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
        (post(extra=b"Host: y\r\n"), 400),
        (post().replace(b"Host: x\r\n", b""), 400),
        (CHUNKED.replace(b"chunked", b"gzip, chunked") + b"1\r\na\r\n0\r\n\r\n", 501),
        (post(extra=b"Authorization: %b\r\n" % (b"a" * 100_000)), 431),
        (post(extra=b"X-Many: %b\r\n" % (b"a" * 60_000) * 100), 431),
        (post(extra=b"X-Big: %b\r\n" % (b"a" * 70_000)), 431),
        (CHUNKED + b"1\r\na\r\n0\r\nX-Endless: " + b"a" * 1_000_000, 431),
        (b"GET /health HTTP/1.1\r\nX-Endless: " + b"a" * 1_000_000, 431),
        (
            CHUNKED + b"1\r\na\r\n" * 250_000,
            400,
        ),
    ],
    ids=range(16),
)
async def test_a_malformed_request_gets_a_json_error_and_a_close(lab, data, status):
    backend = await lab.backend()
    reader, _writer = await (await lab.proxy([backend])).raw(data)
    answered, _, body = await read_answer(reader)
    assert (answered, json.loads(body)["error"]["code"]) == (status, status)
    assert status == 501 or await reader.read() == b""
    assert backend.requests == []


async def test_a_request_before_garbage_is_still_answered(lab):
    reader, writer = await (await lab.proxy([await lab.backend(behave=hold)])).raw(post())
    request = await lab.arrival()
    writer.write(b"\x01garbage")
    request.reply()
    assert [(await read_answer(reader))[0] for _ in range(2)] == [200, 400]


async def test_head_gets_headers_alone(lab):
    proxy = await lab.proxy([await lab.backend()])
    reader, _writer = await proxy.raw(
        b"HEAD /health HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    )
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


@pytest.mark.parametrize("data", [post(b"a" * 3_000_000), post() * 2, post() * 50], ids=range(3))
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

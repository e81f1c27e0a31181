"""What requests keep in memory, measured on a proxy in a process of its own."""

import asyncio
import re
import sys
from pathlib import Path

import pytest

from tests.support.backend import TOKEN, hold
from tests.support.lab import until
from tests.support.wire import STREAM_BODY, post, read_answer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MIB = 1 << 20


def peak(proxy):
    status = Path(f"/proc/{proxy.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10


def body(size):
    return b'{"model":"m","stream":true,"prompt":"%b"}' % (b"a" * size)


@pytest.mark.parametrize("cut", [None, -1], ids=["before the first token", "in mid-upload"])
async def test_a_body_goes_with_its_request(lab, cut):
    backend = await lab.backend(behave=hold)
    proxy, request = await lab.process([backend]), post(body(4 * MIB))[:cut]
    for number in range(1, 31):
        _reader, writer = await proxy.raw(request)
        await (writer.drain() if cut else lab.arrival())
        writer.close()
        await proxy.reaches("errors_total", number, error="client_left")
        backend.requests.clear()
        if number == 2:
            before = peak(proxy)
    assert peak(proxy) - before < 24 * MIB


@pytest.mark.parametrize(
    ("clients", "size", "pipelined"), [(10, 8 * MIB, 1), (300, MIB // 2, 1), (30, MIB // 8, 30)]
)
async def test_bodies_take_little_more_than_the_buffer(lab, clients, size, pipelined):
    backend, limit = await lab.backend(behave=hold), 64 * MIB
    proxy = await lab.process([backend], max_buffer_size=limit)
    before, data = peak(proxy), post(body(size)) * pipelined
    connections = await asyncio.gather(*(proxy.raw(data) for _ in range(clients)))
    refusals = [asyncio.create_task(read_answer(reader)) for reader, _ in connections]
    await until(lambda: len(backend.requests) + sum(r.done() for r in refusals) == clients)
    assert peak(proxy) - before < 1.5 * limit + clients * (128 << 10)
    assert backend.requests
    for refusal, (_, writer) in zip(refusals, connections, strict=True):
        refusal.cancel()
        writer.transport.abort()


@pytest.mark.parametrize("kind", [b"text/event-stream", b"application/json"])
async def test_a_client_that_does_not_read_costs_under_three_mebibytes(lab, kind):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: 99999999\r\n\r\n" % kind
    flood = head + TOKEN.replace(b'"x"', b'"%b"' % (b"x" * 50_000)) * 400
    backend = await lab.backend(behave=lambda request: request.send(flood))
    proxy = await lab.process([backend], resume="off")  # A recording is limited by the buffer.
    before, connections = peak(proxy), [await proxy.raw(post(STREAM_BODY)) for _ in range(20)]
    for reader, _ in connections:
        await reader.readline()

    def unsent():
        return [request.transport.get_write_buffer_size() for request in backend.requests]

    earlier = None
    while earlier != unsent():  # Until the proxy has stopped reading. Its probes are our clock.
        earlier, reads = unsent(), len(backend.reads)
        await until(lambda reads=reads: len(backend.reads) > reads + 10)
    assert all(unsent())
    # A body is judged by its first MiB, which is briefly there twice. All of it would be 20 MiB.
    assert peak(proxy) - before < 20 * 3 * MIB

import asyncio
import sys

import aiohttp
import pytest

from tests.support.backend import DONE, TOKEN, answer, hold
from tests.support.lab import LBPROXY, chat, until
from tests.support.wire import post, read_answer


async def test_a_body_past_the_limit_gets_413_however_it_is_sent(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], max_body_size="1KiB")

    async def chunks():
        for _ in range(100):
            yield b"a" * 10_000

    for data in (b"a" * 1025, b"a" * 900_000, chunks()):
        response = await lab.http.post(f"{proxy.url}/v1/completions", data=data)
        assert (response.status, (await response.json())["error"]["code"]) == (413, 413)
    reader, _writer = await proxy.raw(post(b"a" * 2000, b"Expect: 100-continue\r\n")[:-2000])
    assert (await read_answer(reader))[0] == 413
    assert backend.requests == []
    assert (await proxy.post(b"a" * 1024)).status == 200


async def test_a_client_that_sends_all_before_it_reads_still_sees_its_refusal(lab):
    proxy = await lab.proxy([await lab.backend()], max_body_size="1KiB")
    reader, writer = await proxy.raw(post(b"a" * (20 << 20)))
    await writer.drain()
    assert (await read_answer(reader))[0] == 413


async def test_bodies_past_the_total_get_503_until_output_begins(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], max_body_size=1000, max_buffer_size=1500)
    body = chat("a" * 800, stream=True)
    first = asyncio.create_task(proxy.open(body))
    held = await lab.arrival()
    assert (await proxy.post(body)).status == 503
    held.open_stream(TOKEN)
    await first
    backend.behave = answer
    assert (await proxy.post(body)).status == 200


async def test_a_body_that_stops_gets_408_and_frees_its_memory(lab):
    settings = {"client_timeout": 0.2, "max_body_size": 1000, "max_buffer_size": 1000}
    proxy = await lab.proxy([await lab.backend()], **settings)
    reader, _writer = await proxy.raw(post(b"a" * 900)[:-1])
    assert (await read_answer(reader))[0] == 408
    assert await reader.read() == b""
    assert (await proxy.post(b"a" * 900)).status == 200


async def test_a_head_that_never_ends_and_an_idle_connection_are_closed(lab):
    proxy = await lab.proxy([await lab.backend()], idle_timeout=0.2)
    for data, answers in ((b"", 0), (post()[:30], 0), (post(), 1), (post() + post()[:30], 1)):
        reader, _writer = await proxy.raw(data)
        assert (await reader.read()).count(b"HTTP/1.1 200") == answers


async def test_a_silent_call_outlasts_every_idle_limit(lab):
    backend = await lab.backend(behave=hold)
    limits = dict.fromkeys(("idle_timeout", "client_timeout", "stall_timeout"), 0.1)
    proxy = await lab.proxy([backend], **limits)
    call = proxy.begin()
    request, reads = await lab.arrival(), len(backend.reads)
    await until(lambda: len(backend.reads) > reads + 40)  # The probes are our clock.
    request.reply()
    assert (await call).status == 200


async def test_the_request_timeout_ends_a_call_and_a_stream(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)], request_timeout="500ms")
    call = proxy.begin()
    silent = await lab.arrival()
    stream = proxy.begin(chat(stream=True))
    (await lab.arrival()).open_stream(TOKEN)
    assert (await call).status == 504
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream
    await silent.closed.wait()
    await proxy.reaches("backend_inflight", 0)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on TCP_USER_TIMEOUT")
async def test_a_client_that_never_reads_is_dropped(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)], client_timeout=0.5)
    _reader, _writer = await proxy.raw(post())
    request = await lab.arrival()
    request.open_stream(*[TOKEN * 20_000] * 30)
    await request.closed.wait()
    await proxy.reaches("backend_inflight", 0)


async def test_the_soft_file_limit_is_raised(lab):
    limit = ("sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh", *LBPROXY)
    proxy = await lab.process([await lab.backend(behave=hold)], program=limit)
    calls = [proxy.begin(chat(stream=True)) for _ in range(300)]
    for request in [await lab.arrival() for _ in calls]:
        answer(request)
    assert {(await call).body for call in calls} == {TOKEN + DONE}


FEW_FILES = ("sh", "-c", 'ulimit -n 64; exec "$@"', "sh", *LBPROXY)


async def test_running_out_of_descriptors_blames_no_backend(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.process([backend], program=FEW_FILES)
    clients = [await proxy.raw(post(extra=b"Expect: 100-continue\r\n")[:-1]) for _ in range(35)]
    for reader, _ in clients:
        await reader.readuntil(b"\r\n\r\n")
    for _, writer in clients:
        writer.write(b"}")
    answers = [asyncio.create_task(read_answer(reader)) for reader, _ in clients]
    assert (await next(asyncio.as_completed(answers)))[0] == 503
    backend.behave = answer
    for request in backend.requests:
        answer(request)
    assert {status for status, _, _ in await asyncio.gather(*answers)} == {200, 503}
    assert "is down" not in proxy.log


async def test_idle_connections_make_way_when_descriptors_run_low(lab):
    proxy = await lab.process([await lab.backend()], program=FEW_FILES)
    kept = []
    for _ in range(150):
        kept.append(await proxy.raw(post()))
        assert (await read_answer(kept[-1][0]))[0] == 200
    assert await kept[0][0].read() == b""
    assert (await proxy.get("/health")).status == 200


async def test_one_tenants_uploads_leave_room_for_the_others(lab):
    proxy = await lab.proxy([await lab.backend()], max_body_size=1000, max_buffer_size=8000)
    upload = post(b"a" * 1000, b"x-tenant-id: hog\r\n")[:-1]
    uploads = [await proxy.raw(upload) for _ in range(8)]
    refusals = [asyncio.create_task(read_answer(reader)) for reader, _ in uploads]
    assert (await next(asyncio.as_completed(refusals)))[0] == 503
    assert (await proxy.post(b"a" * 900, headers={"x-tenant-id": "other"})).status == 200
    for refusal in refusals:
        refusal.cancel()


async def test_endless_preambles_and_blank_lines_are_not_kept(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    for filler in (b"\n" * 60, b"event: response.in_progress\ndata: {}\n\n"):
        opening = asyncio.create_task(proxy.open(chat(stream=True), "/v1/responses"))
        (await lab.arrival()).open_stream(filler * 50_000)
        response = await opening
        assert await response.content.readexactly(len(filler)) == filler
        response.close()


async def test_an_event_without_an_end_counts_against_the_buffer(lab):
    backend = await lab.backend(behave=lambda r: r.open_stream(TOKEN, b"data: " + b"a" * 300_000))
    proxy = await lab.proxy([backend], max_body_size=1000, max_buffer_size=100_000)
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.post(chat(stream=True))
    backend.behave = answer
    assert (await proxy.post()).status == 200

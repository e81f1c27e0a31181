import asyncio
import json

import aiohttp
import pytest

from lbproxy.vllm.prompt_hash import describe
from tests.support.backend import DONE, TOKEN, answer, fail, hold, recorded, replay
from tests.support.lab import chat, until

STREAM = chat(stream=True)
DIED = b'data: {"error": {"message": "EngineCore died", "code": 500}}\n\n'
ROLE = recorded("chat_stream_usage.http").partition(b"\n\n")[0] + b"\n\n"
ABORT = b'data: {"choices":[{"delta":{"content":""},"finish_reason":"abort"}]}\n\n'
CREATED = b'event: response.created\ndata: {"response":{"id":"resp_%d"}}\n\n'


def attempts(backends):
    return sum(len(backend.requests) for backend in backends)


FAILURES = {
    "drop": lambda request: request.drop(),
    "garbage": lambda request: request.send(b"nonsense\r\n\r\n"),
    "drop after headers": lambda request: (request.open_stream(), request.drop()),
    "drop in the first event": lambda request: (request.open_stream(TOKEN[:9]), request.drop()),
    "drop in a body": lambda r: (
        r.send(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{"),
        r.drop(),
    ),
    "empty stream": lambda request: (request.open_stream(), request.end()),
    "error event": lambda request: (request.open_stream(DIED), request.end(DONE)),
    "error event, left open": lambda request: request.open_stream(DIED),
    "abort before a token": lambda request: (request.open_stream(ROLE, ABORT), request.end(DONE)),
    "aborted call": lambda request: request.reply(body=ABORT[6:]),
    "drop after the role": lambda request: (request.open_stream(ROLE), request.drop()),
    **{str(status): fail(status) for status in (429, 500, 502, 503, 504)},
}


@pytest.mark.parametrize("failure", FAILURES)
async def test_a_failure_before_output_moves_the_request_unseen(lab, failure):
    proxy = await lab.proxy(await lab.backends(2, behave=hold))
    call = proxy.begin(STREAM)
    first = await lab.arrival()
    FAILURES[failure](first)
    second = await lab.arrival()
    answer(second)
    response = await call
    assert (response.status, response.body) == (200, TOKEN + DONE)
    assert response.headers["x-lbproxy-backend"] == second.backend.url != first.backend.url
    assert second.body == first.body
    assert await proxy.metric("retries_total") == 1
    assert await proxy.metric("backend_inflight") == 0


async def test_refused_connections_move_down_the_ring_without_limit(lab):
    backends = await lab.backends(20)
    proxy = await lab.proxy(backends, strategy="prefix-hash", health_interval=600)
    backend_set = proxy.core.fleet.scheduler.backend_set
    order = [
        b.name for b in backend_set.ring.walk(describe(chat(), 256).prefix_key, list(backend_set))
    ]
    for backend in backends:
        if backend.url in order[:18]:
            backend.stop()
    assert await proxy.where() == order[18]
    assert await proxy.metric("backend_up") == 2


@pytest.mark.parametrize("behave", [fail(500), FAILURES["error event"]])
async def test_after_three_backends_the_last_answer_is_passed_on(lab, behave):
    backends = await lab.backends(5, behave=behave)
    response = await (await lab.proxy(backends)).post(STREAM)
    assert response.body in (DIED + DONE, b'{"error": {"message": "no", "code": 500}}')
    assert sorted(len(backend.requests) for backend in backends) == [0, 0, 1, 1, 1]


async def test_drops_everywhere_are_a_502(lab):
    response = await (await lab.proxy(await lab.backends(2, behave=FAILURES["drop"]))).post()
    assert (response.status, json.loads(response.body)["error"]["code"]) == (502, 502)


@pytest.mark.parametrize("status", [400, 401, 404, 422])
async def test_client_errors_are_passed_on_and_held_against_nobody(lab, status):
    backends = await lab.backends(2, behave=fail(status))
    proxy = await lab.proxy(backends)
    assert {(await proxy.post(STREAM)).status for _ in range(20)} == {status}
    assert (attempts(backends), await proxy.metric("backend_up")) == (20, 2)


async def test_an_error_event_without_a_code_moves_once(lab):
    body = recorded("error_in_stream_messages.http")
    backends = await lab.backends(3, behave=replay(body, 50))
    response = await (await lab.proxy(backends)).post(STREAM, "/v1/messages")
    assert (response.body, attempts(backends)) == (body, 2)


async def test_a_busy_fleet_gets_a_fifth_more_attempts_and_loses_no_backend(lab):
    backends = await lab.backends(3, behave=fail(503))
    proxy = await lab.proxy(backends)
    assert {(await proxy.post(chat(str(n)))).status for n in range(300)} == {503}
    assert 300 + 50 < attempts(backends) <= 300 * 1.3
    assert await proxy.metric("backend_up") == 3


async def test_retries_that_succeed_do_not_use_up_the_budget(lab):
    busy, free = await lab.backend(behave=fail(503)), await lab.backend()
    proxy = await lab.proxy([busy, free], strategy="least-load")
    assert {await proxy.where() for _ in range(100)} == {free.url}
    assert len(busy.requests) >= 99


async def test_all_requests_caught_on_a_dying_backend_move(lab):
    dying, spare = await lab.backend(behave=hold), await lab.backend(behave=hold)
    proxy = await lab.proxy([dying, spare], health_interval=600)
    proxy.core.fleet.set_drained(spare.url, True)
    calls = [proxy.begin(STREAM) for _ in range(150)]
    for _ in calls:
        (await lab.arrival()).open_stream()
    proxy.core.fleet.set_drained(spare.url, False)
    dying.stop()
    for request in [await lab.arrival() for _ in calls]:  # None succeeds, so none is refunded.
        answer(request)
    assert {(await call).body for call in calls} == {TOKEN + DONE}


async def test_a_backends_keep_alive_commits_the_status_but_not_the_backend(lab):
    proxy = await lab.proxy(await lab.backends(2, behave=hold))
    opening = asyncio.create_task(proxy.open(STREAM, "/v1/responses"))
    first = await lab.arrival()
    first.open_stream(CREATED % 1, b": keep-alive\n\n")
    response = await opening
    first.drop()
    second = await lab.arrival()
    second.open_stream(CREATED % 2, TOKEN)
    second.end(DONE)
    assert await response.read() == b": keep-alive\n\n" + CREATED % 2 + TOKEN + DONE


async def test_our_keep_alive_fills_silences_and_a_late_refusal_becomes_an_error_event(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)], stream_keepalive="20ms")
    response = await proxy.open(STREAM)
    request = await lab.arrival()
    request.open_stream(TOKEN, DONE[:5])
    await response.content.readuntil(TOKEN)
    assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
    request.end(DONE[5:])
    assert (await response.content.read()).replace(b": keep-alive\n\n", b"") == DONE

    response = await proxy.open(STREAM)
    (await lab.arrival()).reply(400, {"error": {"message": "too long"}})
    received = b""
    with pytest.raises(aiohttp.ClientPayloadError):
        async for data in response.content.iter_any():
            received += data
    error = json.loads(received.partition(b"data: ")[2])["error"]
    assert (error["message"], error["code"]) == ("too long", 400)


async def test_an_empty_first_chunk_is_not_held_for_long_and_a_later_abort_is_passed_on(lab):
    proxy = await lab.proxy(await lab.backends(2, behave=lambda r: r.open_stream(ROLE)))
    response = await proxy.open(STREAM)
    (await lab.arrival()).end(TOKEN, ABORT, DONE)
    assert await response.read() == ROLE + TOKEN + ABORT + DONE
    assert await proxy.metric("errors_total", error="backend_error") == 1


async def test_a_burst_on_a_failing_backend_loses_no_request(lab):
    backends = await lab.backends(2, behave=hold)
    proxy = await lab.proxy(backends, strategy="round-robin")
    calls = [proxy.begin() for _ in range(200)]
    await until(lambda: len(backends[0].requests) == 100)
    for request in backends[0].requests:
        fail(500)(request)
    await until(lambda: len(backends[1].requests) == 200)  # Before any retry has succeeded.
    for request in backends[1].requests:
        answer(request)
    assert {response.status for response in await asyncio.gather(*calls)} == {200}

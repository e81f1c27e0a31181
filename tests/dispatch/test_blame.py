"""A backend is judged against its peers on the same requests."""

import asyncio
import json

import aiohttp
import pytest

from lbproxy.fleet.health import State
from tests.support.backend import DONE, TOKEN, answer, fail, hold, recorded
from tests.support.lab import CHAT, chat, until

STREAM = chat(stream=True)
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
ROLE = recorded("chat_stream_usage.http").partition(b"\n\n")[0] + b"\n\n"
MESSAGE_START = recorded("messages_stream.http").partition(b"\n\n")[0] + b"\n\n"


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def stream_of(*events):
    return lambda request: (request.open_stream(*events), request.end())


def sent(backends):
    return sum(len(backend.requests) for backend in backends)


def no_such_model(request):
    request.reply(404, {"error": {"message": "The model `lora` does not exist.", "code": 404}})


async def test_a_request_that_crashes_servers_on_pooled_connections_kills_three(lab):
    def behave(request):
        request.backend.stop() if b"poison" in request.body else answer(request)

    backends = await lab.backends(8, behave=behave)
    proxy = await lab.proxy(backends, strategy="round-robin")
    assert len({await proxy.where() for _ in backends}) == 8
    assert (await proxy.post(chat("poison"))).status == 502
    assert sent(backends) == 8 + 3


@pytest.mark.parametrize("own_key", [True, False])
@pytest.mark.parametrize("status", [400, 401, 403, 404])
async def test_a_backend_that_refuses_what_its_peers_serve_is_left(lab, caplog, status, own_key):
    odd, *others = await lab.backends(3)
    proxy = await lab.proxy([odd, *others], strategy="least-load", backend_api_key="k" * own_key)
    assert len({await proxy.where() for _ in range(3)}) == 3
    odd.behave = fail(status)
    statuses = [(await proxy.post()).status for _ in range(60)]
    # Its first refusal looks like the caller's mistake, unless the key is the proxy's.
    assert statuses.count(status) == (0 if own_key and status in (401, 403) else 1)
    assert len(odd.requests) <= 6
    assert f"{odd.url} is ejected: it refuses" in caplog.text


async def test_callers_mistakes_among_good_requests_eject_nobody(lab):
    backends = await lab.backends(
        3, behave=lambda r: (fail(400) if b"bad" in r.body else answer)(r)
    )
    proxy = await lab.proxy(backends, strategy="round-robin")
    for text in ["good", "good", "good", *["bad"] * 9] * 5:
        assert (await proxy.post(chat(text))).status == (400 if text == "bad" else 200)
    assert await proxy.metric("backend_up") == 3
    assert sent(backends) < 60 * 1.3


EMPTY = {"status": "completed", "output": []}
ABORTS = {
    "role and done": (CHAT, stream_of(ROLE, DONE)),
    "bare role": (CHAT, stream_of(ROLE.replace(b'""', b"null"), DONE)),
    "null stop reason": (
        MESSAGES,
        stream_of(MESSAGE_START, event("message_delta", delta={"stop_reason": None})),
    ),
    "empty message": (
        MESSAGES,
        lambda r: r.reply(body=b'{"type":"message","content":[],"stop_reason":null}'),
    ),
    "no output": (RESPONSES, stream_of(event("response.completed", response=EMPTY))),
    "empty response": (RESPONSES, lambda r: r.reply(body=EMPTY)),
}


@pytest.mark.parametrize("case", ABORTS)
async def test_an_abort_before_the_first_token_moves(lab, case):
    (path, abort), proxy = ABORTS[case], await lab.proxy(await lab.backends(2, behave=hold))
    call = proxy.begin(STREAM, path)
    abort(await lab.arrival())
    answer(await lab.arrival())
    assert (await call).body == TOKEN + DONE


async def test_anthropics_errors_are_read_by_their_type(lab):
    busy = stream_of(event("error", error={"type": "overloaded_error"}))
    backends = [await lab.backend(behave=busy), await lab.backend()]
    proxy = await lab.proxy(backends, strategy="round-robin")
    assert {await proxy.where(STREAM, MESSAGES) for _ in range(12)} == {backends[1].url}
    assert await proxy.metric("backend_up") == 2
    wrong = event("error", error={"type": "invalid_request_error"})
    backends = await lab.backends(2, behave=stream_of(wrong))
    assert (await (await lab.proxy(backends)).post(STREAM, MESSAGES)).body == wrong
    assert sent(backends) == 1


async def test_an_abort_inside_echoed_metadata_is_no_abort(lab):
    echo = {"metadata": {"finish_reason": "abort"}, "status": "completed", "output": [{}]}
    body = json.dumps(echo, separators=(",", ":")).encode()
    created = b'data: {"type":"response.created","response":%b}\n\n' % body
    for behave in (lambda r: r.reply(body=body), stream_of(created, TOKEN, DONE)):
        backends = await lab.backends(2, behave=behave)
        assert body in (await (await lab.proxy(backends)).post(STREAM, RESPONSES)).body
        assert sent(backends) == 1


async def test_clients_that_leave_prove_nothing(lab):
    backend = await lab.backend(behave=lambda request: request.open_stream(TOKEN))
    proxy = await lab.proxy([backend], resume="off")
    for text in "abc":
        (await proxy.open(STREAM)).close()
        await (await lab.arrival()).closed.wait()
        response = await proxy.open(chat(text, stream=True))
        (await lab.arrival()).drop()
        await asyncio.gather(response.read(), return_exceptions=True)
    assert proxy.core.fleet.by_name[backend.url].health.state is State.EJECTED


async def test_an_adapter_that_is_unloaded_is_found_elsewhere_and_at_last_is_a_404(lab):
    def behave(request):
        (answer if "lora" in request.backend.models else no_such_model)(request)

    first, second = await lab.backends(2, models=["m", "lora"], behave=behave)
    proxy = await lab.proxy([first, second], health_interval=600, strategy="round-robin")
    first.models.remove("lora")
    assert {await proxy.where(chat(model="lora")) for _ in range(4)} == {second.url}
    second.models.remove("lora")
    assert (await proxy.post(chat(model="lora"))).status == 404
    await until(lambda: "lora" not in proxy.core.fleet.catalog.named)
    assert (await proxy.post(chat(model="lora"))).status == 404
    left = {sample.name for sample in await proxy.samples() if "lora" in sample.labels.values()}
    assert not left & {"lbproxy_requests_total", "lbproxy_queue_depth"}


async def test_long_prompts_go_where_they_fit(lab):
    def behave(request):
        if len(request.body) // 3 > request.backend.models[0]["max_model_len"]:
            return request.reply(400, recorded("error_prompt_too_long.http"))
        return answer(request)

    short, long = [
        await lab.backend(models=[{"id": "m", "max_model_len": length}], behave=behave)
        for length in (2048, 32768)
    ]
    proxy = await lab.proxy([short, long], strategy="round-robin")
    assert {await proxy.where(chat("x" * 20_000)) for _ in range(4)} == {long.url}
    assert not short.requests
    assert {await proxy.where(chat("x" * 7000)) for _ in range(4)} == {long.url}  # Misjudged.
    assert {await proxy.where() for _ in range(4)} == {short.url, long.url}
    assert (await proxy.post(chat("x" * 200_000))).status == 400


async def test_what_needs_no_engine_does_not_queue(lab):
    backend = await lab.backend(behave=lambda r: (hold if r.target == CHAT else answer)(r))
    proxy = await lab.proxy([backend], max_backend_inflight=1)
    calls = [proxy.begin(), proxy.begin()]
    await proxy.reaches("queue_depth", 1)
    assert await proxy.where({"model": "m", "prompt": "Hi"}, "/tokenize") == backend.url
    for call in calls:
        call.cancel()


async def test_a_new_pod_at_a_drained_ones_address_is_not_drained(lab, tmp_path):
    old, other = await lab.backends(2)
    listing = tmp_path / "backends.txt"
    listing.write_text(f"{old.url}\n{other.url}\n")
    proxy = await lab.proxy([f"file://{listing}"])
    proxy.core.fleet.set_drained(old.url, True)
    listing.write_text(other.url)
    await until(lambda: not proxy.core.fleet.at(old.url))
    listing.write_text(f"{old.url}\n{other.url}\n")
    await proxy.reaches("backend_up", 2)


async def test_an_error_event_on_responses_has_both_forms(lab):
    proxy = await lab.proxy([await lab.backend(behave=lambda r: (r.open_stream(TOKEN), r.drop()))])
    response, data = await proxy.open(STREAM, RESPONSES), b""
    with pytest.raises(aiohttp.ClientPayloadError):
        async for part in response.content.iter_any():
            data += part
    error = json.loads(data.partition(b"event: error\ndata: ")[2])
    assert (error["type"], error["code"]) == ("error", "backend_lost")
    assert error["message"] == error["error"]["message"]

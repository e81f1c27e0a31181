"""What a client sends reaches the backend as it was sent, or not at all."""

import json
import os

import aiohttp
import pytest
from yarl import URL

from tests.support.backend import fail
from tests.support.lab import CHAT, chat


async def test_the_body_and_the_end_to_end_headers_are_untouched(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    body = b'{ "tools":[{"strict":true,"z":1,"a":1.0}],\n\t"new":"\\u00e9 \xc3\xa9","model" : "m" }'
    headers = {"traceparent": "00-ab-cd-01", "Connection": "X-Hop", "X-Hop": "1", "TE": "trailers"}
    response = await proxy.post(body, headers=headers | {"X-Request-Id": "mine"})
    (seen,) = backend.requests
    assert seen.body == body
    assert seen.header("traceparent") == ["00-ab-cd-01"]
    assert seen.header("x-hop") == seen.header("te") == seen.header("connection") == []
    assert seen.header("host") == [f"127.0.0.1:{backend.port}"]
    assert seen.header("x-request-id") == response.headers.getall("x-request-id") == ["mine"]


async def test_the_target_is_untouched_below_the_backends_prefix(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([f"{backend.url}/serve/v1/"])
    target = "/v1/responses/a%3Ab?q=%27&q=2"
    assert (await lab.http.get(URL(proxy.url + target, encoded=True))).status == 200
    assert backend.requests[0].target == "/serve" + target


async def test_every_inference_route_is_forwarded(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    paths = [
        *(CHAT, f"{CHAT}/batch", "/v1/completions", "/v1/responses", "/v1/responses/r/cancel"),
        *("/v1/messages", "/v1/messages/count_tokens", "/generative_scoring", "/v1/embeddings"),
        *("/v2/embed", "/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank"),
        *("/v2/rerank", "/v1/audio/transcriptions", "/v1/audio/translations", "/tokenize"),
        *("/detokenize", "/inference/v1/generate"),
    ]
    for path in paths:
        await proxy.where(path=path)
    await proxy.get("/tokenizer_info")
    assert [request.target for request in backend.requests] == [*paths, "/tokenizer_info"]


async def test_other_paths_reach_no_backend(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], extra_routes="/v1/decisions, /cohere/*")
    for path in (
        *("/invocations", "/sleep", "/v1/load_lora_adapter", "/v1/%2e%2e/sleep", "//host/x"),
        *("/v1/responses/../cancel", "/v1/responses/..%2f..%2fsleep", "/cohere/%2E%2E/sleep"),
        *(f"{CHAT}/", "/v1/decisions/x", f"{backend.url}/sleep"),
    ):
        reader, writer = await proxy.raw(f"POST {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
        assert b" 404 " in await reader.readline(), path
        writer.close()
    assert (await proxy.get(CHAT)).status == 405
    assert backend.requests == []
    for path in ("/v1/decisions", "/cohere/v2/chat"):
        assert await proxy.where(path=path) == backend.url


async def test_an_unreadable_body_gets_the_backends_answer(lab):
    backends = [await lab.backend(models=[name], behave=fail(400)) for name in ("m", "n")]
    proxy = await lab.proxy(backends)
    odd = [
        *(b"", b"{nope", b"[1]", b'"text"', b"\xff\xfe", b"[" * 100_000, b'{"model":5}'),
        b'{"model":"m","prompt":"\\ud83c","temperature":NaN,"tools":[{"a":"\\ud83c"}]}',
        b'{"model":"m","messages":' + b"[" * 900 + b"1" + b"]" * 900 + b"}",
        b'{"model":"m","messages":[{"role":[],"content":{"type":[]}},7],"priority":1'
        + b"0" * 99
        + b"}",
    ]
    for body in odd:
        response = await proxy.post(body)
        assert (response.status, json.loads(response.body)["error"]["message"]) == (400, "no")
    assert sorted(r.body for backend in backends for r in backend.requests) == sorted(odd)


async def test_a_large_image_arrives_intact_at_its_model(lab):
    other, vision = await lab.backend(), await lab.backend(models=["vision"])
    proxy = await lab.proxy([other, vision])
    image = {"type": "image_url", "image_url": {"url": "data:," + os.urandom(10 << 20).hex()}}
    body = json.dumps({"messages": [{"role": "user", "content": [image]}], "model": "vision"})
    for _ in range(2):
        assert await proxy.where(body.encode()) == vision.url
    assert vision.requests[0].body == body.encode()


async def test_an_upload_is_routed_by_its_model_part(lab):
    other, speech = await lab.backend(), await lab.backend(models=["whisper"])
    proxy = await lab.proxy([other, speech])
    audio = b'Content-Disposition: form-data; name="model"\r\n\r\nm\r\n' + os.urandom(100_000)
    for _ in range(3):
        form = aiohttp.FormData()
        form.add_field("file", audio, filename="model")
        form.add_field("model", "whisper")
        assert (
            await lab.http.post(f"{proxy.url}/v1/audio/transcriptions", data=form)
        ).status == 200
    assert [audio in request.body for request in speech.requests] == [True] * 3


async def test_a_form_that_asks_for_a_streamed_chat_is_refused(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    form = aiohttp.FormData({"model": "m", "stream": "true"}, default_to_multipart=True)
    async with lab.http.post(proxy.url + CHAT, data=form) as response:
        assert (response.status, "not a form" in await response.text()) == (400, True)
    assert not backend.requests


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
async def test_our_errors_have_the_shape_of_their_api_and_name_no_address(lab, path):
    backend = await lab.backend(started=False)
    response = await (await lab.proxy([backend])).post(path=path)
    assert (response.status, int(response.headers["Retry-After"]) > 0) == (503, True)
    body = json.loads(response.body)
    if path == CHAT:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    else:
        assert (body["type"], body["error"].keys()) == ("error", {"message", "type"})
    assert b"127.0.0.1" not in response.body


async def test_made_up_names_add_no_metric_series(lab):
    proxy = await lab.proxy([await lab.backend()])

    async def series_after(numbers):
        for number in numbers:
            headers = {"x-tenant-id": f"t{number}"}
            assert (await proxy.post(chat(model=f"x{number}"), headers=headers)).status == 404
            assert (await proxy.get(f"/made/up/{number}")).status == 404
            await proxy.where(headers=headers)
        return len(await proxy.samples())

    assert await series_after(range(3)) == await series_after(range(3, 300))


async def test_placement_headers_can_be_hidden(lab):
    proxy = await lab.proxy([await lab.backend()], hide_placement="yes")
    response = await proxy.post()
    assert len(response.headers["x-request-id"]) == 32
    assert not [name for name in response.headers if name.startswith("x-lbproxy")]


@pytest.mark.parametrize("pattern", ["/v1/responses/render", "/v1/responses/*"])
async def test_an_extra_route_below_responses_is_not_taken_for_a_stored_one(lab, pattern):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], extra_routes=pattern)
    assert await proxy.where(chat(), "/v1/responses/render") == backend.url


async def test_explain_takes_a_priority_as_the_real_request_does(lab):
    proxy = await lab.process([await lab.backend()], workers=2)
    body = chat(priority=2**70)
    assert [(await proxy.post(body, path)).status for path in (CHAT, "/admin/explain")] == [
        200,
        200,
    ]

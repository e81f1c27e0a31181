"""When a cut stream goes on elsewhere, and what that costs."""

import asyncio
import json
from random import Random

import aiohttp
import pytest

from tests.support.backend import DONE, TOKEN, fail, hold
from tests.support.lab import CHAT, chat, until
from tests.support.writer import COMPLETIONS, MESSAGES, RESPONSES, TEXT, Writer, encode, events_of

USAGE = {"stream": True, "stream_options": {"include_usage": True}}
PROMPT = {"model": "m", "prompt": "The secret is 42.<assistant>", **USAGE}
STREAM = chat("The secret is 42.", **USAGE)
DIED = b'data: {"error": {"message": "EngineCore died", "code": 500}}\n\n'
ABORT = b'data: {"choices":[{"delta":{"content":"?"},"finish_reason":"abort"}]}\n\n'


async def start(lab, writer, count=3, **settings):
    return await lab.proxy(await lab.backends(count, behave=writer), **settings)


def seen(body):
    """All that a client can tell from a stream of chunks."""
    chunks = events_of(body)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    deltas = [choice.get("delta") or {"content": choice["text"]} for choice in choices]
    assert len({(chunk["id"], chunk["created"]) for chunk in chunks}) == 1
    assert body.endswith(DONE) and body.count(DONE) == 1
    return {
        "text": "".join(delta["content"] for delta in deltas),
        "roles": sum("role" in delta for delta in deltas),
        "reasons": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "ids": [each for choice in choices for each in choice.get("token_ids") or ()],
        "prompts": body.count(b'"prompt_token_ids":['),
        "usage": [chunk["usage"] for chunk in chunks if "usage" in chunk][-1:],
    }


async def received(proxy, body, path=CHAT):
    """What arrives of a stream that is visibly cut."""
    response, data = await proxy.open(body, path), b""
    with pytest.raises(aiohttp.ClientPayloadError):
        async for part in response.content.iter_any():
            data += part
    assert "error" in events_of(data)[-1] and DONE not in data
    return data


RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}
BODIES = {
    "limits": (CHAT, STREAM | {"max_tokens": 99, "max_completion_tokens": 12, "min_tokens": 10}),
    "default limit": (COMPLETIONS, PROMPT),
    "null limit": (COMPLETIONS, PROMPT | {"max_tokens": None}),
    "prompt of ids": (COMPLETIONS, PROMPT | {"prompt": encode(PROMPT["prompt"])}),
    "caller's ids": (CHAT, STREAM | {"return_token_ids": True}),
    "running usage": (CHAT, STREAM | {"stream_options": RUNNING_USAGE}),
    "trimming template": (CHAT, chat(stream=True, chat_template="trim")),
    "stop inside words": (CHAT, STREAM | {"stop": ["a process called", "blue, as usual"]}),
    "begun by the caller": (
        CHAT,
        STREAM
        | {"messages": [*STREAM["messages"], {"role": "assistant", "content": "Facts"}]}
        | {"continue_final_message": True},
    ),
}


@pytest.mark.parametrize("case", BODIES)
async def test_wherever_chunks_are_cut_the_client_sees_the_uncut_answer(lab, case):
    (path, body), writer, random = BODIES[case], Writer(), Random(1)
    proxy = await start(lab, writer)
    expected = seen((await proxy.post(body, path)).body)
    assert bool(expected["ids"]) == bool(expected["prompts"]) == (case == "caller's ids")
    for count in range(1, writer.events):
        writer.cuts = [count, *random.choice([[], [random.randint(1, 4)]])]
        assert seen((await proxy.post(body, path)).body) == expected, count
    assert await proxy.metric("backend_inflight") == await proxy.metric("errors_total") == 0


CUTS = {
    "error event": lambda request: request.end(DIED, DONE),
    "no last event": lambda request: request.end(),
    "half an event": lambda request: (request.chunks(TOKEN[:20]), request.drop()),
    "stall": hold,
    "abort by a server that goes away": lambda r: (r.end(ABORT, DONE), r.backend.stop()),
}


@pytest.mark.parametrize("cut", CUTS)
async def test_each_kind_of_cut_is_resumed(lab, cut):
    proxy = await start(lab, Writer(5, cut=CUTS[cut]), stall_timeout=0.5)
    assert seen((await proxy.post(STREAM)).body)["text"] == TEXT
    assert await proxy.metric("output_tokens_total") == len(encode(TEXT)) + 1


async def test_a_long_answer_is_resumed(lab):
    writer = Writer(3000)
    writer.text = "".join(f"{number} " for number in range(900))
    proxy = await start(lab, writer, resume="exact")
    assert seen((await proxy.post(STREAM)).body)["text"] == writer.text


async def test_a_worker_resumes_and_so_does_the_only_backend(lab):
    proxy = await lab.process([await lab.backend(behave=Writer(5, 5))], workers=2)
    assert seen((await proxy.post(STREAM)).body)["text"] == TEXT
    await until(lambda: " resumes=2" in proxy.log)


async def test_a_chat_with_an_image_goes_on_through_its_template(lab):
    writer = Writer(3)
    proxy = await start(lab, writer)
    body = chat([{"type": "text", "text": "Look"}, {"type": "image_url"}], **USAGE)
    assert seen((await proxy.post(body)).body)["text"] == TEXT
    assert "kv_transfer_params" not in writer.generations[-1].json


async def test_nothing_is_continued_by_a_server_that_cannot_show_its_prompt(lab):
    writer = Writer(5)
    proxy = await start(lab, lambda r: (fail(404) if "detokenize" in r.target else writer)(r))
    await received(proxy, STREAM)
    assert await proxy.metric("resumes_total", outcome="unsafe") == 1


async def test_an_abort_on_a_server_that_stays_reaches_the_caller(lab):
    writer = Writer(5, cut=lambda request: request.end(ABORT, DONE))
    proxy = await start(lab, writer)
    assert (await proxy.post(STREAM)).body.endswith(ABORT + DONE)
    assert len(writer.generations) == 1


TOOL_CALL = b'data: {"choices":[{"delta":{"tool_calls":[{"index":0}]},"finish_reason":null}]}\n\n'
THOUGHT = b'data: {"choices":[{"delta":{"reasoning":"Hm"},"finish_reason":null}]}\n\n'
UNSAFE = {
    "tool call": ({}, TOOL_CALL),
    "named tool": ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, TOKEN),
    "schema": ({"response_format": {"type": "json_object"}}, TOKEN),
    "grammar": ({"structured_outputs": {"regex": "x+"}}, TOKEN),
    "penalty": ({"frequency_penalty": 0.5}, TOKEN),
    "thinking budget": ({"thinking_token_budget": 9}, TOKEN),
    "choices": ({"n": 2}, TOKEN),
    "echo": ({"echo": True}, TOKEN),
    "reasoning, without ids": ({"stream_options": None}, THOUGHT),
    "a field that vLLM would refuse": ({"stop": {"a": 1}}, TOKEN),
    "another dialect": ({}, b'data: {"token": "x"}\n\n'),
}


@pytest.mark.parametrize("case", UNSAFE)
async def test_what_cannot_be_continued_is_cut_at_once_though_the_fleet_is_full(lab, case):
    fields, event = UNSAFE[case]
    backends = await lab.backends(2, behave=hold)
    proxy = await lab.proxy(backends, max_backend_inflight=1, queue_timeout="1h")
    blocker = proxy.begin(chat("Another"))
    await lab.arrival()
    call = asyncio.create_task(received(proxy, STREAM | fields))
    request = await lab.arrival()
    request.open_stream(event)
    request.drop()
    assert (await call).startswith(event)
    assert sum(len(backend.requests) for backend in backends) == 2
    assert await proxy.metric("resumes_total", outcome="unsafe") == 1
    blocker.cancel()


async def test_an_echo_is_not_spoilt_by_asking_for_token_ids(lab):
    writer = Writer()
    await (await start(lab, writer, resume="exact")).post(PROMPT | {"echo": True}, COMPLETIONS)
    assert "return_token_ids" not in writer.generations[0].json


async def test_text_that_ends_in_a_replacement_character_brings_out_no_prompt(lab):
    writer = Writer()
    writer.text = "Odd \ufffd bytes"
    proxy = await start(lab, writer)
    writer.cuts = [5]
    assert b"secret" not in await received(proxy, STREAM)


async def test_a_bug_while_resuming_is_logged_with_its_traceback(lab, monkeypatch, caplog):
    monkeypatch.setattr("lbproxy.resume.chat.ChatTranscript.take", None)
    await received(await start(lab, Writer(5)), STREAM)
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [TypeError]


async def test_an_abort_that_comes_long_after_the_role_is_no_empty_answer(lab):
    writer = Writer(1, cut=hold)
    response = await (await start(lab, writer)).open(STREAM)
    writer.generations[0].end(DONE)
    *_, last = events_of(await response.read())
    assert last["choices"][0]["finish_reason"] == "abort"


async def test_a_backend_that_breaks_one_prompt_which_a_peer_finishes_is_ejected(lab):
    cutter = Writer(*[3] * 9)
    backends = [await lab.backend(behave=writer) for writer in (cutter, Writer())]
    proxy = await lab.proxy(backends, strategy="round-robin")
    while len(cutter.generations) < 3:
        assert seen((await proxy.post(STREAM)).body)["text"] == TEXT
    assert await proxy.metric("backend_up", backend=backends[0].url) == 0


async def test_a_backend_that_was_busy_may_take_over_from_one_that_goes_away(lab):
    writer, refusals = Writer(5, cut=CUTS["abort by a server that goes away"]), [fail(503)]
    proxy = await start(lab, lambda r: (refusals.pop() if refusals else writer)(r), count=2)
    assert seen((await proxy.post(STREAM)).body)["text"] == TEXT


async def test_a_request_that_breaks_each_stream_meets_three_backends(lab):
    writer = Writer(*[3] * 9)
    proxy = await start(lab, writer, count=5)
    await received(proxy, STREAM)
    assert len({request.backend for request in writer.generations}) == len(writer.generations) == 3
    assert await proxy.metric("resumes_total", outcome="failed") == 1


async def test_when_all_connections_are_reset_at_once_all_resume_and_nobody_is_ejected(lab):
    streams = 200
    writer = Writer(*[3] * streams, cut=hold)
    writer.text = "a b c d"
    backends = await lab.backends(3, behave=writer)
    proxy = await lab.proxy(backends, health_interval=600)
    bodies = [chat(str(number), **USAGE) for number in range(streams)]
    responses = await asyncio.gather(*map(proxy.open, bodies))
    for backend in backends:
        for transport in list(backend.connections):
            transport.abort()
    for body in await asyncio.gather(*(response.read() for response in responses)):
        assert seen(body)["text"] == writer.text
    assert await proxy.metric("backend_up") == 3
    members = json.loads((await proxy.get("/admin/status")).body)["backends"]
    assert {member["state"] for member in members} == {"up"}


async def test_with_resuming_off_a_cut_is_visible(lab):
    writer = Writer(5)
    await received(await start(lab, writer, resume="off"), STREAM)
    assert len(writer.generations) == 1


async def test_a_tight_buffer_costs_the_chance_to_resume_and_refuses_nobody(lab):
    backends = await lab.backends(2, behave=hold)
    proxy = await lab.proxy(backends, max_buffer_size=100_000, max_body_size=100_000)
    large, streams = chat("x" * 60_000, stream=True), []
    for _ in range(3):
        opening = asyncio.create_task(proxy.open(large))
        request = await lab.arrival()
        request.open_stream(TOKEN)
        streams.append((request, await opening))
    for request, response in streams[:2]:
        request.drop()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    assert await proxy.metric("resumes_total", outcome="not_kept") == 2
    streams[2][0].drop()
    assert (await lab.arrival()).json["return_token_ids"]
    streams[2][1].close()
    buffer = proxy.relay.handler.services.buffer
    await until(lambda: buffer._used == buffer._lent == 0)


async def test_a_continuation_that_is_refused_after_its_start_is_not_tried_for_ever(lab):
    role = b'data: {"id":"c","choices":[{"index":0,"delta":{"role":"assistant"}}]}\n\n'
    text = b'data: {"id":"c","choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n'
    refusal = b'data: {"error":{"message":"The parser failed.","code":400}}\n\n'
    proxy = await start(lab, hold)
    opened = asyncio.create_task(proxy.open(chat(stream=True)))
    (first := await lab.arrival()).open_stream(role)
    response = await opened
    first.drop()
    (second := await lab.arrival()).open_stream(role, text)
    await response.content.readuntil(b'"Hi"')
    second.end(refusal, DONE)
    assert await response.content.readuntil(b'{"error"')
    await proxy.reaches("errors_total", 1)
    assert await proxy.metric("resumes_total", outcome="failed") == 1
    assert await proxy.metric("resumes_total", outcome="unsafe") == 0


@pytest.mark.parametrize(
    ("path", "field", "resumed"),
    [
        (RESPONSES, "skip_special_tokens", 0),
        (RESPONSES, "include_reasoning", 0),
        (MESSAGES, "watermarking", 0),
        (RESPONSES, "background", 1),
    ],
)
async def test_a_false_field_that_a_continuation_would_lose_prevents_it(lab, path, field, resumed):
    proxy = await start(lab, Writer(7))
    body = {"model": "m", "input": "Hi"} if path == RESPONSES else chat(max_tokens=99)
    await proxy.open(body | {"stream": True, field: False}, path)
    await proxy.reaches("resumes_total", 1)
    assert await proxy.metric("resumes_total", outcome="resumed") == resumed


async def test_a_resumed_chat_keeps_its_fingerprint(lab):
    proxy = await start(lab, Writer(5))
    last = events_of(await (await proxy.open(STREAM)).read())[-1]
    assert await proxy.metric("resumes_total", outcome="resumed") == 1
    assert last["system_fingerprint"].startswith("vllm")


@pytest.mark.parametrize("status", [401, 404])
async def test_a_backend_that_refuses_to_show_the_prompt_is_passed_over(lab, status):
    writer, refused = Writer(5), []

    def behave(request):
        if refused or request.json.get("max_tokens") != 1:
            return writer(request)
        refused.append(request)
        return request.reply(status, {"error": {"message": "The model does not exist."}})

    proxy = await start(lab, behave)
    await (await proxy.open(STREAM)).read()
    await proxy.reaches("resumes_total", 1, outcome="resumed")
    assert len(refused) == 1

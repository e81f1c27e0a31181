"""A cut stream goes on elsewhere, and the client sees one stream."""

import asyncio
import json
from random import Random

import aiohttp
import pytest

from lbproxy.resume.seam import Seam
from tests.support.backend import DONE, TOKEN, fail, hold
from tests.support.lab import CHAT, PATIENCE, chat, until
from tests.support.writer import TEXT, Writer, encode, events_of

COMPLETIONS, MESSAGES, RESPONSES = "/v1/completions", "/v1/messages", "/v1/responses"
USAGE = {"stream": True, "stream_options": {"include_usage": True}}
PROMPT = {"model": "m", "prompt": "The secret is 42.<assistant>", **USAGE}
STREAM = chat("The secret is 42.", **USAGE)
DIED = b'data: {"error": {"message": "EngineCore died", "code": 500}}\n\n'
ABORT = b'data: {"choices":[{"delta":{"content":"?"},"finish_reason":"abort"}]}\n\n'
NULL_STOP = b'event: message_delta\ndata: {"type":"message_delta","delta":{"stop_reason":null}}\n\n'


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
        "usage": [chunk["usage"] for chunk in chunks if "usage" in chunk],
    }


async def received(proxy, body, path=CHAT):
    """What arrives of a stream that is visibly cut."""
    response, data = await proxy.open(body, path), b""
    with pytest.raises(aiohttp.ClientPayloadError):
        async for part in response.content.iter_any():
            data += part
    assert "error" in events_of(data)[-1] and DONE not in data
    return data


def forgive(proxy):
    for member in proxy.core.fleet.members.values():
        member.health.finished()


BODIES = {
    "chat": (CHAT, STREAM),
    "limit": (CHAT, STREAM | {"max_tokens": 99, "max_completion_tokens": 12, "min_tokens": 10}),
    "default limit": (COMPLETIONS, PROMPT),
    "null limit": (COMPLETIONS, PROMPT | {"max_tokens": None}),
    "prompt of ids": (COMPLETIONS, PROMPT | {"prompt": encode(PROMPT["prompt"])}),
    "caller's ids": (CHAT, STREAM | {"return_token_ids": True}),
    "trimming template": (CHAT, chat(stream=True, chat_template="trim")),
    "stop": (CHAT, STREAM | {"stop": ["a process called", "blue, as usual"]}),
    "greedy stop": (CHAT, chat(stream=True, stop=["a process called"], temperature=0)),
    "begun by the caller": (
        CHAT,
        STREAM
        | {"messages": [*STREAM["messages"], {"role": "assistant", "content": "Facts"}]}
        | {"continue_final_message": True},
    ),
}


@pytest.mark.parametrize("mode", ["auto", "exact"])
@pytest.mark.parametrize("case", BODIES)
async def test_wherever_chunks_are_cut_the_client_sees_the_uncut_answer(lab, case, mode):
    (path, body), writer, random = BODIES[case], Writer(), Random(1)
    proxy = await start(lab, writer, resume=mode)
    uncut = (await proxy.post(body, path)).body
    expected = seen(uncut)
    assert bool(expected["ids"]) == bool(expected["prompts"]) == (case == "caller's ids")
    for count in range(1, uncut.count(b"data:") + 1):
        writer.cuts = [count, *random.choice([[], [random.randint(1, 4)]])]
        answer = seen((await proxy.post(body, path)).body)
        if case == "stop":  # Withheld text is counted in other tokens, or some run past the stop.
            del answer["usage"][0]["completion_tokens"], answer["usage"][0]["total_tokens"]
            expected["usage"] = [{"prompt_tokens": expected["usage"][0]["prompt_tokens"]}]
        assert answer == expected, count
        forgive(proxy)
    assert await proxy.metric("resumes_total") == await proxy.metric(
        "resumes_total", outcome="resumed"
    )
    assert await proxy.metric("backend_inflight") == await proxy.metric("errors_total") == 0


@pytest.mark.parametrize("mode", ["auto", "exact"])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])
async def test_events_that_came_one_by_one_are_resumed_and_then_let_go(lab, path, mode):
    writer = Writer(6, cut=hold)
    proxy = await start(lab, writer, resume=mode)
    body = {COMPLETIONS: PROMPT, RESPONSES: {"model": "m", "input": "Hi", "stream": True}}
    response = await proxy.open(body.get(path, STREAM) | {"max_tokens": 99}, path)
    parts = [await response.content.readuntil(b"\n\n") for _ in range(6)]
    for event in writer.unsent[:12]:
        writer.generations[0].chunks(event)
        parts.append(await response.content.readuntil(b"\n\n"))
    writer.generations[0].drop()
    data = b"".join(parts) + await response.read()
    if path in (CHAT, COMPLETIONS):
        assert seen(data)["text"] == TEXT
    else:
        deltas = [event["delta"] for event in events_of(data) if event["type"].endswith("delta")]
        assert "".join(d.get("text", "") if path == MESSAGES else d for d in deltas) == TEXT
    await proxy.post(STREAM)
    await until(lambda: not proxy.relay.handler._backlog.sources)


async def test_a_healthy_stream_and_its_request_pass_byte_for_byte(lab):
    body = b'{ "model":"m", "stream" :true,"messages":[]}'
    stream = b": hi\n\n" + TOKEN + b"data: {not json\r\n\r\n" + DONE
    backend = await lab.backend(behave=lambda r: (r.open_stream(stream), r.end()))
    assert (await (await lab.proxy([backend])).post(body)).body == stream
    assert backend.requests[0].body == body


@pytest.mark.parametrize("limit", [12, 99])
async def test_wherever_a_message_is_cut_it_is_whole(lab, limit):
    writer, body = Writer(), chat(stream=True, system="Be brief.", max_tokens=limit)
    proxy = await start(lab, writer)

    async def summary():
        events = events_of((await proxy.post(body, MESSAGES)).body)
        texts = [event["delta"]["text"] for event in events if "text" in event.get("delta", ())]
        frame = [(e["type"], e.get("index")) for e in events if e["type"] != "content_block_delta"]
        usage = events[-2]["usage"]
        counts = usage.pop("output_tokens"), sum(usage.values())
        return len(events), ("".join(texts), frame, events[-2]["delta"], counts)

    count, expected = await summary()
    for writer.cuts in ([cut, 3] for cut in range(1, count)):
        assert (await summary())[1] == expected
        forgive(proxy)


@pytest.mark.parametrize("limit", [8, 99])
async def test_wherever_a_responses_text_is_cut_it_is_whole(lab, limit):
    writer = Writer()
    body = {"model": "m", "input": "Hello", "stream": True, "max_output_tokens": limit}
    proxy = await start(lab, writer)
    uncut = events_of((await proxy.post(body, RESPONSES)).body)
    text = uncut[-4]["text"]
    assert TEXT.startswith(text) and (text == TEXT) == (limit == 99)
    for count in range(3, len(uncut) - 3):
        writer.cuts = [count, 5][: 1 + count % 2 * (count < len(uncut) - 12)]
        events = events_of((await proxy.post(body, RESPONSES)).body)
        final, item = events[-1]["response"], events[2]["item"]["id"]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert [e["type"] for e in events if "delta" not in e] == [
            e["type"] for e in uncut if "delta" not in e
        ]
        assert {event.get("item_id", item) for event in events} == {final["output"][0]["id"]}
        assert "".join(event.get("delta", "") for event in events) == events[-4]["text"] == text
        assert final["output"][0]["content"][0]["text"] == text
        assert final["id"] == events[0]["response"]["id"]
        assert final["usage"] == uncut[-1]["response"]["usage"]
        forgive(proxy)


CUTS = {
    "error event": lambda request: request.end(DIED, DONE),
    "no last event": lambda request: request.end(),
    "half an event": lambda request: (request.chunks(TOKEN[:20]), request.drop()),
    "stall": hold,
    "abort by a server that goes away": lambda r: (r.end(ABORT, DONE), r.backend.stop()),
}


@pytest.mark.parametrize("cut", CUTS)
async def test_each_kind_of_cut_is_resumed(lab, cut):
    proxy = await start(lab, Writer(5, cut=CUTS[cut]), stall_timeout=0.3)
    assert seen((await proxy.post(STREAM)).body)["text"] == TEXT
    assert await proxy.metric("output_tokens_total") == len(encode(TEXT)) + 1


async def test_a_long_answer_is_resumed(lab):
    writer = Writer(3000)
    writer.text = "".join(f"{number} " for number in range(900))
    proxy = await start(lab, writer, resume="exact")
    assert seen((await proxy.post(STREAM | {"max_tokens": 9999})).body)["text"] == writer.text


async def test_a_worker_resumes_and_so_does_the_only_backend(lab):
    proxy = await lab.process([await lab.backend(behave=Writer(5, 5))], workers=2)
    assert seen((await proxy.post(STREAM)).body)["text"] == TEXT
    await proxy.reaches("resumes_total", 2, outcome="resumed")


async def test_a_server_that_ignores_the_ids_or_has_no_tokenizer_gets_the_text(lab):
    writer = Writer(5, takes_ids=False)

    def behave(request):
        (fail(404) if "tokenize" in request.target else writer)(request)

    proxy = await start(lab, behave, resume="exact")
    answer = seen((await proxy.post(STREAM)).body)
    assert (answer["text"], answer["usage"][0]["completion_tokens"]) == (
        TEXT,
        len(encode(TEXT)) + 1,
    )
    assert writer.generations[-1].json["continue_final_message"]


async def test_an_abort_on_a_server_that_stays_reaches_the_caller(lab):
    writer = Writer(5, cut=lambda request: request.end(ABORT, DONE))
    proxy = await start(lab, writer)
    assert (await proxy.post(STREAM)).body.endswith(ABORT + DONE)
    assert len(writer.generations) == 1


@pytest.mark.parametrize("mode", ["auto", "off"])
async def test_a_null_stop_reason_is_visibly_cut_unless_the_engine_was_paused(lab, mode):
    writer = Writer(5, 5, cut=lambda request: request.end(NULL_STOP))
    backends = await lab.backends(2, behave=writer)
    for backend in backends:
        backend.pages["/is_paused"] = lambda read: read.reply(
            body={"is_paused": len(writer.generations) == 2}
        )
    proxy = await lab.proxy(backends, resume=mode)
    assert NULL_STOP not in await received(proxy, chat(stream=True, max_tokens=99), MESSAGES)
    assert (await proxy.post(chat(stream=True, max_tokens=99), MESSAGES)).body.endswith(NULL_STOP)


TOOL_CALL = b'data: {"choices":[{"delta":{"tool_calls":[{"index":0}]},"finish_reason":null}]}\n\n'
THOUGHT = b'data: {"choices":[{"delta":{"reasoning":"Hm"},"finish_reason":null}]}\n\n'
UNSAFE = {
    "tool call": ({}, TOOL_CALL),
    "named tool": ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, TOKEN),
    "schema": ({"response_format": {"type": "json_object"}}, TOKEN),
    "grammar": ({"structured_outputs": {"regex": "x+"}}, TOKEN),
    "choices": ({"n": 2}, TOKEN),
    "echo": ({"echo": True}, TOKEN),
    "reasoning, without ids": ({}, THOUGHT),
    "another dialect": ({}, b'data: {"token": "x"}\n\n'),
}


@pytest.mark.parametrize("case", UNSAFE)
async def test_what_cannot_be_continued_safely_is_visibly_cut(lab, case):
    fields, event = UNSAFE[case]
    backends = await lab.backends(2, behave=lambda r: (r.open_stream(event), r.drop()))
    proxy = await lab.proxy(backends)
    assert (await received(proxy, STREAM | fields)).startswith(event)
    assert sum(len(backend.requests) for backend in backends) == 1
    assert await proxy.metric("resumes_total", outcome="unsafe") == 1


async def test_text_after_reasoning_goes_on_as_text_whatever_the_parser_takes_it_for(lab):
    call, second = await cut_after(lab, STREAM, THOUGHT, TOKEN)
    assert second.json["messages"][-1] == {"role": "assistant", "content": "x", "reasoning": "Hm"}
    second.open_stream(THOUGHT)
    second.end(DONE)
    assert events_of((await call).body)[-1]["choices"][0]["delta"] == {"content": "Hm"}


def chunk(delta, ids=None, **fields):
    choice = {"delta": delta, "finish_reason": None, "token_ids": ids}
    return b"data: %b\n\n" % json.dumps({"choices": [choice], **fields}).encode()


async def cut_after(lab, body, *events, decoded=None):
    """Return the client's call, and the request for the rest. Only `/detokenize` may answer."""
    generations = asyncio.Queue()

    def behave(request):
        if request.target == "/detokenize" and decoded:
            return request.reply(body={"prompt": decoded})
        return (fail(404) if "tokenize" in request.target else generations.put_nowait)(request)

    proxy = await lab.proxy(await lab.backends(2, behave=behave))
    call, first = proxy.begin(body), await generations.get()
    first.open_stream(*events)
    first.drop()
    return call, await asyncio.wait_for(generations.get(), PATIENCE)


ROLE = {"role": "assistant", "content": ""}
OPENING = chunk(ROLE, prompt_token_ids=[1])
WITH_IDS = STREAM | {"return_token_ids": True}


async def test_text_that_ends_in_a_replacement_character_brings_out_no_prompt(lab):
    writer = Writer()
    writer.text = "Odd \ufffd\n\ufffd bytes"
    proxy = await start(lab, writer)
    for writer.cuts in ([cut] for cut in range(2, 10)):
        assert seen((await proxy.post(STREAM)).body)["text"] == writer.text
        forgive(proxy)


async def test_ids_that_end_in_half_a_character_bring_out_no_prompt_without_a_tokenizer(lab):
    call, rest = await cut_after(lab, WITH_IDS, OPENING, chunk({"content": "Sky"}, [2, 3]))
    rest.open_stream(chunk(ROLE, prompt_token_ids=[1, 2, 3]), chunk({"content": "42.Sky🙂"}, [4]))
    rest.end(DONE)
    with pytest.raises(aiohttp.ClientPayloadError):
        await call


async def test_an_answer_that_begins_as_its_reasoning_did_does_not_repeat_that(lab):
    said = chunk({"reasoning": "The sky"}, [2, 3]), chunk({"content": "The"}, [4, 5, 6])
    body, decoded = WITH_IDS | {"stop": "zzzz"}, "The sky</think>The sea"
    call, rest = await cut_after(lab, body, OPENING, *said, decoded=decoded)
    rest.open_stream(chunk(ROLE, prompt_token_ids=[1, 2, 3, 4, 5, 6]), chunk({"content": "."}, [7]))
    rest.end(DONE)
    deltas = [event["choices"][0]["delta"] for event in events_of((await call).body)]
    assert "".join(delta.get("content", "") for delta in deltas) == "The sea."


COUNTED = chunk({"content": "a b c"}, usage={"prompt_tokens": 1, "completion_tokens": 3})
PIECES = [chunk({"content": text}) for text in ("on", "e tw", "o thre")]
RESTS = {
    "hidden reasoning": ({"include_reasoning": False}, [TOKEN], {"include_reasoning": True}),
    "usage in each chunk": ({"max_tokens": 10}, [COUNTED], {"max_tokens": 7}),
    "a word that is written again": (
        {"max_tokens": 10, "stop": "zz", "temperature": 0},
        PIECES,
        {"max_tokens": 8},
    ),
}


@pytest.mark.parametrize("case", RESTS)
async def test_the_request_for_the_rest_loses_no_token_and_adds_none(lab, case):
    fields, events, expected = RESTS[case]
    call, rest = await cut_after(lab, STREAM | fields, *events)
    assert expected.items() <= rest.json.items()
    call.cancel()


async def test_ids_that_run_into_a_tool_call_are_not_carried(lab):
    body, said = STREAM | {"tools": [{"type": "function"}]}, chunk({"content": "Sure"}, [2, 3])
    call, rest = await cut_after(lab, body, OPENING, said, decoded="Sure<tool_call>")
    assert "kv_transfer_params" not in rest.json
    call.cancel()


async def test_an_abort_that_comes_long_after_the_role_is_no_empty_answer(lab):
    writer = Writer(1, cut=hold)
    response = await (await start(lab, writer)).open(STREAM)
    writer.generations[0].end(DONE)
    answer = seen(await response.read())
    assert (answer["text"], answer["roles"]) == (TEXT, 1)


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
    assert (await lab.arrival()).target == "/tokenize"
    streams[2][1].close()
    buffer = proxy.relay.handler._buffer
    await until(lambda: buffer._used == buffer._lent == 0)


@pytest.mark.parametrize("seed", range(5))
def test_a_seam_finds_the_stop_that_one_search_of_all_the_text_finds(seed):
    random = Random(seed)
    for _ in range(400):
        text, *stops = ("".join(random.choices("ab", k=k)) for k in (14, 4, 5))
        joint = random.randrange(len(text))
        ends = [(text.find(stop) + len(stop), stop) for stop in stops if stop in text]
        end, stop = min(ends, default=(99, None))
        if end <= joint or joint <= end - len(stop or "") < 99 - 5:
            continue  # One of the backends finds it.
        sent = max(0, joint - 4)
        seam = Seam(sent=text[:sent], withheld=text[sent:joint], stops=stops)
        shown = text[:sent]
        for at in range(joint, len(text)):
            shown += "" if seam.stop else seam.join(text[at], at == len(text) - 1)
        assert (shown, seam.stop) == (text[: end - len(stop or "")], stop), json.dumps(stops)

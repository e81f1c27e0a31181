"""The parser's states, on captured streams that are split, cut and aborted."""

import json
from random import Random

import pytest

from lbproxy.dispatch.outcomes import Outcome
from lbproxy.vllm.apis import APIS
from lbproxy.vllm.body_parser import BodyParser
from lbproxy.vllm.stream_parser import State, StreamParser
from tests.support.backend import recorded

CHAT, COMPLETIONS, MESSAGES, RESPONSES = APIS[:4]
STREAMS = {
    "chat_stream_usage.http": CHAT,
    "completions_stream.http": COMPLETIONS,
    "messages_stream.http": MESSAGES,
    "responses_stream.http": RESPONSES,
}
ENDINGS = (
    b'"finish_reason":"',
    b'usage":{"prompt',
    b"_stop",
    b"message_delta",
    b".done",
    b"[DONE]",
)


def released(parser):
    return b"".join(event.raw for event in parser.released)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_is_cut_at_any_byte_has_released_whole_events_and_no_ending(name):
    stream, random = recorded(name), Random(name)
    for end in range(len(stream) + 1):
        parser, at = StreamParser(STREAMS[name]), 0
        while at < end:
            size = min(end - at, random.choice([1, 2, 50, 5000]))
            parser.feed(stream[at : at + size])
            at += size
        parser.lose(Outcome.DROPPED)
        shown = released(parser)
        if end == len(stream):
            assert (shown, parser.outcome()) == (stream, Outcome.SERVED)
            continue
        assert stream.startswith(shown) and shown[-2:] in (b"", b"\n\n")
        assert not any(ending in shown for ending in ENDINGS)
        assert parser.outcome() is (Outcome.CUT if shown else Outcome.DROPPED)


def call_chunk(piece, index=0):
    delta = {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta}]}).encode()


def test_a_tool_call_is_withheld_from_just_the_piece_that_makes_it_whole():
    random = Random(1)
    for _ in range(300):
        text = "".join(random.choices('{}"\\a', k=6))
        arguments = json.dumps({text: {"b": [text, {}]}, "c": text})
        cuts = sorted(random.sample(range(1, len(arguments)), 6))
        pieces = [arguments[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        parser = StreamParser(CHAT)
        parser.feed(b"".join([*map(call_chunk, pieces), call_chunk("{", index=1)]))
        assert (released(parser), parser.state) == (
            b"".join(map(call_chunk, pieces[:-1])),
            State.TOOL_CALL,
        )


@pytest.mark.parametrize("name", STREAMS)
def test_no_text_can_imitate_the_mark_of_a_plain_delta(name):
    mark, events = STREAMS[name].delta_marks[0], recorded(name).split(b"\n\n")[:-1]
    deltas = [event for event in events if mark in b"\r\n%b\n\n" % event]
    assert deltas and not any(ending in delta for delta in deltas for ending in ENDINGS)
    assert mark not in json.dumps({"text": mark.decode()}, separators=(",", ":")).encode()


EMPTY = {"output": [], "max_output_tokens": 99}


@pytest.mark.parametrize(
    ("api", "body", "is_aborted"),
    [
        (RESPONSES, {"status": "cancelled", "output": [{"type": "message"}]}, True),
        (RESPONSES, EMPTY | {"status": "incomplete", "usage": {"output_tokens": 2}}, True),
        (RESPONSES, EMPTY | {"status": "incomplete", "usage": {"output_tokens": 99}}, False),
        (RESPONSES, EMPTY | {"status": "completed", "usage": {"output_tokens": 0}}, True),
        (RESPONSES, EMPTY | {"status": "completed", "usage": {"output_tokens": 1}}, False),
        (RESPONSES, EMPTY | {"status": "queued"}, False),
        (MESSAGES, {"type": "message", "stop_reason": None, "content": [{"text": "Ha"}]}, True),
        (
            MESSAGES,
            {"type": "message", "stop_reason": "end_turn", "usage": {"output_tokens": 1}},
            False,
        ),
    ],
)
def test_an_abort_is_told_from_an_empty_answer(api, body, is_aborted):
    parser = BodyParser(api)
    parser.take_head(200, {b"content-length": b"1"})
    parser.feed(json.dumps(body).encode())
    parser.end(is_framed=True)
    assert parser.outcome() is (Outcome.ABORTED if is_aborted else Outcome.SERVED)
    assert not is_aborted or parser.visible_failure() is None


@pytest.mark.parametrize("name", STREAMS)
def test_a_burst_of_events_gives_what_they_would_one_by_one(name):
    random, api, joined = Random(2), STREAMS[name], 0
    events = [event + b"\n\n" for event in recorded(name).split(b"\n\n")[:-1]]
    for _ in range(60):
        copies = [60 if api.delta_marks[0] in b"\n" + event else 1 for event in events]
        stream = b"".join(map(bytes.__mul__, events, copies))
        stream = stream[: random.choice([None, random.randrange(len(stream))])]
        cuts = sorted(random.sample(range(len(stream) + 3), 3))
        plain, joining = StreamParser(api), StreamParser(api, joins_deltas=True)
        for parser in (plain, joining):
            for start, end in zip([0, *cuts], [*cuts, None], strict=True):
                parser.feed(stream[start:end])
        joined += len(joining.released) < len(plain.released)
        assert (released(joining), joining.state) == (released(plain), plain.state)
        assert (joining.withheld, joining.engine_events) == (plain.withheld, plain.engine_events)
        assert joining.reader.text_events == plain.reader.text_events
        assert joining.reader.text_bytes == pytest.approx(plain.reader.text_bytes, abs=20)
    assert joined > 20

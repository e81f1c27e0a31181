"""Reads what little the proxy needs from answers: event boundaries, errors, usage and ids."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import msgspec

from lbproxy.dispatch.contract import Outcome, Usage
from lbproxy.proxy.routes import Api

MAX_EVENT_BYTES = 64 << 20
USUAL_MARKS = dict.fromkeys(Api, b'"finish_reason":null') | {
    Api.MESSAGES: b'"content_block_delta"',
    Api.RESPONSES: b'.delta"',
}
"""An event that holds this only adds to the answer, and need not be read."""
_STATUSES = (
    dict.fromkeys(range(400, 500), Outcome.REFUSED)
    | {404: Outcome.NOT_FOUND}
    | dict.fromkeys((401, 403), Outcome.DENIED)
    | dict.fromkeys((429, 503), Outcome.BUSY)
    | dict.fromkeys((500, 502, 504), Outcome.ERROR)
)
_TOO_LONG = re.compile(rb"maximum context length|max_model_len|maximum model length")
_NAMED_ERRORS = {  # Anthropic's errors have no code.
    "overloaded_error": Outcome.BUSY,
    "rate_limit_error": Outcome.BUSY,
    "invalid_request_error": Outcome.REFUSED,
}
_EVENT_END = re.compile(rb"(?:\n\n|\n\r\n|\r\r)[\r\n]*")
_DATA = re.compile(rb"(?:^|[\r\n])data: ?([^\r\n]*)")
_NAME = re.compile(rb"\s*event: ?([\w.]{1,64})")
_USAGE = re.compile(rb'"(prompt|completion|input|output|cache\w+)_tokens": ?(\d{1,12})')
_RESPONSE_ID = re.compile(rb'"id": ?"([!#-\[\]-~]{1,256})"')


class Event(Enum):
    """What an event is, unless it is an error or an abort."""

    COMMENT = auto()
    PREAMBLE = auto()  # Says nothing of the engine.
    OPENING = auto()  # Empty, but the prefill is over: a token follows at once, or an abort.
    OUTPUT = auto()
    FINISH = auto()
    DONE = auto()  # A last event, which an abort has too.


TOKEN_KINDS: dict[Api, tuple[Event, ...]] = dict.fromkeys(Api, ()) | {
    Api.CHAT: (Event.OUTPUT,),  # The role's event has the usual mark, and counts for the last.
    Api.COMPLETIONS: (Event.OUTPUT, Event.FINISH),
    Api.OTHER: (Event.OUTPUT, Event.FINISH),
}
"""The events that stand for one token in an estimate, besides those with the usual mark."""


class _Choice(msgspec.Struct):
    finish_reason: Any = None
    delta: Any = None


class _Payload(msgspec.Struct):
    """The fields that tell how an answer stands, in any of the APIs. The others are skipped."""

    type: Any = None
    error: Any = None
    code: Any = None
    choices: list[_Choice] | None = None
    delta: Any = None
    content_block: Any = None
    stop_reason: Any = None
    status: Any = None
    content: msgspec.Raw = msgspec.Raw()
    output: msgspec.Raw = msgspec.Raw()
    response: "_Payload | None" = None


_decode = msgspec.json.Decoder(_Payload).decode


class Framer(bytearray):
    """Holds the event that is under way."""

    def feed(self, data: bytes) -> bytes:
        """Return the events that are now whole."""
        start = max(0, len(self) - 2)
        self.extend(data)
        end = max(
            at + len(ending) if (at := self.rfind(ending, start)) >= 0 else 0
            for ending in (b"\n\n", b"\n\r\n", b"\r\r")
        )
        whole = bytes(memoryview(self)[:end])
        del self[:end]
        return whole


def split(events: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each event after its position. Spare blank lines go with the event before them."""
    start = 0
    for match in _EVENT_END.finditer(events):
        yield start, events[start : match.end()]
        start = match.end()
    if start < len(events):
        yield start, events[start:]


def data_of(event: bytes) -> bytes:
    if event.startswith(b"data: ") and event.find(b"\n") == len(event) - 2:
        return event[6:-2]
    return b"\n".join(_DATA.findall(event))


def classify(event: bytes) -> Event | Outcome:
    if not (data := data_of(event)):
        return Event.COMMENT if event.lstrip().startswith(b":") else Event.PREAMBLE
    if data.startswith(b"[DONE]"):
        return Event.DONE
    payload = _payload(data)
    if payload.error or payload.type == "error":
        return _judge_error(payload)
    if payload.choices is not None:
        return _judge_choices(payload.choices)
    match payload.type or ((name := _NAME.match(event)) and name[1].decode()):
        case "ping" | "response.created" | "response.in_progress" | "response.queued":
            return Event.PREAMBLE
        case "message_start" | "content_block_stop":
            return Event.OPENING
        case "content_block_start" if payload.content_block == {"type": "text", "text": ""}:
            return Event.OPENING
        case "message_delta":
            stopped = isinstance(payload.delta, dict) and payload.delta.get("stop_reason")
            return Event.FINISH if stopped else Outcome.ABORTED
        case "response.completed" if payload.response and _is_empty(payload.response):
            return Event.DONE
        case "response.completed" | "response.incomplete" | "response.failed":
            return Event.FINISH
        case "message_stop":
            return Event.DONE
    return Event.OUTPUT


def judge_whole(status: int, body: bytes, api: Api) -> Outcome:
    if status == 404 and b"model" in body.lower():
        return Outcome.WRONG_MODEL
    if status == 400 and _TOO_LONG.search(body):
        return Outcome.TOO_LONG
    if status >= 300:
        return _STATUSES.get(status, Outcome.PASSED)
    if api is Api.MESSAGES or api is Api.RESPONSES:
        aborted = _is_empty(_payload(body))
    else:
        choices = b'"abort"' in body and _payload(body).choices
        aborted = bool(choices) and _judge_choices(choices or []) is Outcome.ABORTED
    return Outcome.ABORTED if aborted else Outcome.SERVED


def _payload(data: bytes) -> _Payload:
    try:
        return _decode(data)
    except (ValueError, RecursionError):
        return _Payload()


def _judge_choices(choices: list[_Choice]) -> Event | Outcome:
    if not choices:
        return Event.PREAMBLE
    if reasons := [choice.finish_reason for choice in choices if choice.finish_reason]:
        return Outcome.ABORTED if "abort" in reasons else Event.FINISH
    delta = choices[0].delta
    is_role = isinstance(delta, dict) and delta.get("role") and sum(map(bool, delta.values())) == 1
    return Event.OPENING if is_role else Event.OUTPUT


def _judge_error(payload: _Payload) -> Outcome:
    error = payload.error if isinstance(payload.error, dict) else {"code": payload.code}
    if isinstance(code := error.get("code"), int):
        return _STATUSES.get(code, Outcome.PASSED)
    return _NAMED_ERRORS.get(str(error.get("type")), Outcome.UNCLEAR)


def _is_empty(whole: _Payload) -> bool:
    """Whether a message or a response claims to be complete, and has nothing to show for it."""
    if whole.type == "message":
        return not whole.stop_reason and bytes(whole.content) in (
            b"[]",
            b'[{"type":"text","text":""}]',
        )
    return bool(whole.status == "completed" and bytes(whole.output) == b"[]")


def error_message(body: bytes) -> str | None:
    error = _payload(body).error
    message = error.get("message") if isinstance(error, dict) else error
    return message if isinstance(message, str) else None


def response_id(start: bytes) -> str | None:
    """The id of a Responses API answer: the first in its body or its first event."""
    return match[1].decode() if (match := _RESPONSE_ID.search(start, 0, 1024)) else None


def usage(tail: bytes) -> Usage | None:
    """The token counts at the end of an answer. Decoding all of it could take milliseconds."""
    if (start := tail.rfind(b'"usage":')) < 0:
        return None
    counts, found = dict(_USAGE.findall(tail, start, start + 1024)), Usage()
    if prompt := counts.get(b"prompt") or counts.get(b"input"):
        found.prompt = int(prompt)
        if cached := counts.get(b"cached"):
            found.cached = int(cached)
        elif cached := counts.get(b"cache_read_input"):  # Anthropic's total leaves these out.
            found.cached = int(cached)
            found.prompt += int(cached) + int(counts.get(b"cache_creation_input", 0))
    if output := counts.get(b"completion") or counts.get(b"output"):
        found.output = int(output)
    return found if prompt or output else None

"""Reads what little the proxy needs from answers: event boundaries, errors, usage and ids."""

import re
from enum import Enum, auto
from typing import Any

import msgspec

from lbproxy.core.contract import Outcome, Record

STATUS_FAILURES = {
    429: Outcome.BUSY,
    500: Outcome.ERROR,
    502: Outcome.ERROR,
    503: Outcome.BUSY,
    504: Outcome.ERROR,
}
ABORTED = b'"finish_reason":"abort"'  # vLLM ends its requests so when it stops or goes to sleep.
_ROLE_ONLY = b'"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null'
_EVENT = re.compile(rb".*?(?:\n\n|\n\r\n|\r\r)", re.DOTALL)
_DATA = re.compile(rb"(?:^|[\r\n])data: ?([^\r\n]*)")
_PREAMBLE = re.compile(rb'(?:event: ?|"type": ?")response\.(?:created|in_progress|queued)[\r\n"]')
_FINAL = re.compile(rb"data: ?\[DONE\]|message_stop|response\.(?:completed|incomplete|failed)")
_USAGE = re.compile(rb'"(prompt|completion|input|output|cache\w+)_tokens": ?(\d{1,12})')
_RESPONSE_ID = re.compile(rb'"id": ?"([!#-\[\]-~]{1,256})"')
_MAX_ERROR_BYTES = 1 << 20


class Opening(Enum):
    """What an event before the first output is."""

    COMMENT = auto()
    PREAMBLE = auto()
    ROLE = auto()  # A chat's empty first chunk. The first token follows at once, or an abort.


def last_boundary(data: bytes | bytearray, start: int) -> int:
    """The length of the whole events in `data`, none of which ends before `start`; else 0."""
    return max(
        position + len(ending) if (position := data.rfind(ending, max(0, start - 2))) >= 0 else 0
        for ending in (b"\n\n", b"\n\r\n", b"\r\r")
    )


def first_event(events: bytes) -> bytes:
    if b"\r" not in events:
        return events[: events.find(b"\n\n") + 2] if b"\n\n" in events else events
    return match[0] if (match := _EVENT.match(events)) else events


def classify(event: bytes) -> Opening | Outcome:
    """`SERVED` is output; any other outcome is an error event."""
    if not event.startswith(b"data:") and not _DATA.search(event):
        return Opening.COMMENT if event.lstrip().startswith(b":") else Opening.PREAMBLE
    if b"response." in event and _PREAMBLE.search(event):
        return Opening.PREAMBLE
    if ABORTED in event:
        return Outcome.UNCLEAR
    if _ROLE_ONLY in event:
        return Opening.ROLE
    if (error := _error_in(event)) is None:
        return Outcome.SERVED
    code = error.get("code") if isinstance(error, dict) else None
    return STATUS_FAILURES.get(code, Outcome.PASSED) if isinstance(code, int) else Outcome.UNCLEAR


def judge_whole(status: int, body: bytes) -> Outcome:
    if status >= 300:
        return STATUS_FAILURES.get(status, Outcome.PASSED)
    return Outcome.UNCLEAR if ABORTED in body else Outcome.SERVED


def _error_in(event: bytes) -> Any:
    if b'"error"' not in event or len(event) > _MAX_ERROR_BYTES:
        return None
    payload = _json_object(b"\n".join(_DATA.findall(event)))
    return payload.get("error") or (payload if payload.get("type") == "error" else None)


def final_error(tail: bytes) -> Outcome | None:
    """What the error among a stream's last events stands for, if there is one."""
    if b'"error"' in tail or ABORTED in tail:
        for kind in map(classify, tail.rsplit(b"\n\n", 3)):
            if isinstance(kind, Outcome) and kind is not Outcome.SERVED:
                return kind
    return None


def is_finished(tail: bytes) -> bool:
    return _FINAL.search(tail) is not None


def error_message(body: bytes) -> str | None:
    error = _json_object(body).get("error")
    message = error.get("message") if isinstance(error, dict) else error
    return message if isinstance(message, str) else None


def _json_object(text: bytes) -> dict[str, Any]:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def response_id(start: bytes) -> str | None:
    """The id of a Responses API answer: the first in its body or its first event."""
    return match[1].decode() if (match := _RESPONSE_ID.search(start, 0, 1024)) else None


def note_usage(tail: bytes, record: Record) -> None:
    """Copy token counts from the end of an answer. Decoding all of it could take milliseconds."""
    if (start := tail.rfind(b'"usage":')) < 0:
        return
    counts = dict(_USAGE.findall(tail, start, start + 1024))
    if prompt := counts.get(b"prompt") or counts.get(b"input"):
        record.prompt_tokens = int(prompt)
        if cached := counts.get(b"cached"):
            record.cached_tokens = int(cached)
        elif cached := counts.get(b"cache_read_input"):  # Anthropic's total leaves these out.
            record.cached_tokens = int(cached)
            record.prompt_tokens += int(cached) + int(counts.get(b"cache_creation_input", 0))
    if output := counts.get(b"completion") or counts.get(b"output"):
        record.output_tokens = int(output)

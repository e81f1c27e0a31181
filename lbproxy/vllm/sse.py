"""Server-sent events: where one ends, and what its data is."""

import json
import re
from typing import Any

_EVENT_END = re.compile(rb"(?:\n\n|\n\r\n|\r\r)[\r\n]*")
DATA_LINE = re.compile(rb"(?<![^\r\n])data: ?([^\r\n]*)")
_NAME_LINE = re.compile(rb"\s*event: ?([\w.]{1,64})")
DONE = b"data: [DONE]\n\n"

Json = dict[str, Any]


class EventSplitter:
    """Cuts a stream's bytes into whole events, however they were divided on the way."""

    __slots__ = ("partial",)

    def __init__(self) -> None:
        self.partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that are now whole. Spare blank lines go with the event before."""
        partial = self.partial
        searched = max(0, len(partial) - 2)  # An event's end may have begun in the last piece.
        partial += data
        events, start = [], 0
        for end in [match.end() for match in _EVENT_END.finditer(partial, searched)]:
            events.append(bytes(partial[start:end]))
            start = end
        del partial[:start]
        return events


def name_of(event: bytes) -> str:
    return match[1].decode() if (match := _NAME_LINE.match(event)) else ""


def data_of(event: bytes) -> bytes:
    if event.startswith(b"data: ") and event.find(b"\n") == len(event) - 2:
        return event[6:-2]
    return b"\n".join(DATA_LINE.findall(event))


def encode_event(payload: Json, name: str | None = None) -> bytes:
    name_line = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (name_line, encode_json(payload))


def encode_json(value: Json) -> bytes:
    """Compact, as vLLM writes it. A lone surrogate becomes its JSON escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")

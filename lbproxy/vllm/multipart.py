"""Finds the few fields of an upload that routing needs, without copying its files."""

import re
from collections.abc import Iterator
from typing import Any

_BOUNDARY = re.compile(rb'boundary="?([^";]+)', re.IGNORECASE)
_FIELD = re.compile(rb'(?i)\ncontent-disposition:[^\r\n]{0,64}?[; ]name="?(model|stream)["\r;]')
_MAX_PARTS = 256
_MAX_FIELD_BYTES = 4096


def form_fields(content_type: bytes, body: bytes | bytearray) -> dict[str, Any] | None:
    if _delimiter(content_type, body) is None:
        return None
    found = _fields(content_type, body)
    fields = {name: body[value].decode(errors="replace") for name, value in found}
    return fields | {"stream": fields.get("stream", "").lower() in ("true", "1")}


def with_form_model(content_type: bytes, body: bytes | bytearray, model: str) -> bytes:
    """The form must have that field."""
    value, view = dict(_fields(content_type, body))["model"], memoryview(body)
    return b"".join((view[: value.start], model.encode(), view[value.stop :]))


def _delimiter(content_type: bytes, body: bytes | bytearray) -> bytes | None:
    boundary = _BOUNDARY.search(content_type)
    opening = boundary and b"--" + boundary[1].strip()
    return b"\r\n" + opening if opening and opening in body else None


def _fields(content_type: bytes, body: bytes | bytearray) -> Iterator[tuple[str, slice]]:
    """Yield the name of each field that matters, and where its value is."""
    if (delimiter := _delimiter(content_type, body)) is None:
        return
    start = body.find(delimiter[2:])
    for _ in range(_MAX_PARTS):
        if (end := body.find(delimiter, start + 1)) < 0:
            break
        if end - start <= _MAX_FIELD_BYTES:
            head, _blank, value = body[start:end].partition(b"\r\n\r\n")
            if field := _FIELD.search(head + b"\r"):
                yield field[1].decode().lower(), slice(end - len(value), end)
        start = end

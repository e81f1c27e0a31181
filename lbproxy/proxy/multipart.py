"""Finds the few fields of an upload that routing needs, without copying its files."""

import re
from typing import Any

_BOUNDARY = re.compile(rb'boundary="?([^";]+)', re.IGNORECASE)
_FIELD = re.compile(rb'(?i)\ncontent-disposition:[^\r\n]{0,64}?[; ]name="?(model|stream)["\r;]')
_MAX_PARTS = 256
_MAX_FIELD_BYTES = 4096


def form_fields(content_type: bytes, body: bytes | bytearray) -> dict[str, Any] | None:
    if (boundary := _BOUNDARY.search(content_type)) is None:
        return None
    delimiter = b"\r\n--" + boundary[1].strip()
    fields: dict[str, Any] = {}
    start = body.find(delimiter[2:])
    if start < 0:
        return None
    for _ in range(_MAX_PARTS):
        if (end := body.find(delimiter, start + 1)) < 0:
            break
        if end - start <= _MAX_FIELD_BYTES:
            head, _blank, value = body[start:end].partition(b"\r\n\r\n")
            if field := _FIELD.search(head + b"\r"):
                fields[field[1].decode().lower()] = value.decode(errors="replace")
        start = end
    fields["stream"] = fields.get("stream", "").lower() in ("true", "1")
    return fields

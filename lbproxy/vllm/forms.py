"""Reads and sets the few fields of an upload that the proxy needs, with the parser that vLLM uses.

vLLM may run another version of that parser. Versions disagree about malformed forms, so we read
only those that leave no room for doubt.
"""

import asyncio
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from python_multipart.multipart import MultipartParser, parse_options_header

from lbproxy.errors import ProxyError
from lbproxy.vllm.values import is_true

MAX_PARTS = 256  # vLLM's forms have about 25 fields. Each part costs us Python calls.
_MAX_FIELD_BYTES = 4096
_SLICE_BYTES = 32 << 10  # The parser takes the blanks in a part's headers one by one.
_FIELDS = ("model", "stream", "stream_include_usage", "n", "max_completion_tokens", "vllm_xargs")
_PART = b'--%b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
_EXTENDED_NAME = re.compile(rb"(?i)(?<!file)name\s*\*")  # Only old versions obey `name*=`.

logging.getLogger("python_multipart").setLevel(logging.ERROR)  # It warns of each bad form.


class Form(dict[str, Any]):
    """Some of an upload's fields. Of two with one name it has the last, as vLLM does."""

    model_span: slice
    """Where the value of `model` is in the body, if the form has that field."""
    boundary: bytes
    tail_bytes: int
    """From the delimiter that closes the form to the end of the body."""


async def decode_form(content_type: bytes, body: bytes | bytearray) -> Form | None:
    """Return None if the body is no form, or if vLLM might read it differently."""
    kind, options = parse_options_header(content_type)
    if kind != b"multipart/form-data" or not (boundary := options.get(b"boundary")):
        return None
    delimiter = re.compile(re.escape(b"--" + boundary))
    delimiters: list[int] = []
    try:
        parts = _Parts(boundary)
        for start in range(0, len(body), _SLICE_BYTES):
            found = delimiter.finditer(body, start, start + _SLICE_BYTES + len(boundary) + 1)
            delimiters += (match.start() for match in found)
            if len(delimiters) > MAX_PARTS + 1:
                return None
            parts.parser.write(bytes(body[start : start + _SLICE_BYTES]))
            await asyncio.sleep(0)
        # Where the boundary stands and parts nothing, another version might see a part.
        is_sound = parts.is_complete and len(delimiters) == parts.count + 1
        if not is_sound:
            return None
        form = _form(parts.values, delimiters)
        form.boundary, form.tail_bytes = boundary, len(body) - delimiters[-1]
        return form
    except (ValueError, RecursionError):  # The parser's errors are ValueErrors.
        return None


def set_form_fields(body: bytes | bytearray, form: Form, changes: Mapping[str, Any]) -> bytes:
    """Return the body with its `model` replaced, and with flags added at its end.

    Any other change is meant for a route that takes JSON, and raises a 400.
    """
    view, end = memoryview(body), len(body) - form.tail_bytes
    pieces: list[bytes | memoryview] = [view[:end]]
    for name, value in changes.items():
        if name == "model":
            span, model = form.model_span, value.encode()
            pieces[:1] = [view[: span.start], model, view[span.stop : end]]
            form.model_span = slice(span.start, span.start + len(model))
        elif isinstance(value, bool):
            pieces.append(_PART % (form.boundary, name.encode(), b"true" if value else b"false"))
        else:
            raise ProxyError(400, "bad_body", "The body must be a JSON object, not a form.")
    form.update(changes)
    return b"".join((*pieces, view[end:]))


def _form(values: dict[str, tuple[int, bytearray]], delimiters: list[int]) -> Form:
    form = Form({name: value.decode() for name, (_, value) in values.items()})
    form["stream"] = is_true(form.get("stream"))
    if form.get("vllm_xargs"):
        form["vllm_xargs"] = json.loads(form["vllm_xargs"])
    if "model" in values:
        number, value = values["model"]
        end = delimiters[number] - len(b"\r\n")
        form.model_span = slice(end - len(value), end)
    return form


class _Parts:
    """Collects the wanted fields from the parser's callbacks. Files are not kept."""

    def __init__(self, boundary: bytes) -> None:
        self.count, self.is_complete = 0, False
        self.values: dict[str, tuple[int, bytearray]] = {}
        """For each wanted field: the number of its part, from 1, and its value."""
        self._headers: list[tuple[bytearray, bytearray]] = []
        self._value: bytearray | None = None
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_begin": lambda: self._headers.append((bytearray(), bytearray())),
                "on_header_field": lambda data, a, b: self._headers[-1][0].extend(data[a:b]),
                "on_header_value": lambda data, a, b: self._headers[-1][1].extend(data[a:b]),
                "on_headers_finished": self._begin_value,
                "on_part_data": self._add_to_value,
                "on_end": self._end,
            },
        )

    def _begin_value(self) -> None:
        headers, self._headers, self._value = self._headers, [], None
        self.count += 1
        found = [bytes(value) for name, value in headers if name.lower() == b"content-disposition"]
        if len(found) != 1 or _EXTENDED_NAME.search(found[0]):
            raise ValueError("a part has no one name")
        options = parse_options_header(found[0])[1]
        if (name := options.get(b"name", b"").decode("latin-1")) in _FIELDS:
            if b"filename" in options:
                raise ValueError(f"{name} is a file")
            self._value = bytearray()
            self.values[name] = (self.count, self._value)

    def _add_to_value(self, data: bytes, start: int, end: int) -> None:
        if self._value is not None:
            self._value += data[start:end]
            if len(self._value) > _MAX_FIELD_BYTES:
                raise ValueError("a field is too long")

    def _end(self) -> None:
        self.is_complete = True

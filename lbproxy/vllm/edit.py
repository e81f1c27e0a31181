"""Changes top-level fields of a JSON body, without decoding the rest."""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from functools import cache
from itertools import islice
from typing import Any

import msgspec

from lbproxy.errors import ProxyError
from lbproxy.vllm.decode import PartialFields, without_bom
from lbproxy.vllm.forms import Form, set_form_fields

_MAX_SPLICED_BYTES = 1 << 20  # Checking a splice reads the whole body, and stops the event loop.
_TRIES = 3  # The name may also stand in a nested object.
_SCALAR = rb'("(?:[^"\\]|\\.){0,4096}+"|[-+.\w]{1,64}+)'
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\{\s*+(\}?)")
_encode = json.JSONEncoder(separators=(",", ":")).encode  # msgspec refuses lone surrogates.
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def set_fields(
    body: bytes | bytearray, fields: dict[str, Any], changes: Mapping[str, Any]
) -> bytes | bytearray:
    """Make the same changes to a body and to its decoded `fields`, and return the new body.

    Fields that the body lacks cost one copy together. Raises a 400 as `with_field` does.
    A form takes only a model and flags.
    """
    if isinstance(fields, Form):
        return set_form_fields(body, fields, changes)
    added = {}
    for name, value in changes.items():
        if name not in fields or isinstance(fields, PartialFields):
            added[name] = value
        elif isinstance(value, (str, int)):
            body = with_field(body, name, value)
        else:
            try:
                body = with_fields(body, {name: value})
            except ValueError:
                added[name] = value
    fields.update(changes)
    return _with_last(body, added) if added else body


def with_fields(
    body: bytes | bytearray, changes: Mapping[str, Any], without: Collection[str] = ()
) -> bytes:
    """Set and remove fields. Other values keep their bytes. Raises ValueError for unsound JSON."""
    try:
        raw = _split(without_bom(body))
    except RecursionError:
        raise ValueError("the body is nested too deeply") from None
    kept = {name: value for name, value in raw.items() if name not in without}
    return msgspec.json.encode({**kept, **changes})


def with_field(body: bytes | bytearray, name: str, value: str | int) -> bytes:
    """Set one field, and change no other byte. Raises a 400 if the body is no object in UTF-8."""
    pattern, read = _field(name)
    new, view = json.dumps(value).encode(), memoryview(body)

    def has_value(edited: bytes | bytearray) -> bool:
        found = read(without_bom(edited)).value
        return type(found) is type(value) and bool(found == value)  # To Python, 1 is True.

    if len(body) <= _MAX_SPLICED_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            if has_value(body):
                return bytes(body)
            for match in islice(pattern.finditer(body), _TRIES):
                edited = b"".join((view[: match.start(1)], new, view[match.end(1) :]))
                if has_value(edited):
                    return edited
    return _with_last(body, {name: value})


def _with_last(body: bytes | bytearray, added: Mapping[str, Any]) -> bytes:
    """Add fields at the end. Of two with one name, vLLM takes the last."""
    opening, end = _OPENING.match(body), body.rfind(b"}")
    if opening is None or end < 0 or b"\0" in body[:2]:
        raise ProxyError(400, "bad_body", "The body must be a JSON object in UTF-8.")
    members = _encode(added).encode()[1:-1]
    view = memoryview(body)
    return b"".join((view[:end], b"" if opening[1] else b",", members, view[end:]))


@cache
def _field(name: str) -> tuple[re.Pattern[bytes], Callable[[memoryview], Any]]:
    """A pattern for the field with a plain value, and a decoder of that field alone."""
    only = msgspec.defstruct("Field", [("value", Any, None)], rename={"value": name})
    pattern = re.compile(rb'"%b"\s*+:\s*+%b' % (name.encode(), _SCALAR))
    return pattern, msgspec.json.Decoder(only).decode

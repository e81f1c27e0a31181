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

_MAX_SPLICED_BYTES = 8 << 20  # Checking a splice reads the whole body, and holds the event loop.
_TRIES = 3  # The name may also stand in a nested object.
_SCALAR = rb'("(?:[^"\\]|\\.){0,4096}+"|[-+.\w]{1,64}+)'
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\{\s*+(\}?)")
_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def with_fields(
    body: bytes | bytearray, changes: Mapping[str, Any], without: Collection[str] = ()
) -> bytes:
    """Set and remove fields. Other values keep their bytes. Raises ValueError for unsound JSON."""
    try:
        kept = {name: value for name, value in _split(body).items() if name not in without}
    except RecursionError:
        raise ValueError("the body is nested too deeply") from None
    return msgspec.json.encode({**kept, **changes})


def with_field(body: bytes | bytearray, name: str, value: str | int) -> bytes:
    """Set one field, and change no other byte. Raises a 400 if the body is no object in UTF-8."""
    pattern, read = _field(name)
    new, view = json.dumps(value).encode(), memoryview(body)
    if len(body) <= _MAX_SPLICED_BYTES:
        with contextlib.suppress(ValueError, RecursionError):
            if read(body).value == value:
                return bytes(body)
            for match in islice(pattern.finditer(body), _TRIES):
                edited = b"".join((view[: match.start(1)], new, view[match.end(1) :]))
                if read(edited).value == value:
                    return edited
    opening, end = _OPENING.match(body), body.rfind(b"}")
    if opening is None or end < 0 or b"\0" in body[:2]:
        raise ProxyError(400, "bad_body", "The body must be a JSON object.")
    # Of two fields with one name, vLLM takes the last.
    field = b'%b"%b":%b' % (b"" if opening[1] else b",", name.encode(), new)
    return b"".join((view[:end], field, view[end:]))


@cache
def _field(name: str) -> tuple[re.Pattern[bytes], Callable[[bytes | bytearray], Any]]:
    only = msgspec.defstruct("Field", [("value", Any, None)], rename={"value": name})
    pattern = re.compile(rb'"%b"\s*+:\s*+%b' % (name.encode(), _SCALAR))
    return pattern, msgspec.json.Decoder(only).decode

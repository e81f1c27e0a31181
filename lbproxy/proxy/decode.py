"""Decodes a JSON request body in bounded time, since decoding holds the event loop.

The time depends on the number of values far more than on the bytes: 64 MiB of `[],` would take
seconds. An ordinary body is decoded whole. Of a huge or dense one we read the top level and the
start of each long field, which is all that placement needs.
"""

import json
import random
from typing import Any

import msgspec
import pydantic_core

_ALWAYS_WHOLE_BYTES = 512 << 10
_WHOLE_BYTES = 8 << 20
_WHOLE_VALUES = 80_000
_OUTLINE_VALUES = 12_000_000
_OUTLINE_FIELD_BYTES = 256 << 10
_OUTLINE_FIELDS = (
    *("model", "stream", "priority", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("cache_salt", "prompt_cache_key", "previous_response_id"),
    *("system", "instructions", "tools", "messages", "input", "prompt", "token_ids"),
)

_decode = msgspec.json.Decoder().decode
_decode_outline = msgspec.json.Decoder(
    msgspec.defstruct("Outline", [(name, msgspec.Raw, msgspec.Raw()) for name in _OUTLINE_FIELDS])
).decode


def decode_object(body: bytes) -> dict[str, Any] | None:
    """Return the body's fields, or None if it is no JSON object or too dense to read."""
    try:
        if len(body) <= _ALWAYS_WHOLE_BYTES:
            return _whole(body)
        values = _estimate_values(body)
        if values <= _WHOLE_VALUES and len(body) <= _WHOLE_BYTES:
            return _whole(body)
        return _outline(body) if values <= _OUTLINE_VALUES else None
    except (ValueError, RecursionError):
        return None


def _whole(body: bytes) -> dict[str, Any] | None:
    try:
        value = _decode(body)
    except ValueError:
        value = json.loads(body)  # Like vLLM, it accepts NaN and lone surrogates.
    return value if isinstance(value, dict) else None


def _estimate_values(body: bytes) -> int:
    # An exact count costs as much as the decoding. The stride is a random prime, so that no
    # regular body can keep its punctuation between the samples.
    stride = random.choice((101, 103, 107, 109, 113, 127, 131, 137))
    sample = body[random.randrange(stride) :: stride]
    return stride * (sample.count(b",") + sample.count(b"[") + sample.count(b"{"))


def _outline(body: bytes) -> dict[str, Any]:
    outline, fields, budget = _decode_outline(body), {}, 2 * _OUTLINE_FIELD_BYTES
    for name in _OUTLINE_FIELDS:
        if start := bytes(memoryview(getattr(outline, name))[: min(budget, _OUTLINE_FIELD_BYTES)]):
            budget -= len(start)
            try:
                fields[name] = pydantic_core.from_json(start, allow_partial="trailing-strings")
            except ValueError:
                continue
    return fields

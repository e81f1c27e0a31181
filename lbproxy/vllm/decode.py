"""Decodes a JSON request body in bounded time, since decoding holds the event loop.

The time depends on the values far more than on the bytes: 64 MiB of `[],` would take seconds. So a
large body is measured first, a slice at a time. Unless it is huge or dense it is decoded whole.
Otherwise we read its top level and the start of each long field, which placement can go by.
"""

import asyncio
import json
import weakref
from typing import Any

import msgspec
import pydantic_core

_SLICE_BYTES = 256 << 10  # A body of one slice is quick to decode, whatever it holds.
_WHOLE_BYTES = 24 << 20
_WHOLE_SYNTAX_BYTES = 1 << 20  # Outside strings.
_SURROGATES = 200_000  # A lone one is a hundred times as slow to hash as a letter.
_OUTLINE_SYNTAX_BYTES = 24 << 20
_DENSE_FIELD_BYTES = 256 << 10
_LONG_FIELD_BYTES = 8 << 20
_OUTLINE_FIELDS = (
    *("model", "stream", "priority", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("cache_salt", "chat_template", "chat_template_kwargs", "reasoning_effort"),
    *("prompt_cache_key", "previous_response_id", "system", "instructions", "tools", "documents"),
    *("messages", "input", "prompt", "token_ids", "query", "text_1", "texts"),
)
_WHOLE_FIELDS = ("kv_transfer_params", "vllm_xargs", "sampling_params")  # A part could hide harm.
_PLAIN_BYTES = bytes(byte for byte in range(256) if byte not in b'",:[]{}\\0123456789')
_FEW_MARKS = min(_WHOLE_SYNTAX_BYTES // len(b",-Infinity"), _SURROGATES)  # The longest word value.
_ODD_VALUES = ((b"NaN", b"1e0"), (b"Infinity", b"10000000"), (b"\\ud", b"\\u1"), (b"\\uD", b"\\u1"))

_decode = msgspec.json.Decoder().decode
_decode_outline = msgspec.json.Decoder(
    msgspec.defstruct(
        "Outline",
        [(name, msgspec.Raw, msgspec.Raw()) for name in (*_OUTLINE_FIELDS, *_WHOLE_FIELDS)],
    )
).decode
_turns: weakref.WeakKeyDictionary[object, asyncio.Lock] = weakref.WeakKeyDictionary()


class Outline(dict[str, Any]):
    """Some of a body's fields, which may be cut short."""


async def decode_object(body: bytes | bytearray) -> dict[str, Any] | None:
    """Return the body's fields, or None if it is no JSON object or too dense to read."""
    try:
        if len(body) <= 2 * _SLICE_BYTES:
            return _whole(body)
        async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            return await _decode_large(body)
    except (ValueError, RecursionError):
        return None


def syntax_fault(body: bytes | bytearray) -> str:
    """What is wrong and where, to follow a message; nothing if the start of the body is sound."""
    try:
        pydantic_core.from_json(
            body[: 2 * _SLICE_BYTES], allow_partial=len(body) > 2 * _SLICE_BYTES
        )
    except ValueError as error:
        return f": {error}"
    return ""


async def _decode_large(body: bytes | bytearray) -> dict[str, Any] | None:
    if len(body) <= _WHOLE_BYTES and await _is_mostly_words(body):
        return _whole(body)
    syntax, surrogates = await _measure(body)
    if syntax <= _WHOLE_SYNTAX_BYTES and len(body) <= _WHOLE_BYTES and surrogates <= _SURROGATES:
        return _whole(body)
    if syntax > _OUTLINE_SYNTAX_BYTES:
        return None
    field_bytes = _LONG_FIELD_BYTES if syntax <= _WHOLE_SYNTAX_BYTES else _DENSE_FIELD_BYTES
    try:
        return _outline(body, field_bytes)
    except msgspec.DecodeError:
        await asyncio.sleep(0)
        return _outline(await _made_strict(body), field_bytes)


def _whole(body: bytes | bytearray) -> dict[str, Any] | None:
    try:
        value = _decode(body)
    except ValueError:
        value = json.loads(body)  # Like vLLM, it accepts NaN and lone surrogates.
    return value if isinstance(value, dict) else None


async def _is_mostly_words(body: bytes | bytearray) -> bool:
    """True only if `_measure`, which takes seven passes, would find it within the limits."""
    marks = 0
    for start in range(0, len(body), _SLICE_BYTES):
        marks += len(bytes(body[start : start + _SLICE_BYTES]).translate(None, _PLAIN_BYTES))
        if marks > _FEW_MARKS:
            return False
        await asyncio.sleep(0)
    return True


async def _measure(body: bytes | bytearray) -> tuple[int, int]:
    """Count the bytes outside strings, but for white space; and the escaped surrogates."""
    syntax, surrogates, in_string, escape = 0, 0, False, b""
    for start in range(0, len(body), _SLICE_BYTES):
        piece = escape + body[start : start + _SLICE_BYTES]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            surrogates += piece.count(b"\\ud") + piece.count(b"\\uD")
        escape, parts = b"\\" * piece.endswith(b"\\"), piece.split(b'"')
        syntax += len(b"".join(parts[in_string::2]).translate(None, b" \t\r\n")) + len(parts) // 2
        in_string ^= len(parts) % 2 == 0
        await asyncio.sleep(0)
    return syntax, surrogates


async def _made_strict(body: bytes | bytearray) -> bytearray:
    """A copy that msgspec accepts, at the price of some odd values and every escaped emoji."""
    copy = bytearray(body)
    for start in range(0, len(copy), _SLICE_BYTES):
        part = slice(start, start + _SLICE_BYTES + len(b"Infinity"))
        for odd, plain in _ODD_VALUES:
            copy[part] = copy[part].replace(odd, plain)
        await asyncio.sleep(0)
    return copy


def _outline(body: bytes | bytearray, field_bytes: int) -> dict[str, Any]:
    outline, fields, budget = _decode_outline(body), Outline(), 2 * field_bytes
    for name in _WHOLE_FIELDS:
        if len(raw := getattr(outline, name)) > _DENSE_FIELD_BYTES:
            raise ValueError(f"{name} is too long to read")
        if raw:
            fields[name] = _decode(raw)
    for name in _OUTLINE_FIELDS:
        if start := bytes(memoryview(getattr(outline, name))[: min(budget, field_bytes)]):
            budget -= len(start)
            try:
                fields[name] = pydantic_core.from_json(start, allow_partial="trailing-strings")
            except ValueError:
                continue
    return fields

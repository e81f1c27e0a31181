"""Decodes a request's body without stopping the event loop for long.

Decoding is one call that nothing can interrupt, and its time depends on the values far more than
on the bytes: 64 MiB of `[],` would take seconds. So a large body is first measured, in slices.

    Its measured cost    What we decode
    Low                  all of it, with the result that vLLM's `json.loads` would give
    High                 `PartialFields`: the options whole, and the start of each prompt field
    Beyond any prompt    nothing
"""

import asyncio
import json
import weakref
from codecs import BOM_UTF8
from dataclasses import dataclass
from typing import Any

import msgspec
import pydantic_core

from lbproxy.vllm.forms import decode_form

SLICE_BYTES = 256 << 10
_SMALL_BYTES = 512 << 10  # Not measured: at its densest, such a body takes about 30 ms.
_MAX_DECODE_NS = 40e6
_MAX_SKIM_NS = 100e6
_PYTHON_SLOWDOWN = 4  # Of `json.loads` against msgspec, at the most.
_MIN_MEDIA_BYTES = 4096  # A string this long without a space is taken for base64.

_OPTION_FIELDS = (
    *("model", "stream", "stream_options", "priority", "cache_salt", "prompt_cache_key"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "best_of"),
    *("request_id", "previous_response_id", "store", "background", "return_token_ids"),
    *("include_reasoning", "echo", "stream_interval"),
    *("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "sampling_params"),
)
_PROMPT_FIELDS = (
    *("chat_template", "chat_template_kwargs", "reasoning_effort", "system", "instructions"),
    *("tools", "documents", "messages", "input", "prompt", "token_ids", "query", "text_1", "texts"),
)
# How much of a costly body we decode: of all its options, and of one prompt field.
_OPTIONS_BYTES = _DENSE_FIELD_BYTES = 256 << 10
_LONG_FIELD_BYTES = 4 << 20
_DENSE_BYTES = 1 << 20  # Outside strings.
_ODD_VALUES = ((b"NaN", b"1e0"), (b"Infinity", b"10000000"), (b"\\ud", b"\\u1"), (b"\\uD", b"\\u1"))

_decode = msgspec.json.Decoder().decode
_skim = msgspec.json.Decoder(
    msgspec.defstruct(
        "Skimmed",
        [(name, msgspec.Raw, msgspec.Raw()) for name in (*_OPTION_FIELDS, *_PROMPT_FIELDS)],
    )
).decode
_turns: weakref.WeakKeyDictionary[object, asyncio.Lock] = weakref.WeakKeyDictionary()


@dataclass(slots=True)
class Census:
    """What a JSON body is made of."""

    size: int = 0
    wide: int = 0
    """Bytes of the slices that are not all ASCII."""
    escapes: int = 0
    surrogates: int = 0
    syntax: int = 0
    """Bytes outside strings, white space included."""
    values: int = 0
    containers: int = 0
    """Arrays, objects and the objects' keys."""
    media: int = 0
    """Bytes of the strings that look like base64."""

    # The weights are rough nanoseconds. benchmarks/pauses.py shows the pauses that they allow.
    def decode_ns(self) -> float:
        """To decode and hash it all. A lone surrogate is slow to hash."""
        text = 1.2 * self.size + 3 * self.wide + 8 * self.escapes + 150 * self.surrogates
        return text + 10 * self.syntax + 60 * self.values + 300 * self.containers

    def skim_ns(self) -> float:
        """To find the top-level fields."""
        return self.size + 7 * self.escapes + 3 * self.syntax


class PartialFields(dict[str, Any]):
    """The fields of a body that is too costly to decode. Prompt fields may be cut short."""

    census: Census
    shares_read: dict[str, float]
    """For each prompt field, how much of it is here."""
    is_exact = True
    """False if values that only Python reads, such as NaN, had to be replaced first."""


async def decode_body(content_type: str, body: bytes | bytearray) -> dict[str, Any] | None:
    """Return the fields of a form or of a JSON object, or None if we cannot read them."""
    if content_type[:10].lower() == "multipart/":
        return await decode_form(content_type.encode("utf-8", "surrogateescape"), body)
    return await decode_object(body) if body else None


async def decode_object(body: bytes | bytearray) -> dict[str, Any] | None:
    """Return the body's fields, or None if it is no JSON object or too costly to read."""
    try:
        if len(body) > _SMALL_BYTES:
            # One at a time, or the long steps of several would fall in one turn of the loop.
            async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                value = await _decode_large(body)
                await asyncio.sleep(0)  # The caller's hashing is a long step too.
        else:
            try:
                value = _decode(body)
            except ValueError:
                value = json.loads(body)  # It also takes NaN, lone surrogates and UTF-16.
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def syntax_fault(body: bytes | bytearray) -> str:
    """What is wrong and where, to follow a message; nothing if the start of the body is sound."""
    start = body[:_SMALL_BYTES].removeprefix(BOM_UTF8)
    try:
        pydantic_core.from_json(start, allow_partial=len(body) > _SMALL_BYTES)
    except ValueError as error:
        return f": {error}"
    return ""


def without_bom(body: bytes | bytearray) -> memoryview:
    """vLLM skips a byte order mark, which msgspec refuses."""
    return memoryview(body)[len(BOM_UTF8) * body.startswith(BOM_UTF8) :]


async def _decode_large(body: bytes | bytearray) -> Any:
    census = await _take_census(body)
    if census.decode_ns() <= _MAX_DECODE_NS:
        try:
            return _decode(without_bom(body))
        except ValueError:
            await asyncio.sleep(0)
        if census.decode_ns() * _PYTHON_SLOWDOWN <= _MAX_DECODE_NS:
            return json.loads(body)
    if census.skim_ns() > _MAX_SKIM_NS:
        return None
    try:
        skimmed, is_exact = _skim(without_bom(body)), True
    except msgspec.DecodeError:
        skimmed, is_exact = _skim(without_bom(await _made_strict(body))), False
    fields = await _read_partly(skimmed, census)
    fields.is_exact = is_exact
    return fields


async def _take_census(body: bytes | bytearray) -> Census:
    census, in_string, open_escape = Census(len(body)), False, b""
    for start in range(0, len(body), SLICE_BYTES):
        piece = open_escape + body[start : start + SLICE_BYTES]
        census.wide += 0 if piece.isascii() else len(piece)
        if b"\\" in piece:
            census.escapes += piece.count(b"\\")
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            census.surrogates += piece.count(b"\\ud") + piece.count(b"\\uD")
        open_escape, parts = b"\\" * piece.endswith(b"\\"), piece.split(b'"')
        syntax, strings = b"".join(parts[in_string::2]), parts[not in_string :: 2]
        census.syntax += len(syntax) + len(strings)
        census.values += syntax.count(b",")
        census.containers += len(syntax) - len(syntax.translate(None, b"[{:"))
        long_strings = (each for each in strings if len(each) >= _MIN_MEDIA_BYTES)
        census.media += sum(len(s) for s in long_strings if s.isascii() and b" " not in s)
        in_string ^= len(parts) % 2 == 0
        await asyncio.sleep(0)
    return census


async def _made_strict(body: bytes | bytearray) -> bytearray:
    """A copy that msgspec accepts, at the price of some odd values and every escaped emoji."""
    copy = bytearray()
    for start in range(0, len(body), SLICE_BYTES):
        await asyncio.sleep(0)
        copy += body[start : start + SLICE_BYTES]
        part = slice(max(0, start - len(b"Infinity")), None)
        for odd, plain in _ODD_VALUES:
            copy[part] = copy[part].replace(odd, plain)
    return copy


async def _read_partly(skimmed: Any, census: Census) -> PartialFields:
    options = {name: raw for name in _OPTION_FIELDS if (raw := getattr(skimmed, name))}
    if sum(map(len, options.values())) > _OPTIONS_BYTES:
        raise ValueError("the options are too long to read")
    await asyncio.sleep(0)
    fields = PartialFields({name: _decode(raw) for name, raw in options.items()})
    fields.census, fields.shares_read = census, {}
    is_dense = census.syntax > _DENSE_BYTES or census.containers > _DENSE_FIELD_BYTES // 3
    field_bytes = _DENSE_FIELD_BYTES if is_dense else _LONG_FIELD_BYTES
    budget = 2 * field_bytes
    for name in _PROMPT_FIELDS:
        raw = memoryview(getattr(skimmed, name))
        if start := bytes(raw[: min(budget, field_bytes)]):
            await asyncio.sleep(0)
            budget -= len(start)
            try:
                fields[name] = pydantic_core.from_json(start, allow_partial="trailing-strings")
            except ValueError:
                continue
            fields.shares_read[name] = len(start) / len(raw)
    return fields

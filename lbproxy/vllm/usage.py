"""Token counts: as vLLM's routes report them, and estimated for an answer that has none."""

import json
import re
from typing import Annotated

import msgspec

from lbproxy.vllm.prompt_hash import BYTES_PER_TOKEN

_Count = Annotated[int, msgspec.Meta(ge=0, lt=10**12)] | None
_USAGE_KEY = re.compile(rb'"(?:usage|billed_units)": ?(?=\{)')  # In a text, quotes are escaped.
_MAX_USAGE_BYTES = 4096


class Usage(msgspec.Struct, gc=False, array_like=True):
    """What a request used, as far as its answer reports it."""

    prompt: int | None = None
    cached: int | None = None
    output: int | None = None
    audio_seconds: float | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    """The part of a prompt that was cached."""

    cached_tokens: _Count = None


class _Reported(msgspec.Struct, gc=False):
    """A `usage` object, in the spelling of any route."""

    prompt_tokens: _Count = None
    completion_tokens: _Count = None
    total_tokens: _Count = None
    prompt_tokens_details: _PromptDetails | None = None
    input_tokens: _Count = None
    output_tokens: _Count = None
    input_tokens_details: _PromptDetails | None = None
    cache_read_input_tokens: _Count = None
    cache_creation_input_tokens: _Count = None
    seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None


_decode = msgspec.json.Decoder(_Reported).decode


def read_usage(usage_json: msgspec.Raw | str) -> Usage | None:
    try:
        counts = _decode(usage_json)
    except (ValueError, RecursionError):
        return None
    prompt, cached, output = counts.prompt_tokens, None, counts.completion_tokens
    if counts.input_tokens is not None:  # Anthropic's count leaves out what the cache took part in.
        cached = counts.cache_read_input_tokens
        prompt = counts.input_tokens + (cached or 0) + (counts.cache_creation_input_tokens or 0)
    if details := counts.prompt_tokens_details or counts.input_tokens_details:
        cached = details.cached_tokens
    if output is None:
        output = counts.output_tokens
    if prompt is None and output is None:
        prompt = counts.total_tokens  # Reranking gives only this.
        if prompt is None and counts.seconds is None:
            return None
    return Usage(prompt, cached, output, counts.seconds)


class UsageScanner:
    """Finds the last `usage` in a body that is too large to keep, as its pieces go by."""

    def __init__(self) -> None:
        self.usage: Usage | None = None
        self._tail = b""

    def feed(self, piece: bytes) -> None:
        window = self._tail + piece
        self._tail = window[-_MAX_USAGE_BYTES:]
        if starts := [match.end() for match in _USAGE_KEY.finditer(window)]:
            text = window[starts[-1] : starts[-1] + _MAX_USAGE_BYTES].decode(errors="replace")
            try:
                _, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError):
                return  # Its end may be in the next piece.
            self.usage = read_usage(text[:end])


def estimate_tokens(events: int, text_bytes: int) -> int:
    """An event usually has one token. Events that are far longer than that go by their text."""
    by_text = text_bytes // BYTES_PER_TOKEN
    return by_text if by_text > 1.5 * events else events

"""Estimates the tokens that a request will take, from all of its input and all of its sequences.

Placement has its own count, which reads only what it hashes. This one is for limits and bills, so
no field, order or padding may make it smaller.
"""

from typing import Any

import msgspec

from lbproxy.vllm.decode import Outline
from lbproxy.vllm.forms import Form

BYTES_PER_TOKEN = 4
MESSAGE_TOKENS = 4  # What a chat template puts around a message, apart from its role.
MEDIA_TOKENS = 512
ASSUMED_OUTPUT_TOKENS = 256
MAX_OUTPUT_TOKENS = 4096  # Agents ask for 32,000 and use hundreds. The rest is settled at the end.
_MEDIA_BYTES_PER_TOKEN = (
    1024  # For media that we cannot count: 16 kHz audio, at 30 tokens a second.
)
_EMBEDS_BYTES_PER_TOKEN = 4096  # Base64 of a half-precision vector of 1,536 numbers.
_MAX_SEQUENCES = 1 << 20
_MAX_ITEMS = 20_000  # Counting more one by one would stop the event loop for too long.

_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")
_OUTPUT_LIMITS = {
    "/v1/chat/completions": _CHAT_LIMITS,
    "/v1/chat/completions/batch": _CHAT_LIMITS,
    "/v1/completions": ("max_tokens",),
    "/v1/messages": ("max_tokens",),
    "/v1/responses": ("max_output_tokens",),
    "/inference/v1/generate": ("max_tokens",),
    "/v1/audio/transcriptions": ("max_completion_tokens",),
    "/v1/audio/translations": ("max_completion_tokens",),
}
"""The routes that generate, each with the fields in which vLLM looks for its limit, in order."""

_INPUT_FIELDS = frozenset(
    (
        *("messages", "input", "prompt", "token_ids", "content_parts", "previous_input_messages"),
        *("texts", "inputs", "data", "documents", "items", "text_2", "data_2"),
    )
)
_QUERY_FIELDS = frozenset(("query", "queries", "text_1", "data_1"))
_DOCUMENT_FIELDS = ("documents", "items", "text_2", "data_2")
_TEMPLATE_FIELDS = frozenset(
    (
        *("system", "instructions", "instruction", "suffix", "tools", "response_format"),
        *("chat_template", "chat_template_kwargs"),
    )
)
"""These are rendered into each of the request's prompts."""
_MEDIA_KEYS = frozenset(
    (
        *("image_url", "audio_url", "video_url", "input_audio", "file", "file_data", "source"),
        *("image_embeds", "audio_embeds", "video_embeds"),
    )
)
_UNRENDERED_KEYS = frozenset(("type", "cache_control", "signature", "encrypted_content"))


class Charge(msgspec.Struct, gc=False, array_like=True):
    """What a request is expected to take. Its tenant pays that on entry, and settles at the end."""

    tenant: str
    input: int = 0
    output: int = 0
    """Of all its sequences together."""
    sequences: int = 0
    """The answers that it generates. Pooling and tokenizing have none."""
    max_output: int | None = None
    """The caller's limit for one sequence."""
    background: bool = False
    """The backend goes on with it when its connection has closed."""
    hides_output: bool = False
    """It asks that its stream leave out or delay tokens, so the text sent may be far too little."""
    follows: str | None = None
    """The stored response whose tokens come before its input."""

    @property
    def tokens(self) -> int:
        return self.input + self.output


def estimate(tenant: str, route: str, fields: dict[str, Any], body_bytes: int) -> Charge:
    """The charge for a request that gives the engine work. `route` is its label."""
    prompts = _count_prompts(fields)
    charge = Charge(tenant, max(1, _input_tokens(fields, prompts, body_bytes)))
    if route == "/v1/responses":
        charge.background = fields.get("background") is True
        if isinstance(previous := fields.get("previous_response_id"), str):
            charge.follows = previous[:256].encode(errors="replace").decode()
    options = fields.get("sampling_params") if route == "/inference/v1/generate" else fields
    options = options if isinstance(options, dict) else {}
    # On a route that we do not know, only a limit shows that it generates.
    limits = (_number(options.get(name)) for name in _OUTPUT_LIMITS.get(route, _CHAT_LIMITS))
    limit = next(filter(None, limits), None)
    if route in _OUTPUT_LIMITS or (limit and route != "/v2/embed"):
        each = max(1, _number(options.get("n")), _number(options.get("best_of")))
        assumed = limit or max(ASSUMED_OUTPUT_TOKENS, _number(options.get("min_tokens")))
        charge.sequences, charge.max_output = min(prompts * each, _MAX_SEQUENCES), limit
        charge.hides_output = (
            fields.get("include_reasoning", True) is not True
            or _number(options.get("stream_interval")) > 1
        )
        charge.output = charge.sequences * min(assumed, MAX_OUTPUT_TOKENS)
    return charge


def _number(value: Any) -> int:
    """vLLM also takes "8" and 8.0 for 8."""
    if value is None:
        return 0
    try:
        return max(0, min(int(float(value)), 2**31))
    except (TypeError, ValueError, OverflowError):
        return 0


def _count_prompts(fields: dict[str, Any]) -> int:
    prompts = 0
    for name in ("prompt", "messages", "prompt_embeds", *_DOCUMENT_FIELDS):
        if not isinstance(value := fields.get(name), list) or not value:
            continue
        # One prompt is itself a list if it is token ids or messages, and so are a chat's documents.
        if isinstance(value[0], (str, list)) or (name in _DOCUMENT_FIELDS and _has_query(fields)):
            share = fields.shares_read.get(name, 1) if isinstance(fields, Outline) else 1
            prompts += round(len(value) / share)
    return prompts or 1


def _has_query(fields: dict[str, Any]) -> bool:
    return not _QUERY_FIELDS.isdisjoint(fields)


def _input_tokens(fields: dict[str, Any], prompts: int, body_bytes: int) -> int:
    if isinstance(fields, Form):
        return body_bytes // _MEDIA_BYTES_PER_TOKEN
    if isinstance(fields, Outline):
        census = fields.census
        text = max(0, census.size - census.syntax - census.media)
        return census.values + text // BYTES_PER_TOKEN + census.media // _MEDIA_BYTES_PER_TOKEN
    counter, tokens = _Counter(), 0
    try:
        for name in fields.keys() & _COUNTED_FIELDS:
            if (value := fields[name]) is None:
                continue
            if name in _INPUT_FIELDS:
                tokens += counter.content(value)
            elif name in _QUERY_FIELDS:
                # One query is paired with every document.
                is_one = not isinstance(value, list) or len(value) == 1 or _is_token_ids(value)
                tokens += counter.content(value) * (prompts if is_one else 1)
            elif name in _TEMPLATE_FIELDS:
                tokens += (counter.content(value) if name == "system" else _size(value)) * prompts
            elif name == "images":
                tokens += MEDIA_TOKENS * (len(value) if isinstance(value, list) else 1)
            else:
                tokens += _embeds_tokens(value)
    except (_TooManyItems, RecursionError):
        return max(tokens, body_bytes // BYTES_PER_TOKEN)
    return tokens


_COUNTED_FIELDS = _INPUT_FIELDS | _QUERY_FIELDS | _TEMPLATE_FIELDS | {"images", "prompt_embeds"}


class _TooManyItems(Exception):
    """The body's size has to stand in for the count."""


class _Counter:
    """Counts the tokens of messages and their parts, for a bounded number of items."""

    def __init__(self) -> None:
        self._items_left = _MAX_ITEMS

    def content(self, value: Any) -> int:
        """A text, token ids, a message, a part of one, or a list of any of these."""
        if not isinstance(value, (list, dict)):
            return _size(value)
        if _is_token_ids(value):
            return len(value)
        self._items_left -= len(value)
        if self._items_left < 0:
            raise _TooManyItems
        return sum(map(self.content, value)) if isinstance(value, list) else self._item(value)

    def _item(self, item: dict[str, Any]) -> int:
        tokens = MESSAGE_TOKENS if "role" in item else 0
        for key, value in item.items():
            if key == "content" or key == "output":
                tokens += self.content(value)
            elif key in _MEDIA_KEYS:
                tokens += MEDIA_TOKENS
            elif key == "data" and item.get("type") == "prompt_embeds":
                tokens += _embeds_tokens(value)
            elif key not in _UNRENDERED_KEYS:
                tokens += _size(value)
        return tokens


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def _size(value: Any) -> int:
    """Of a text, or of anything else as a template would write it: in JSON."""
    if value is None:
        return 0
    if isinstance(value, str):
        size = len(value) if value.isascii() else len(value.encode(errors="replace"))
    else:
        try:
            size = len(msgspec.json.encode(value))
        except (ValueError, OverflowError):  # A lone surrogate.
            raise _TooManyItems from None
    return -(-size // BYTES_PER_TOKEN)


def _embeds_tokens(value: Any) -> int:
    tensors = value if isinstance(value, list) else [value]
    return sum(
        len(each) // _EMBEDS_BYTES_PER_TOKEN + 1 for each in tensors if isinstance(each, str)
    )

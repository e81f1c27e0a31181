"""Estimates the tokens of all of a request's input, on any route.

Placement has its own count, which reads only what it hashes. This one is for limits and bills, so
no field, order or padding may make it smaller.
"""

from typing import Any, NamedTuple

import msgspec

from lbproxy.vllm.decode import PartialFields
from lbproxy.vllm.forms import Form
from lbproxy.vllm.prompt_hash import BYTES_PER_TOKEN, MEDIA_TOKENS

MESSAGE_TOKENS = 5  # A message's role, and what a chat template puts around it.
_MEDIA_BYTES_PER_TOKEN = (
    1024  # For media that we cannot count: 16 kHz audio, at 30 tokens a second.
)
_EMBEDS_BYTES_PER_TOKEN = 4096  # Base64 of a half-precision vector of 1,536 numbers.
_MAX_ITEMS = 20_000  # Counting more one by one would stop the event loop for too long.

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
_COUNTED_FIELDS = _INPUT_FIELDS | _QUERY_FIELDS | _TEMPLATE_FIELDS | {"images", "prompt_embeds"}
_ROLES = ("user", "assistant", "tool", "system", "developer")
_MEDIA_KEYS = frozenset(
    (
        *("image_url", "audio_url", "video_url", "input_audio", "file", "file_data", "source"),
        *("image_embeds", "audio_embeds", "video_embeds"),
    )
)
_UNRENDERED_KEYS = frozenset(("type", "cache_control", "signature", "encrypted_content"))


class InputText(NamedTuple):
    """All the text of a request's input, in one piece."""

    text: str
    tokens: int
    """What `estimate` has counted for it."""
    has_system: bool
    first_messages_tokens: int
    """What `estimate` has counted for the template of one system and one user message."""


def text_of_input(fields: dict[str, Any]) -> InputText | None:
    """None if there is no text, or too many pieces of it."""
    counter = _TextCollector()
    try:
        counter.fields(fields, 1)
    except (_TooManyItems, RecursionError):
        return None
    systems = sum(role in ("system", "developer") for role in counter.roles)
    has_system = bool(systems or fields.get("system") or fields.get("instructions"))
    messages = bool(systems) + (len(counter.roles) > systems)
    text = "\n".join(counter.texts)
    return InputText(text, counter.tokens, has_system, messages * MESSAGE_TOKENS) if text else None


def count_prompts(fields: dict[str, Any]) -> int:
    """The separate prompts of a request that generates or scores."""
    prompts = 0
    for name in ("prompt", "messages", "prompt_embeds", *_DOCUMENT_FIELDS):
        if not isinstance(value := fields.get(name), list) or not value:
            continue
        # One prompt is itself a list if it is token ids or messages, and so are a chat's documents.
        if isinstance(value[0], (str, list)) or (name in _DOCUMENT_FIELDS and _has_query(fields)):
            share = fields.shares_read.get(name, 1) if isinstance(fields, PartialFields) else 1
            prompts += round(len(value) / share)
    return prompts or 1


def _has_query(fields: dict[str, Any]) -> bool:
    return not _QUERY_FIELDS.isdisjoint(fields)


def input_tokens(fields: dict[str, Any], prompts: int, body_bytes: int) -> int:
    if isinstance(fields, Form):
        return body_bytes // _MEDIA_BYTES_PER_TOKEN
    if isinstance(fields, PartialFields):
        census = fields.census
        text = max(0, census.size - census.syntax - census.media)
        return census.values + text // BYTES_PER_TOKEN + census.media // _MEDIA_BYTES_PER_TOKEN
    try:
        return _Counter().fields(fields, prompts)
    except (_TooManyItems, RecursionError):
        return body_bytes // BYTES_PER_TOKEN


class _TooManyItems(Exception):
    """The body's size has to stand in for the count."""


class _Counter:
    """Counts the tokens of a request's input, for a bounded number of items."""

    def __init__(self) -> None:
        self._items_left = _MAX_ITEMS
        self.roles: list[object] = []

    def fields(self, fields: dict[str, Any], prompts: int) -> int:
        tokens = 0
        for name in fields.keys() & _COUNTED_FIELDS:
            if (value := fields[name]) is None:
                continue
            if name in _INPUT_FIELDS:
                tokens += self._content(value)
            elif name in _QUERY_FIELDS:
                # One query is paired with every document.
                is_one = not isinstance(value, list) or len(value) == 1 or _is_token_ids(value)
                tokens += self._content(value) * (prompts if is_one else 1)
            elif name in _TEMPLATE_FIELDS:
                tokens += (self._content if name == "system" else self._value)(value) * prompts
            elif name == "images":
                tokens += MEDIA_TOKENS * (len(value) if isinstance(value, list) else 1)
            else:
                tokens += _embeds_tokens(value)
        return tokens

    def _content(self, value: Any) -> int:
        """A text, token ids, a message, a part of one, or a list of any of these."""
        if not isinstance(value, (list, dict)):
            return self._value(value)
        if _is_token_ids(value):
            return len(value)
        self._items_left -= len(value)
        if self._items_left < 0:
            raise _TooManyItems
        return sum(map(self._content, value)) if isinstance(value, list) else self._item(value)

    def _item(self, item: dict[str, Any]) -> int:
        tokens = 0
        for key, value in item.items():
            if key == "content" or key == "output":
                tokens += self._content(value)
            elif key == "role" and value in _ROLES:
                tokens += MESSAGE_TOKENS
                self.roles.append(value)
            elif key in _MEDIA_KEYS:
                tokens += MEDIA_TOKENS
            elif key == "data" and item.get("type") == "prompt_embeds":
                tokens += _embeds_tokens(value)
            elif key not in _UNRENDERED_KEYS:
                tokens += self._value(value)
        return tokens

    def _value(self, value: Any) -> int:
        """A text, or anything else as a template would write it: in JSON."""
        if isinstance(value, str):
            return self._text(value)
        try:
            return 0 if value is None else self._text(msgspec.json.encode(value).decode())
        except (ValueError, OverflowError):  # A lone surrogate.
            raise _TooManyItems from None

    def _text(self, text: str) -> int:
        size = len(text) if text.isascii() else len(text.encode(errors="replace"))
        return -(-size // BYTES_PER_TOKEN)


class _TextCollector(_Counter):
    """Also keeps the texts that it counts."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []
        self.tokens = 0

    def _text(self, text: str) -> int:
        self.texts.append(text)
        self.tokens += (tokens := super()._text(text))
        return tokens


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and type(value[0]) is int


def _embeds_tokens(value: Any) -> int:
    tensors = value if isinstance(value, list) else [value]
    return sum(
        len(each) // _EMBEDS_BYTES_PER_TOKEN + 1 for each in tensors if isinstance(each, str)
    )

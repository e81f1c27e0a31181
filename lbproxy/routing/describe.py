"""Turns a request's fields into a `Prompt`.

The parts are hashed in the order in which chat templates render them: model, salt and template
options; system text; tools; documents; messages. Only decoded content counts, so that two SDKs'
spellings of one prompt agree. Changing any hash here empties every user's caches on upgrade.
"""

import json
from array import array
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest as xxh3

from lbproxy.routing.prompt import Prompt

BYTES_PER_TOKEN = 4
BLOCK_BYTES = 1024
BLOCK_TOKENS = BLOCK_BYTES // BYTES_PER_TOKEN
MEDIA_TOKENS = 512
MAX_BLOCKS = 4096
MAX_PARTS = 8192
MAX_NAME_CHARS = 1024

_TEMPLATE_FIELDS = ("cache_salt", "chat_template", "chat_template_kwargs", "reasoning_effort")
_CONTEXT_FIELDS = ("tools", "documents")
_PLAIN_FIELDS = ("prompt", "input", "token_ids", "query", "text_1", "texts")
_CALL_FIELDS = ("tool_calls", "name", "arguments", "input", "output")
_OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_SYSTEM, _USER = 1, 2
_ROLE_SEEDS = {"system": _SYSTEM, "developer": _SYSTEM, "user": _USER, "assistant": 3, "tool": 4}
_MEDIA_TYPES = frozenset(
    (
        *("image", "image_url", "input_image", "image_embeds", "audio_url", "input_audio"),
        *("video_url", "file", "input_file", "document"),
    )
)
# Claude Code sends this with a value that changes on every request; vLLM drops it.
_BILLING_HEADER = "x-anthropic-billing-header"

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def describe(fields: dict[str, Any], prefix_chars: int, *, prefills: bool = True) -> Prompt:
    """Describe a decoded body. A field of the wrong type is the backend's to refuse."""
    model, priority = fields.get("model"), fields.get("priority")
    prompt = Prompt(
        model=_clean_name(model) if isinstance(model, str) and model else None,
        stream=fields.get("stream") is True,
        priority=priority if type(priority) is int else 0,
    )
    for name in _OUTPUT_LIMIT_FIELDS:
        if type(limit := fields.get(name)) is int and 0 < limit < 2**31:
            prompt.max_tokens = limit
            break
    if isinstance(hint := fields.get("prompt_cache_key"), str) and hint:
        prompt.affinity = hash_text(hint)
    if prefills:
        chain = _Chain(hash_text(prompt.model or ""), prefix_chars)
        try:
            chain.add_request(fields)
        except RecursionError:
            return prompt
        if chain.blocks:
            prompt.blocks, prompt.block_ends = chain.blocks, chain.ends
            prompt.tokens = chain.tokens
            prompt.prefix_key = chain.blocks[-1] if chain.key is None else chain.key
    return prompt


def hash_text(text: str, seed: int = 0) -> int:
    return xxh3(text.encode("utf-8", "surrogatepass"), seed)


def _clean_name(name: str) -> str:
    """The name goes into logs and messages, which take neither megabytes nor lone surrogates."""
    name = name[:MAX_NAME_CHARS]
    return name if name.isascii() else name.encode(errors="replace").decode()


def _canonical(value: Any) -> bytes:
    try:
        return _encode_sorted(value)
    except (ValueError, OverflowError):  # A lone surrogate.
        return json.dumps(value, sort_keys=True).encode()


def _without_cache_marks(value: Any) -> Any:
    """Anthropic clients move `cache_control` along from turn to turn."""
    if isinstance(value, dict) and "cache_control" in value:
        return {name: item for name, item in value.items() if name != "cache_control"}
    return value


class _Chain:
    """The blocks of one prompt. No block spans two messages, so a chat's chain only grows."""

    __slots__ = ("blocks", "digest", "ends", "key", "key_due", "parts", "prefix_chars", "tokens")

    def __init__(self, seed: int, prefix_chars: int) -> None:
        self.digest = seed
        self.prefix_chars = prefix_chars
        self.blocks: list[int] = []
        self.ends: list[int] = []
        self.tokens = self.parts = 0
        self.key: int | None = None
        self.key_due = False  # True once the next text is the first user turn.

    def add_request(self, fields: dict[str, Any]) -> None:
        for name in _TEMPLATE_FIELDS:
            if (option := fields.get(name)) is not None:
                self.digest = xxh3(_canonical([name, option]), self.digest)
        if system := fields.get("system") or fields.get("instructions"):
            self._add_content(system, _SYSTEM)
        messages = fields.get("messages") or fields.get("input")
        if not (isinstance(messages, list) and messages and isinstance(messages[0], dict | list)):
            self._add_context(fields)
            self.key_due = True
            for name in _PLAIN_FIELDS:
                self._add_content(fields.get(name), _USER)
            return
        in_preamble = True
        for message in messages[:MAX_PARTS]:
            role = message.get("role") if type(message) is dict else "user"
            seed = _ROLE_SEEDS.get(role, 0) if type(role) is str else 0
            if in_preamble and seed != _SYSTEM:
                in_preamble = False
                self._add_context(fields)
            if seed == _USER and self.key is None:
                self.key_due = True
            # Nearly every message is a role and a text, and can skip two calls.
            is_plain = type(message) is dict and len(message) == 2
            if is_plain and type(text := message.get("content")) is str and text:
                self._add_text(text, seed)
            else:
                self._add_content(message, seed)

    def _add_context(self, fields: dict[str, Any]) -> None:
        for name in _CONTEXT_FIELDS:
            if isinstance(items := fields.get(name), list) and items:
                self._add_bytes(_canonical([*map(_without_cache_marks, items[:MAX_PARTS])]), 0)

    def _add_content(self, content: Any, seed: int) -> None:
        """Add a text, token ids, a message, a part of one, or a list of any of these."""
        self.parts += 1
        if self.parts > 2 * MAX_PARTS or not content:
            return
        if isinstance(content, str):
            self._add_text(content, seed)
        elif isinstance(content, dict):
            self._add_item(content, seed)
        elif isinstance(content, list) and isinstance(content[0], int):
            self._add_token_ids(content)
        elif isinstance(content, list):
            for part in content[:MAX_PARTS]:
                self._add_content(part, seed)

    def _add_text(self, text: str, seed: int) -> None:
        if seed == _SYSTEM and text.startswith(_BILLING_HEADER):
            return
        if self.key_due:
            self._set_key(hash_text(text[: self.prefix_chars], self.digest))
        self._add_bytes(text.encode("utf-8", "surrogatepass"), seed)

    def _add_item(self, item: dict[str, Any], seed: int) -> None:
        kind = item.get("type")
        if isinstance(kind, str) and kind in _MEDIA_TYPES:
            self.digest = xxh3(_canonical(_without_cache_marks(item)), self.digest ^ seed)
            self.tokens += MEDIA_TOKENS
            self.blocks.append(self.digest)
            self.ends.append(self.tokens)
            if self.key_due:
                self._set_key(self.digest)
            return
        content = item.get("content") or item.get("text") or item.get("thinking")
        self._add_content(content, seed)
        if len(item) > 2 or not content:
            for name in _CALL_FIELDS:
                if not (value := item.get(name)):
                    continue
                if name == "output":  # A tool's result, which may hold media.
                    self._add_content(value, seed)
                else:
                    self._add_bytes(_canonical(value), seed)

    def _add_token_ids(self, ids: list[Any]) -> None:
        try:
            data = array("I", ids).tobytes()  # Four bytes a token, as text is reckoned.
        except (TypeError, OverflowError):
            return
        if self.key_due:
            self._set_key(xxh3(data[: self.prefix_chars], self.digest))
        self._add_bytes(data, 0)

    def _set_key(self, key: int) -> None:
        self.key, self.key_due = key, False

    def _add_bytes(self, data: bytes, seed: int) -> None:
        start, blocks = self.tokens, self.blocks
        self.tokens = start + (len(data) + BYTES_PER_TOKEN - 1) // BYTES_PER_TOKEN
        if len(blocks) >= MAX_BLOCKS:
            return
        if len(data) <= BLOCK_BYTES:
            self.digest = xxh3(data, self.digest ^ seed)
            blocks.append(self.digest)
            self.ends.append(self.tokens)
            return
        digest = self.digest ^ seed
        size = min(len(data), (MAX_BLOCKS - len(blocks)) * BLOCK_BYTES)
        for offset in range(0, size, BLOCK_BYTES):
            digest = xxh3(data[offset : offset + BLOCK_BYTES], digest)
            blocks.append(digest)
        self.digest = digest
        end = start + (size + BYTES_PER_TOKEN - 1) // BYTES_PER_TOKEN
        self.ends.extend(range(start + BLOCK_TOKENS, end, BLOCK_TOKENS))
        self.ends.append(end)

"""Turns a request's fields into a `Prompt`.

The parts are hashed in the order in which chat templates render them: model, salt and template
options; system text; tools; documents; messages. Only decoded content counts, so that two SDKs'
spellings of one prompt agree. Changing any hash here empties every user's caches on upgrade.
"""

import json
from array import array
from bisect import bisect_left
from codecs import utf_16_le_encode
from collections.abc import Iterator
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest as xxh3

from lbproxy.recent import Recent
from lbproxy.scheduler.prompt import Prompt
from lbproxy.vllm.outline import TINY_TOKENS, Layout, outline
from lbproxy.vllm.turns import kind_of_turn
from lbproxy.vllm.values import clean_name

BYTES_PER_TOKEN = 4  # The usual rule of thumb for English text and code.
BLOCK_CHARS = 1024
BLOCK_TOKENS = BLOCK_CHARS // BYTES_PER_TOKEN
MEDIA_TOKENS = 512  # A stand-in: an image's or a sound's real size depends on the model.
# These bound the work for one body. 4,096 full blocks are about a million tokens.
MAX_BLOCKS = 4096
MAX_PARTS = 8192

_TEMPLATE_FIELDS = ("cache_salt", "chat_template", "chat_template_kwargs", "reasoning_effort")
_CONTEXT_FIELDS = ("tools", "documents")
_PLAIN_FIELDS = ("prompt", "input", "token_ids", "query", "text_1", "texts")
_CALL_FIELDS = ("tool_calls", "name", "arguments", "input", "output")
_OUTPUT_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_SYSTEM, _USER = 1, 2
_TURN_SEEDS = {"user": _USER, "assistant": 3, "tool": 4}
_ROLE_SEEDS = {"system": _SYSTEM, "developer": _SYSTEM} | _TURN_SEEDS
_MEDIA_TYPES = frozenset(
    (
        *("image", "image_url", "input_image", "image_embeds", "audio_url", "input_audio"),
        *("video_url", "file", "input_file", "document"),
    )
)
# Claude Code sends this with a value that changes on every request; vLLM drops it.
BILLING_HEADER = "x-anthropic-billing-header"
_RUN_BLOCKS, _KEPT_RUNS = 16, 4096  # About 0.8 KB each.

_runs: Recent[int, list[int]] = Recent(_KEPT_RUNS)
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def describe(fields: dict[str, Any], prefix_chars: int, *, prefills: bool = True) -> Prompt:
    """Describe a decoded body. A field of the wrong type is the backend's to refuse."""
    model, priority = fields.get("model"), fields.get("priority")
    prompt = Prompt(
        model=clean_name(model) if isinstance(model, str) and model else None,
        stream=fields.get("stream") is True,
        priority=priority if type(priority) is int else 0,
    )
    for name in _OUTPUT_LIMIT_FIELDS:
        if name in fields and type(limit := fields[name]) is int and 0 < limit < 2**31:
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
            prompt.tokens, prompt.turn = chain.tokens, kind_of_turn(fields)
            if "n" in fields or "messages" not in fields:
                prompt.sequences = _count_sequences(fields)
            prompt.prefix_key = chain.blocks[-1] if chain.key is None else chain.key
            if chain.tokens > TINY_TOKENS:
                prompt.outline = outline(fields, chain.messages, chain.layout())
    return prompt


def _count_sequences(fields: dict[str, Any]) -> int:
    """A list of texts, or of lists of token ids, is that many prompts. Each gets `n` answers."""
    each, given = fields.get("n"), fields.get("prompt") or fields.get("input")
    if "messages" in fields:
        given = None
    prompts = len(given) if type(given) is list and given and type(given[0]) in (str, list) else 1
    return prompts * each if type(each) is int and 0 < each < 2**16 else prompts


def hash_text(text: str, seed: int = 0) -> int:
    return xxh3(text.encode("utf-8", "surrogatepass"), seed)


def _block_hashes(data: memoryview, step: int, digest: int) -> list[int]:
    """The chain over a text of several blocks.

    Long texts recur, and one hash of a run of blocks costs a fifth of hashing each. So a run's
    chain is looked up by that hash.
    """
    hashes: list[int] = []
    for start in range(0, len(data), _RUN_BLOCKS * step):
        run = data[start : start + _RUN_BLOCKS * step]
        if len(run) < _RUN_BLOCKS * step:
            return hashes + _chained(run, step, digest)
        if (chain := _runs.get(key := xxh3(run, digest))) is None:
            _runs.put([key], chain := _chained(run, step, digest))
        hashes += chain
        digest = chain[-1]
    return hashes


def _chained(data: memoryview, step: int, digest: int) -> list[int]:
    return [digest := xxh3(data[at : at + step], digest) for at in range(0, len(data), step)]


def _canonical(value: Any) -> bytes:
    try:
        return _encode_sorted(value)
    except (ValueError, OverflowError):  # A lone surrogate.
        return json.dumps(value, sort_keys=True).encode()


def _seed_of(message: Any) -> int:
    role = message.get("role") if type(message) is dict else "user"
    return _ROLE_SEEDS.get(role, 0) if type(role) is str else 0


def _without_cache_marks(value: Any) -> Any:
    """Anthropic clients move `cache_control` along from turn to turn."""
    if isinstance(value, dict) and "cache_control" in value:
        return {name: item for name, item in value.items() if name != "cache_control"}
    return value


class _Chain:
    """The blocks of one prompt. No block spans two messages, so a chat's chain only grows."""

    __slots__ = (
        "blocks", "context", "digest", "ends", "key", "key_due", "message_ends", "messages",
        "options", "parts", "prefix_chars", "tokens", "width",
    )  # fmt: skip

    def __init__(self, seed: int, prefix_chars: int) -> None:
        self.digest = seed
        self.prefix_chars = prefix_chars
        self.blocks: list[int] = []
        self.ends: list[int] = []
        self.tokens = self.parts = 0
        self.width = 1  # Bytes of UTF-8 a character: wider scripts take more tokens too.
        self.key: int | None = None
        self.key_due = False  # True once the next text is the first user turn.
        self.message_ends: list[int] = []
        self.context: tuple[int, int, int, int, int] | None = None
        """The digest and the tokens before the tools and after them, and the messages before."""

    def layout(self) -> Layout:
        only_system = (self.digest, self.tokens, self.digest, self.tokens, len(self.message_ends))
        system, system_end, tools, tools_end, opening = self.context or only_system
        head, ends = (self.options, system, tools), self.message_ends
        end = ends[opening] if opening < len(ends) else self.tokens
        digest = self.blocks[min(bisect_left(self.ends, end), len(self.blocks) - 1)]
        return Layout(head, system_end, tools_end, opening, ends, end, digest)

    def add_request(self, fields: dict[str, Any]) -> None:
        for name in _TEMPLATE_FIELDS:
            if name in fields and fields[name] is not None:
                self.digest = xxh3(_canonical([name, fields[name]]), self.digest)
        self.options = self.digest
        if system := fields.get("system") or fields.get("instructions"):
            self._add_content(system, _SYSTEM)
        messages = fields.get("messages") or fields.get("input")
        if not (isinstance(messages, list) and messages and isinstance(messages[0], (dict, list))):
            self.messages: list[Any] = []
            self._add_context(fields)
            self.key_due = True
            for name in _PLAIN_FIELDS:
                self._add_content(fields.get(name), _USER)
        else:
            self.messages = messages[:MAX_PARTS]
            self._add_messages(iter(self.messages), fields)

    def _add_messages(self, messages: Iterator[Any], fields: dict[str, Any]) -> None:
        in_preamble = True
        for message in messages:
            seed = _seed_of(message)
            if in_preamble and seed != _SYSTEM:
                in_preamble = False
                self._add_context(fields)
            self.key_due |= seed == _USER
            if type(message) is dict and len(message) == 2 and type(message.get("content")) is str:
                self._add_text(message["content"], seed)
            else:
                self._add_content(message, seed)
            self.message_ends.append(self.tokens)
            if self.key is not None:
                self._add_turns(messages)

    def _add_turns(self, messages: Iterator[Any]) -> None:
        """The same as `_add_content` for each, but a short, plain turn costs no call."""
        blocks, ends, digest, tokens = self.blocks, self.ends, self.digest, self.tokens
        message_ends = self.message_ends
        for message in messages:
            try:
                text, seed = message["content"], _TURN_SEEDS[message["role"]]
            except (KeyError, TypeError):
                text, seed = None, 0
            if type(text) is str and len(message) == 2 and 0 < len(text) <= BLOCK_CHARS:
                data = utf_16_le_encode(text, "surrogatepass")[0]
                if (size := len(data)) <= 2 * BLOCK_CHARS and len(blocks) < MAX_BLOCKS:
                    blocks.append(digest := xxh3(data, digest ^ seed))
                    ends.append(
                        tokens := tokens + (size // 2 * self.width - 1) // BYTES_PER_TOKEN + 1
                    )
                    message_ends.append(tokens)
                    continue
            self.digest, self.tokens = digest, tokens
            self._add_content(message, _seed_of(message))
            digest, tokens = self.digest, self.tokens
            message_ends.append(tokens)
        self.digest, self.tokens = digest, tokens

    def _add_context(self, fields: dict[str, Any]) -> None:
        digest, tokens = self.digest, self.tokens
        for name in _CONTEXT_FIELDS:
            if name in fields and isinstance(items := fields[name], list) and items:
                self._add_bytes(_canonical([*map(_without_cache_marks, items[:MAX_PARTS])]), 0)
        self.context = (digest, tokens, self.digest, self.tokens, len(self.message_ends))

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
        if not text or (seed == _SYSTEM and text.startswith(BILLING_HEADER)):
            return
        if self.key is None or len(text) > BLOCK_CHARS:  # A short turn is taken to be like these.
            opening = text[:32]
            self.width = (
                1
                if opening.isascii()
                else round(len(opening.encode(errors="replace")) / len(opening))
            )
        if self.key_due:
            self._set_key(hash_text(text[: self.prefix_chars], self.digest))
        # One curly quote makes a text several times slower to encode as UTF-8 than as UTF-16.
        self._add_bytes(utf_16_le_encode(text, "surrogatepass")[0], seed, 2, self.width)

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
        # It counts in the size only, since templates differ on which turns' reasoning they keep.
        if type(reasoning := item.get("reasoning_content") or item.get("reasoning")) is str:
            self.tokens += len(reasoning) * self.width // BYTES_PER_TOKEN
        content = item.get("content") or item.get("text") or item.get("thinking")
        self._add_content(content, seed)
        if len(item) > 2 or not content:
            for name in _CALL_FIELDS:
                if not (value := item.get(name)):
                    continue
                if name == "output":  # A tool's result, which may contain media.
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

    def _add_bytes(self, data: bytes, seed: int, char_bytes: int = 1, width: int = 1) -> None:
        start, blocks, step = self.tokens, self.blocks, BLOCK_CHARS * char_bytes
        self.tokens = end = start + (len(data) // char_bytes * width - 1) // BYTES_PER_TOKEN + 1
        if (room := MAX_BLOCKS - len(blocks)) <= 0:
            return
        digest = self.digest ^ seed
        if len(data) <= step:
            blocks.append(digest := xxh3(data, digest))
        else:
            blocks += _block_hashes(memoryview(data)[: room * step], step, digest)
            digest = blocks[-1]
            stride = BLOCK_TOKENS * width
            end = min(end, start + room * stride)
            self.ends.extend(range(start + stride, end, stride))
        self.ends.append(end)
        self.digest = digest

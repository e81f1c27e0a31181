"""Reads a trace as a workload: lbproxy's trace log, or Mooncake's format.

Both have one JSON object on each line. docs/simulator.md lists their fields.
"""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest as xxh3

from lbproxy.routing.prompt import DEFAULT_TENANT, Prompt
from lbproxy.sim.workload import Conversation, Turn, Workload
from lbproxy.textfile import read_text

MOONCAKE_BLOCK_TOKENS = 512
_LOG_VERSION = 1
_LOG_ROW_START = '{"lbproxy_trace":'

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Time = Annotated[float, msgspec.Meta(ge=0, lt=1e15)]


class TraceError(Exception):
    pass


class _Header(msgspec.Struct):
    lbproxy_trace: int | None = None


class _LogRow(msgspec.Struct):
    arrived_at: _Time
    prompt_tokens: _Count
    output_tokens: _Count
    blocks: list[str]
    block_ends: list[int]
    stream: bool
    priority: int = 0
    tenant: str = DEFAULT_TENANT
    affinity: str | None = None
    prefix_key: str | None = None

    def conversation(self) -> Conversation:
        if self.arrived_at > 1e11:
            raise ValueError("`arrived_at` must be in seconds, not milliseconds")
        ends = self.block_ends
        if len(ends) != len(self.blocks) or any(
            start > end for start, end in pairwise([0, *ends, self.prompt_tokens])
        ):
            raise ValueError("`block_ends` must have one end per block, rising to `prompt_tokens`")
        prompt = Prompt(
            tokens=max(1, self.prompt_tokens),
            blocks=[*map(_digest, self.blocks)],
            block_ends=ends,
            prefix_key=_digest(self.prefix_key) if self.prefix_key else None,
            affinity=_digest(self.affinity) if self.affinity else None,
            stream=self.stream,
            priority=self.priority,
            tenant=self.tenant,
        )
        if len(set(prompt.blocks)) < len(ends):
            raise ValueError("`blocks` holds one hash twice")
        return Conversation(self.arrived_at, [Turn(prompt, self.output_tokens)])


class _MooncakeRow(msgspec.Struct):
    timestamp: _Time
    input_length: _Count
    output_length: _Count
    hash_ids: list[int | str]

    def conversation(self) -> Conversation:
        tokens, ids = max(1, self.input_length), self.hash_ids
        # A trace with more ids than that size allows has smaller blocks.
        fits = (len(ids) - 1) * MOONCAKE_BLOCK_TOKENS < tokens
        size = MOONCAKE_BLOCK_TOKENS if fits else tokens / len(ids)
        prompt, digest = Prompt(tokens=tokens, stream=True), 0
        for number, name in enumerate(ids, 1):
            digest = xxh3(str(name).encode(), digest)
            prompt.blocks.append(digest)
            prompt.block_ends.append(min(tokens, round(number * size)))
        prompt.prefix_key = prompt.blocks[0] if ids else None
        return Conversation(self.timestamp / 1000, [Turn(prompt, self.output_length)])


def read_trace(path: Path, warn: Callable[[str], object]) -> Workload:
    try:
        text = read_text(path)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise TraceError(str(error)) from None
    conversations = []
    for place, line in _rows(text):
        try:
            conversations.append(_parse(line))
        except (ValueError, RecursionError) as error:
            if not _is_cut_short(line):
                raise TraceError(f"{path}, {place}: {_explain(error)}") from None
            warn(f"{path}, {place}: skipped a row that was cut short")
    if not conversations:
        raise TraceError(f"{path} holds no request")
    return Workload(sorted(conversations, key=lambda conversation: conversation.start))


def _rows(text: str) -> Iterator[tuple[str, str]]:
    """Yield each row's JSON after its place in the file. One array of rows will do as well."""
    try:
        items = msgspec.json.decode(text, type=list[msgspec.Raw])
    except (ValueError, RecursionError):
        for number, line in enumerate(text.split("\n"), 1):
            line = line.strip("\ufeff\0, \t")
            if line and not line.startswith(("#", "//", "```")):
                yield f"line {number}", line
    else:
        for number, item in enumerate(items, 1):
            yield f"item {number}", bytes(item).decode()


def _parse(line: str) -> Conversation:
    version = msgspec.json.decode(line, type=_Header, strict=False).lbproxy_trace
    if version is None:
        return msgspec.json.decode(line, type=_MooncakeRow, strict=False).conversation()
    if version != _LOG_VERSION:
        raise ValueError(f"a trace log of version {version} needs a newer lbproxy")
    return msgspec.json.decode(line, type=_LogRow, strict=False).conversation()


def _digest(text: str) -> int:
    if not re.fullmatch(r"[0-9a-fA-F]{16}", text):
        raise ValueError(f"{text[:40]!r} is not a hash of 16 hexadecimal digits")
    return int(text, 16)


def _is_cut_short(line: str) -> bool:
    """A crash or a full disk leaves such a row, and a restart then appends after it."""
    return _LOG_ROW_START.startswith(line[: len(_LOG_ROW_START)]) and not line.endswith("}")


def _explain(error: Exception) -> str:
    if isinstance(error, msgspec.DecodeError) and not isinstance(error, msgspec.ValidationError):
        return f"expected one JSON object on each line ({error})"
    return str(error).replace("`$.", "`")

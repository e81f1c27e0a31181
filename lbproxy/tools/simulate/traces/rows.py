"""The formats with one JSON object for each request: lbproxy's trace log, and Mooncake's."""

import re
from itertools import pairwise
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest as xxh3

from lbproxy.observe.trace_outline import LoggedOutline
from lbproxy.scheduler.prompt import DEFAULT_TENANT, Prompt, TurnKind
from lbproxy.tools.simulate.workload import Conversation, Turn

MOONCAKE_BLOCK_TOKENS = 512
LOG_VERSION = 1
_LOG_ROW_START = '{"lbproxy_trace":'

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Time = Annotated[float, msgspec.Meta(ge=0, lt=1e15)]


class LogRow(msgspec.Struct):
    """One row of lbproxy's trace log."""

    arrived_at: Time
    prompt_tokens: Count
    output_tokens: Count
    blocks: list[str]
    block_ends: list[int]
    stream: bool
    priority: int = 0
    tenant: str = DEFAULT_TENANT
    affinity: str | None = None
    prefix_key: str | None = None
    outline: LoggedOutline | None = None
    turn: TurnKind = TurnKind.OTHER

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
            turn=self.turn,
            outline=self.outline.outline(self.prompt_tokens) if self.outline else None,
        )
        if len(set(prompt.blocks)) < len(ends):
            raise ValueError("`blocks` holds one hash twice")
        turn = Turn(prompt, self.output_tokens, is_typed=prompt.ends_in_user_text)
        return Conversation(self.arrived_at, [turn])


class MooncakeRow(msgspec.Struct):
    """One row of a Mooncake trace."""

    timestamp: Time
    input_length: Count
    output_length: Count
    hash_ids: list[int | str]

    def conversation(self) -> Conversation:
        """Its start is in the trace's own unit."""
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
        return Conversation(self.timestamp, [Turn(prompt, self.output_length)])


def _digest(text: str) -> int:
    if not re.fullmatch(r"[0-9a-fA-F]{16}", text):
        raise ValueError(f"{text[:40]!r} is not a hash of 16 hexadecimal digits")
    return int(text, 16)


def is_cut_short(line: str) -> bool:
    """A crash or a full disk leaves such a row, and a restart then appends after it."""
    return _LOG_ROW_START.startswith(line[: len(_LOG_ROW_START)]) and not line.endswith("}")

"""The traffic that a simulation plays."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from lbproxy.scheduler.prompt import Prompt
from lbproxy.vllm.prompt_hash import BLOCK_TOKENS


class Turn(NamedTuple):
    """One request of a conversation."""

    prompt: Prompt
    output_tokens: int
    pause: float = 0.0
    """Seconds from the end of its answer to its conversation's next request."""
    calls_tool: bool = False
    """Whether its answer ends in a tool call."""
    is_typed: bool = False
    """Whether its wait is also counted among the typed turns'."""


class Conversation(NamedTuple):
    """Requests of which each is sent once the one before has been answered."""

    start: float
    turns: Iterable[Turn]
    """Without end in a workload that has a window."""


@dataclass(frozen=True)
class Workload:
    """Conversations, and when they start."""

    conversations: list[Conversation]
    """In the order of their starts."""
    peak_open: int | None = None
    """If set, starts are ignored: the number of open conversations rises evenly to this."""
    window: tuple[float, float] | None = None
    """If set, only these seconds are measured, and the run stops at their end."""

    @property
    def requests(self) -> int:
        return 0 if self.window else sum(1 for _, turns in self.conversations for _ in turns)

    def scaled(self, load: float) -> "Workload":
        """The same traffic, arriving `load` times as fast."""
        faster = [Conversation(start / load, turns) for start, turns in self.conversations]
        peak_open = self.peak_open and max(1, round(self.peak_open * load))
        return replace(self, conversations=faster, peak_open=peak_open)


def extend(prompt: Prompt, name: object, tokens: int, *, system: bool = False) -> Prompt:
    """The prompt with one more message. Messages of one name start with the same text."""
    digest = xxh3(repr(name).encode(), prompt.blocks[-1] if prompt.blocks else 0)
    start = prompt.block_ends[-1] if prompt.blocks else 0
    key = digest if prompt.prefix_key is None and not system else prompt.prefix_key
    lengths = [*range(BLOCK_TOKENS, tokens, BLOCK_TOKENS), tokens]
    return Prompt(
        tokens=start + tokens,
        blocks=prompt.blocks + [xxh3(b"%d" % length, digest) for length in lengths],
        block_ends=prompt.block_ends + [start + length for length in lengths],
        prefix_key=key,
        stream=prompt.stream,
        priority=prompt.priority,
        tenant=prompt.tenant,
    )

"""The traffic that a simulation plays."""

from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as xxh3

from lbproxy.routing.describe import BLOCK_TOKENS
from lbproxy.routing.prompt import Prompt


class Turn(NamedTuple):
    prompt: Prompt
    output_tokens: int
    pause: float = 0.0
    """Seconds from the end of its answer to its conversation's next request."""


class Conversation(NamedTuple):
    start: float
    turns: list[Turn]


@dataclass(frozen=True)
class Workload:
    conversations: list[Conversation]
    """In the order of their starts."""
    peak_open: int | None = None
    """If set, starts are ignored: the number of open conversations rises evenly to this."""

    @property
    def requests(self) -> int:
        return sum(len(conversation.turns) for conversation in self.conversations)

    def scaled(self, load: float) -> "Workload":
        """The same traffic, arriving `load` times as fast."""
        faster = [Conversation(start / load, turns) for start, turns in self.conversations]
        return Workload(faster, self.peak_open and max(1, round(self.peak_open * load)))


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

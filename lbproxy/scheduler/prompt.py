"""What the scheduler knows about a request."""

from enum import IntEnum

import msgspec

from lbproxy.vllm.outline import Outline

DEFAULT_TENANT = "default"


class TurnKind(IntEnum):
    """What a request ends in, as far as its body shows. Trace logs store these numbers."""

    OTHER = 0
    """No conversation, or one that ends in the model's own words."""
    TOOL = 1
    """A tool's result."""
    TYPED = 2
    """A user's text, in a conversation that has tools."""
    OPENING = 3
    """A user's text, with no tools and no answer before it."""
    REPLY = 4
    """A user's text after an answer, with no tools. Some agents send their commands' output so."""


class Prompt(msgspec.Struct, gc=False, array_like=True):
    """A request as plain data, without its text. Token counts are estimates."""

    model: str | None = None
    tokens: int = 1
    blocks: list[int] = []
    """Chained hashes: two prompts share a block exactly when they agree up to its end."""
    block_ends: list[int] = []
    """For each block, the tokens from the start of the prompt to the end of that block."""
    prefix_key: int | None = None
    """The hash of the prompt's opening; None if there is no prompt to read."""
    affinity: int | None = None
    """The hash of the caller's session id, if it gave one."""
    max_tokens: int | None = None
    stream: bool = False
    priority: int = 0
    tenant: str = DEFAULT_TENANT
    body_bytes: int = 0
    outline: Outline | None = None
    """For explaining a cache miss; None if the prompt is tiny. Placement does not read it."""
    turn: TurnKind = TurnKind.OTHER
    sequences: int = 1
    """How many vLLM makes of it: `n` for each of its prompts."""

    @property
    def ends_in_user_text(self) -> bool:
        return self.turn >= TurnKind.TYPED

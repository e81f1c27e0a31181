"""Puts the largest avoidable cause of prefill, and its cure, into words."""

from typing import NamedTuple

from lbproxy.misses.changes import Part
from lbproxy.misses.totals import Prefill

# Below this share of prefill a cause is not worth an operator's time: balancing load and copying
# a shared system text to each backend always move a little.
NOTABLE_SHARE = 0.1
# A conversation's first turn has nothing to differ from, so "every" allows for some that do not.
EVERY_TURN_SHARE = 0.75

_CHANGES = {
    Part.OPTIONS: (
        "the template options change {when}",
        "Keep reasoning_effort, chat_template_kwargs and cache_salt the same in a conversation.",
    ),
    Part.SYSTEM: (
        "the system text changes {when}",
        "Move what varies, such as a clock, into the last message.",
    ),
    Part.TOOLS: (
        "the tools or their order change {when}",
        "Send the same tools in a fixed order.",
    ),
    Part.MESSAGE: (
        "an earlier message is edited or dropped {when}",
        "Only append to a history, or trim it seldom and in large steps.",
    ),
    Part.LATE_SYSTEM: (
        "the chat template moves a late system message to the front {when}",
        "Give vLLM a --chat-template that leaves system messages in their place.",
    ),
}
_LOSSES = {
    "evicted": (
        "the caches drop conversations before their next turn",
        "Add backends, or give them more cache or an offload tier.",
    ),
    "moved": (
        "prompts go to a backend other than the one that computed them",
        "It passes after a drain; if it lasts, raise MEAN_LOAD_FACTOR or add backends.",
    ),
    "reset": (
        "backends restarted, or their caches were cleared",
        "It passes as the caches refill; if it lasts, find out why they restart.",
    ),
}


class Advice(NamedTuple):
    """A cause, its tokens, and two sentences on it."""

    cause: str
    tokens: int
    finding: str
    cure: str


def advise(prefill: Prefill) -> Advice | None:
    """None if nearly all that was prefilled is new."""
    is_steady = prefill.changed_requests >= EVERY_TURN_SHARE * prefill.requests
    when = "on every turn" if is_steady else "between turns"
    options = [
        *((n, "changed", _CHANGES[part]) for part, n in prefill.changed_by_part().items()),
        *((getattr(prefill, cause), cause, words) for cause, words in _LOSSES.items()),
    ]
    tokens, cause, (reason, cure) = max(options, key=lambda option: option[0])
    if not tokens or tokens < NOTABLE_SHARE * prefill.uncached:
        return None
    share = tokens / prefill.uncached
    finding = f"{share:.0%} of prefill is repeated because {reason.format(when=when)}."
    return Advice(cause, tokens, finding, cure)

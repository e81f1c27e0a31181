"""The order in which waiting requests leave the queue."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from lbproxy.scheduler.plugins import load_class
from lbproxy.scheduler.prompt import Prompt

log = logging.getLogger(__name__)

# Under `shortest-first`, a prompt of 100,000 tokens can be overtaken for 100 s.
AGEING_TOKENS_PER_SECOND = 1000


class Place(NamedTuple):
    """A request's place in the queue, fixed when it enters."""

    priority: int
    """Lower goes first, whatever else waits."""
    lane: str
    """The lanes of one priority share by tokens; a lane named after a tenant has its weight."""
    rank: float
    """Within a lane, lower goes first; ties go by arrival."""


class QueueOrder(Protocol):
    """Gives each waiting request its place. Users may supply their own."""

    def place(self, prompt: Prompt, uncached_tokens: int, now: float) -> Place:
        """Place a request that has to wait. `now` is in seconds, from an arbitrary start."""


class FirstCome:
    """By priority, then by tenants' shares, then by arrival."""

    def place(self, prompt: Prompt, uncached_tokens: int, now: float) -> Place:
        return Place(prompt.priority, prompt.tenant, now)


class ShortestFirst:
    """A prompt counts as arriving later the longer it is, so none is overtaken for ever."""

    def place(self, prompt: Prompt, uncached_tokens: int, now: float) -> Place:
        rank = now + uncached_tokens / AGEING_TOKENS_PER_SECOND
        return Place(prompt.priority, prompt.tenant, rank)


class _Guarded:
    """Wraps a user's order: a place that cannot be compared would corrupt the queue."""

    def __init__(self, order: QueueOrder) -> None:
        self._order = order
        self._reported = False

    def place(self, prompt: Prompt, uncached_tokens: int, now: float) -> Place:
        try:
            priority, lane, rank = self._order.place(prompt, uncached_tokens, now)
            if math.isnan(rank):
                raise ValueError("the rank is not a number")
            return Place(int(priority), str(lane), rank)
        except Exception:
            if not self._reported:
                self._reported = True
                log.exception("The queue order failed; such requests wait first come, first served")
            return FirstCome().place(prompt, uncached_tokens, now)


ORDERS: dict[str, Callable[[], QueueOrder]] = {
    "first-come": FirstCome,
    "shortest-first": ShortestFirst,
}


def make_order(name: str) -> QueueOrder:
    """Build an order from a key of `ORDERS` or from `package.module:Class`."""
    if name in ORDERS:
        return ORDERS[name]()
    return _Guarded(load_class(name, "place")())

"""What a replica tells the others, so that they all keep one working set and one line."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Annotated

import msgspec

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.prompt import DEFAULT_TENANT, Prompt
from lbproxy.scheduler.queue.fair_queue import Waiter
from lbproxy.scheduler.reservation import Reservation

MAX_UNSENT = 2000

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]
_Hash = Annotated[int, msgspec.Meta(ge=0)]


class Placement(msgspec.Struct, array_like=True, gc=False):
    backend: str
    """Empty if the request waits for a cache."""
    tokens: Count
    blocks: list[_Hash]
    block_ends: list[Count]
    number: int = 0
    """0 from a release that does not tell of ends."""
    model: str | None = None
    priority: int = 0
    tenant: str = DEFAULT_TENANT
    affinity: int | None = None


class End(msgspec.Struct, array_like=True, gc=False):
    number: int
    served: bool
    """False for a prompt that was not prefilled, and for a wait that was given up."""


class Journal:
    """This replica's news, until it is sent."""

    def __init__(self, on_news: Callable[[], object]) -> None:
        self._on_news = on_news
        self._placements: deque[Placement] = deque(maxlen=MAX_UNSENT)
        self._ends: deque[End] = deque(maxlen=MAX_UNSENT)
        self._open: dict[Reservation | Waiter, int] = {}
        self._numbers = count(1)

    def began(self, key: Reservation | Waiter, prompt: Prompt, backend: Backend | None) -> None:
        if prompt.blocks:
            number = self._open[key] = next(self._numbers)
            about = (prompt.model, _clamp(prompt.priority), prompt.tenant, prompt.affinity)
            name, ends = backend.name if backend else "", prompt.block_ends
            self._placements.append(
                Placement(name, prompt.tokens, prompt.blocks, ends, number, *about)
            )
        self._on_news()

    def ended(self, key: Reservation | Waiter, *, served: bool) -> None:
        if number := self._open.pop(key, 0):
            self._ends.append(End(number, served))
        self._on_news()

    def take(self) -> tuple[list[Placement], list[End]]:
        news = list(self._placements), list(self._ends)
        self._placements.clear()
        self._ends.clear()
        return news

    def open_numbers(self) -> list[int]:
        return list(self._open.values())


def _clamp(priority: int) -> int:
    return max(-(2**62), min(2**62, priority))

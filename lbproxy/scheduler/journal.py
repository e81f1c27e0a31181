"""What a replica tells the others, so that they share one working set and one cache queue."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Annotated

import msgspec

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.load import Count
from lbproxy.scheduler.prompt import Prompt, TurnKind
from lbproxy.scheduler.queue.fair_queue import Waiter
from lbproxy.scheduler.reservation import Reservation

MAX_UNPUBLISHED = 6000  # Bounds memory while Redis is away.

_Hash = Annotated[int, msgspec.Meta(ge=0)]


class Placement(msgspec.Struct, array_like=True, gc=False, tag=0):
    """A request has been given a backend, or has begun to wait for a cache."""

    backend: str
    """Empty if the request waits for a cache."""
    tokens: Count
    blocks: list[_Hash]
    block_ends: list[Count]
    number: int
    """Names the request in its `Sent` and its `End`."""
    model: str | None
    priority: int
    tenant: str
    affinity: int | None
    turn: TurnKind


class Sent(msgspec.Struct, array_like=True, gc=False, tag=1):
    """The request of a `Placement` has left for its backend. Under backpressure, that is later."""

    number: int


class End(msgspec.Struct, array_like=True, gc=False, tag=2):
    """The request of a `Placement` is over, or no longer waits."""

    number: int
    served: bool
    """False for a prompt that was not prefilled, and for a wait that was given up."""
    in_tool_call: bool | None
    """Whether its answer ended in a tool call; None if that is unknown."""


News = Placement | Sent | End


class Journal:
    """The news of this replica's requests, kept in order until it is published."""

    def __init__(self, on_news: Callable[[], object]) -> None:
        self._on_news = on_news
        self._news: deque[News] = deque(maxlen=MAX_UNPUBLISHED)
        self._open: dict[Reservation | Waiter, int] = {}
        self._numbers = count(1)

    def began(self, key: Reservation | Waiter, prompt: Prompt, backend: Backend | None) -> None:
        if prompt.blocks:
            number = self._open[key] = next(self._numbers)
            about = (prompt.model, _clamp(prompt.priority), prompt.tenant, prompt.affinity)
            name, ends = backend.name if backend else "", prompt.block_ends
            self._news.append(
                Placement(name, prompt.tokens, prompt.blocks, ends, number, *about, prompt.turn)
            )
        self._on_news()

    def sent(self, reservation: Reservation) -> None:
        if number := self._open.get(reservation):
            self._news.append(Sent(number))
            self._on_news()

    def ended(
        self, key: Reservation | Waiter, *, served: bool, in_tool_call: bool | None = None
    ) -> None:
        if number := self._open.pop(key, 0):
            self._news.append(End(number, served, in_tool_call))
        self._on_news()

    def take(self) -> list[News]:
        news = list(self._news)
        self._news.clear()
        return news

    def open_numbers(self) -> list[int]:
        return list(self._open.values())


def _clamp(priority: int) -> int:
    return max(-(2**62), min(2**62, priority))

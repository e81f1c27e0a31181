"""Simulated time, which jumps from one event to the next."""

import heapq
from collections.abc import Callable
from itertools import count
from math import inf


class Event:
    """A scheduled callback."""

    __slots__ = ("callback",)

    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self.callback = None


class VirtualClock:
    """A `Clock` that runs its callbacks in order, without waiting."""

    def __init__(self) -> None:
        self._now = 0.0
        self._events: list[tuple[float, int, Event]] = []
        self._order = count()

    def time(self) -> float:
        return self._now

    def call_later(self, delay: float, callback: Callable[[], object]) -> Event:
        event = Event(callback)
        heapq.heappush(self._events, (self._now + delay, next(self._order), event))
        return event

    def run(self, until: float = inf) -> None:
        """Run every event that is due by `until`; without it, until none is left."""
        events = self._events
        while events and events[0][0] <= until:
            due, _, event = heapq.heappop(events)
            if event.callback:
                self._now = due
                event.callback()
        if until < inf:
            self._now = until

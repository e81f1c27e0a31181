"""Picks which `ModelQueue` is served next, among those that have a backend.

Lines that wait for the same backends, as the adapters of one model mostly do, form a pool. If its
first line cannot go, none can, so a step looks at pools and not at every line.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from sortedcontainers import SortedList

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.queue.fair_queue import ModelQueue

Pool = frozenset[Backend]
_Entry = tuple[int, float, int, ModelQueue, Pool]


class ReadyQueues:
    """The lines that have a backend to wait for, by priority and then by age."""

    def __init__(self) -> None:
        self.lines: dict[ModelQueue, _Entry] = {}
        self._pools: dict[Pool, SortedList[_Entry]] = {}
        self._firsts: SortedList[_Entry] = SortedList()
        self.wanted: Counter[Backend] = Counter()  # By how many pools.
        self._sequence = count()

    def pools(self, closed: set[Backend]) -> Iterator[tuple[Pool, Iterator[ModelQueue]]]:
        """Yield those with a backend that is not `closed`, the most urgent first."""
        for *_, pool in self._firsts:
            if not pool <= closed:
                yield pool, (entry[3] for entry in self._pools[pool])
                if len(closed) == len(self.wanted):
                    return

    def add(self, line: ModelQueue, pool: Pool) -> None:
        if pool not in self._pools:
            self._pools[pool] = SortedList()
            self.wanted.update(pool)
        self._replace(None, line, pool)

    def update(self, line: ModelQueue) -> None:
        """Call after a request has joined or left the line."""
        if entry := self.lines.pop(line, None):
            self._replace(entry, line, entry[4])

    def _replace(self, old: _Entry | None, line: ModelQueue, pool: Pool) -> None:
        if entries := self._pools[pool]:
            self._firsts.remove(entries[0])
        if old:
            entries.remove(old)
        if line.lanes:
            self.lines[line] = (*line.urgency(), next(self._sequence), line, pool)
            entries.add(self.lines[line])
        if entries:
            self._firsts.add(entries[0])
        else:
            del self._pools[pool]
            for backend in pool:
                if (pools := self.wanted.pop(backend)) > 1:
                    self.wanted[backend] = pools - 1

"""The consistent-hash ring.

uhashring lays out each backend's points. They are kept and walked here, because uhashring
re-sorts the whole ring on every change and copies it on every walk.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from itertools import count

from sortedcontainers import SortedList
from uhashring import HashRing

from lbproxy.scheduler.backend import Backend
from lbproxy.vllm.prompt_hash import hash_text

# On a small ring a walk meets each backend many times before it has met all, so walks are kept.
_FEW_BACKENDS, _FEW_POINTS = 32, 8192
# A point's low bits number its backend: as pairs, points would burden the garbage collector.
_OWNER_BITS = 30
_OWNER_MASK = 2**_OWNER_BITS - 1


class Ring:
    """Backends' points on a circle of 64-bit keys."""

    def __init__(self, replication: int) -> None:
        self._replication = replication
        self._points: SortedList[int] = SortedList()
        self._points_of: dict[Backend, list[int]] = {}
        self._owners: dict[int, Backend] = {}
        self._numbers = count()
        self._few_keys = array("Q")
        self._walks: dict[int, list[Backend]] = {}

    def add(self, weights: Mapping[Backend, float]) -> None:
        for backend, weight in weights.items():
            self._owners[number := next(self._numbers)] = backend
            # Labels are "<name>-<number>", which no two backends can share.
            node = {backend.name: {"vnodes": max(1, round(self._replication * weight))}}
            keys = HashRing(node, hash_fn=hash_text).ring
            self._points_of[backend] = [key << _OWNER_BITS | number for key in keys]
        self._points.update(point for backend in weights for point in self._points_of[backend])
        self._forget_walks()

    def remove(self, backends: Collection[Backend]) -> None:
        for backend in backends:
            for point in self._points_of.pop(backend):
                self._points.remove(point)
            del self._owners[point & _OWNER_MASK]
        self._forget_walks()

    def _forget_walks(self) -> None:
        is_small = len(self._owners) <= _FEW_BACKENDS and len(self._points) <= _FEW_POINTS
        self._few_keys = array("Q", (p >> _OWNER_BITS for p in self._points) if is_small else ())
        self._walks = {}

    def walk(self, key: int, among: Collection[Backend]) -> Iterator[Backend]:
        """Yield each of `among` once, clockwise from `key`."""
        if len(among) <= 1:
            return iter(among)
        if not self._few_keys:
            return self._walk_from(key, among)
        if (walk := self._walks.get(start := bisect_left(self._few_keys, key))) is None:
            walk = self._walks[start] = list(self._walk_from(key, self._points_of))
        return filter(among.__contains__, walk)

    def _walk_from(self, key: int, among: Collection[Backend]) -> Iterator[Backend]:
        owners, seen = self._owners, set()
        for start in (key << _OWNER_BITS, 0):
            for point in self._points.irange(start):
                backend = owners[point & _OWNER_MASK]
                if backend not in seen and backend in among:
                    yield backend
                    seen.add(backend)
                    if len(seen) == len(among):
                        return

    def arcs(self, count: int) -> list[Backend]:
        """The owners of `count` evenly spaced keys: a picture of the ring."""
        keys = range(0, 2**64 - count, 2**64 // count) if self._owners else ()
        return [next(self._walk_from(key, self._points_of)) for key in keys]

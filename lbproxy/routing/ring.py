"""The consistent-hash ring.

uhashring lays out each backend's points. They are merged into sorted arrays here, because
uhashring re-sorts the whole ring on every change and copies it on every walk.
"""

from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping

from uhashring import HashRing

from lbproxy.routing.backend import Backend
from lbproxy.routing.describe import hash_text

# On a small ring a walk meets each backend many times before it has met all, so walks are kept.
_FEW_BACKENDS, _FEW_POINTS = 32, 8192


class Ring:
    def __init__(self, replication: int) -> None:
        self._replication = replication
        self._points = array("Q")
        self._owners: list[Backend] = []
        self._points_of: dict[Backend, array[int]] = {}
        self._walks: dict[int, list[Backend]] = {}

    def add(self, weights: Mapping[Backend, float]) -> None:
        for backend, weight in weights.items():
            # Labels are "<name>-<number>", which no two backends can share.
            node = {backend.name: {"vnodes": max(1, round(self._replication * weight))}}
            self._points_of[backend] = array("Q", HashRing(node, hash_fn=hash_text).ring)
        added = [(point, backend) for backend in weights for point in self._points_of[backend]]
        added.sort(key=lambda pair: pair[0])
        points, owners, start = array("Q"), [], 0
        for point, backend in added:
            end = bisect_left(self._points, point, start)
            points += self._points[start:end]
            owners += self._owners[start:end]
            points.append(point)
            owners.append(backend)
            start = end
        points += self._points[start:]
        owners += self._owners[start:]
        self._points, self._owners, self._walks = points, owners, {}

    def remove(self, backends: Collection[Backend]) -> None:
        gone = sorted(point for backend in backends for point in self._points_of.pop(backend))
        points, owners, start = array("Q"), [], 0
        for point in gone:
            end = bisect_left(self._points, point, start)
            points += self._points[start:end]
            owners += self._owners[start:end]
            start = end + 1
        points += self._points[start:]
        owners += self._owners[start:]
        self._points, self._owners, self._walks = points, owners, {}

    def walk(self, key: int, among: Collection[Backend]) -> Iterator[Backend]:
        """Yield each of `among` once, clockwise from `key`."""
        if len(among) <= 1:
            return iter(among)
        start = bisect_left(self._points, key)
        if len(self._points_of) > _FEW_BACKENDS or len(self._points) > _FEW_POINTS:
            return self._walk_from(start, among)
        if (walk := self._walks.get(start)) is None:
            walk = self._walks[start] = list(self._walk_from(start, self._points_of))
        return filter(among.__contains__, walk)

    def _walk_from(self, start: int, among: Collection[Backend]) -> Iterator[Backend]:
        owners, seen = self._owners, set()
        for position in range(start - len(owners), start):  # Negative positions wrap around.
            backend = owners[position]
            if backend not in seen and backend in among:
                yield backend
                seen.add(backend)
                if len(seen) == len(among):
                    return

    def arcs(self, count: int) -> list[Backend]:
        """The owners of `count` evenly spaced keys: a picture of the ring."""
        if not self._owners:
            return []
        keys = range(0, 2**64 - count, 2**64 // count)
        return [self._owners[bisect_left(self._points, key) - len(self._owners)] for key in keys]

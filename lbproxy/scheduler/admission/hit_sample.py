"""Compares the hits that a backend counts with those that a cache of a given size would give."""

from bisect import bisect_left
from collections import deque
from math import inf

import msgspec

MAX_UNCOUNTED = 1024  # Bounds memory while a backend's metrics cannot be read.
# Our token counts are estimates: the hits may be off by these shares of all tokens and of new ones.
SLACK, NEW_SLACK = 0.01, 0.2


class Lookup(msgspec.Struct, gc=False):
    """What one prompt should find in its backend's cache, as a function of the cache's size."""

    tokens: int
    repeated: int
    """The tokens that had been sent before, to any backend."""
    shared: int
    """Those that other live conversations keep cached."""
    own: int = 0
    """Those of its own previous turn. The cache has as many as it has room for under `depth`."""
    depth: int = 0
    refused: bool = False

    def hits(self, size: float) -> float:
        return self.shared + min(self.own, max(0, size - self.depth))

    def is_mostly_found(self, size: float) -> bool:
        return 2 * self.hits(size) >= self.tokens


class HitSample:
    """The prompts that a backend has started since `clear`, and the hits that it counted."""

    def __init__(self, now: float) -> None:
        self.uncounted: deque[Lookup] = deque(maxlen=MAX_UNCOUNTED)
        """Sent, but not yet in the backend's counters."""
        self.returning = 0.0
        """The share of the latest tokens sent that had been sent before."""
        self.clear(now)

    def clear(self, now: float) -> None:
        self.since = now
        self.tokens = 0
        self.was_congested = False
        self._sure = self._largest = 0
        self._queried = self._found = 0.0
        self._returns: list[Lookup] = []

    def note_arrival(self, lookup: Lookup, cache_tokens: int) -> None:
        weight = min(0.25, lookup.tokens / cache_tokens)
        self.returning += weight * (lookup.repeated / lookup.tokens - self.returning)

    def add_tiny(self, tokens: int, cached: int) -> None:
        self.tokens += tokens
        self._sure += cached

    def count(self, queried: float, found: float, waiting: float) -> None:
        """vLLM counts a prompt when it starts it, so those that still wait there are left out."""
        self._queried += queried
        self._found += found
        self.was_congested |= waiting > 0
        while len(self.uncounted) > waiting:
            if not (lookup := self.uncounted.popleft()).refused:
                self.tokens += lookup.tokens
                self._largest = max(self._largest, lookup.tokens)
                if lookup.own:
                    self._returns.append(lookup)
                else:
                    self._sure += lookup.shared

    @property
    def found(self) -> float | None:
        """In our own count of tokens. None if the backend has counted nothing."""
        return self._found / self._queried * self.tokens if self._queried else None

    @property
    def prefilled_again(self) -> float:
        """A lower bound on the tokens that it had been sent before, and yet did not find."""
        return self.hits(inf) - (self.found or 0) - self.margin()

    def hits(self, size: float) -> float:
        return self._sure + sum(lookup.hits(size) for lookup in self._returns)

    def margin(self) -> float:
        """The error of a right prediction: estimated counts, and one prompt counted late."""
        return self._largest + SLACK * self.tokens + NEW_SLACK * (self.tokens - self.hits(inf))

    def size_for(self, hits: float) -> int:
        """The smallest size that gives so many hits, or all that any size would."""
        deepest = max((lookup.depth + lookup.own for lookup in self._returns), default=0)
        sizes = range(0, deepest + 1, deepest // 256 + 1)
        return bisect_left(sizes, hits, key=self.hits) * sizes.step

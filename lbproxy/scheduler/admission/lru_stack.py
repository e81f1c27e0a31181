"""Tracks how deep a conversation lies in a backend's LRU cache: the tokens used since it was."""

from array import array
from bisect import bisect_right

GRAINS = 32  # A depth is known to within this part of the cache, or of itself if that is more.
MAX_LAYERS = 256  # Bounds the cost of a look-up; deep layers are merged past it.
PINNED = -1  # The stamp of an open request's tokens in a GPU's cache, which lie above all others.


class LruStack:
    """Token counts in layers by last use, the newest last."""

    __slots__ = ("_sizes", "_stamps", "pinned")

    def __init__(self) -> None:
        self.pinned = 0
        self._stamps, self._sizes = array("q", [0]), array("q", [0])

    def pin(self, tokens: int) -> int:
        self.pinned += tokens
        return PINNED

    def put(self, tokens: int, cache_tokens: int) -> int:
        """Lay tokens on top, and return the stamp by which to find them."""
        if self._sizes[-1] * GRAINS >= cache_tokens:
            if len(self._sizes) >= MAX_LAYERS:
                self._merge(cache_tokens)
            self._stamps.append(self._stamps[-1] + 1)
            self._sizes.append(0)
        self._sizes[-1] += tokens
        return self._stamps[-1]

    def take(self, stamp: int, tokens: int) -> None:
        if stamp == PINNED:
            self.pinned -= tokens
        else:
            self._sizes[bisect_right(self._stamps, stamp) - 1] -= tokens

    def depth(self, stamp: int, tokens: int) -> int:
        """The tokens above these, which are taken to lie in the middle of their layer."""
        if stamp == PINNED:
            return 0
        layer = bisect_right(self._stamps, stamp) - 1
        above = sum(self._sizes[layer + 1 :]) + (self._sizes[layer] - tokens) // 2
        return self.pinned + above

    def _merge(self, cache_tokens: int) -> None:
        stamps, sizes, depth = [self._stamps[-1]], [self._sizes[-1]], 0
        for stamp, size in zip(self._stamps[-2::-1], self._sizes[-2::-1], strict=True):
            is_thin = (sizes[-1] + size) * GRAINS <= max(cache_tokens, depth)
            if is_thin or len(sizes) >= MAX_LAYERS * 3 // 4:
                stamps[-1] = stamp
                sizes[-1] += size
            else:
                depth += sizes[-1]
                stamps.append(stamp)
                sizes.append(size)
        self._stamps, self._sizes = array("q", stamps[::-1]), array("q", sizes[::-1])

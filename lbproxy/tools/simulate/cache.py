"""A model of vLLM's KV cache: blocks in use are pinned, the rest are evicted oldest first.

An offload tier is a second LRU, in host memory, to which every prompt is copied.
"""

from bisect import bisect_left
from collections import OrderedDict
from itertools import pairwise

from lbproxy.scheduler.prompt import Prompt


class PrefixCache:
    """One engine's KV cache, by block hash."""

    def __init__(self, capacity: int, offload_capacity: int = 0) -> None:
        self.capacity = capacity
        self.pinned_tokens = 0
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, int] = OrderedDict()  # Each block with its tokens.
        self._idle_tokens = 0
        self._offloaded: OrderedDict[int, int] = OrderedDict()
        self._offload_capacity, self._offloaded_tokens = offload_capacity, 0

    def has_room(self, prompt: Prompt, output_tokens: int) -> bool:
        needed = prompt.tokens + output_tokens
        if self.pinned_tokens + needed <= self.capacity:
            return True
        in_use = bisect_left(prompt.blocks, True, key=lambda block: block not in self._users)
        shared = prompt.block_ends[in_use - 1] if in_use else 0
        return self.pinned_tokens + needed - shared <= self.capacity

    def cached_tokens(self, prompt: Prompt) -> int:
        """How many of the prompt's leading tokens are cached."""
        users, idle = self._users, self._idle
        found = bisect_left(prompt.blocks, True, key=lambda b: b not in users and b not in idle)
        return prompt.block_ends[found - 1] if found else 0

    def pin(self, prompt: Prompt, output_tokens: int) -> int:
        """Make room for a request, and return how many of its leading tokens were cached."""
        users, idle = self._users, self._idle
        hits, missed = 0, False
        for block, tokens in _sized(prompt):
            if block in users:
                users[block] += 1
            else:
                users[block] = 1
                self.pinned_tokens += tokens
                if block in idle:
                    self._idle_tokens -= idle.pop(block)
                else:
                    missed = True
            if not missed:
                hits += tokens
        self.grow(_private_tokens(prompt, output_tokens))
        return hits

    def grow(self, tokens: int) -> None:
        self.pinned_tokens += tokens
        while self._idle and self.pinned_tokens + self._idle_tokens > self.capacity:
            self._idle_tokens -= self._idle.popitem(last=False)[1]

    def offload(self, prompt: Prompt) -> int:
        """Copy a prompt to the offload tier, and return how many leading tokens were there."""
        if not self._offload_capacity:
            return 0
        found, offloaded = 0, self._offloaded
        for block, tokens in reversed(_sized(prompt)):
            if offloaded.pop(block, None) is None:
                found = 0
                self._offloaded_tokens += tokens
            else:
                found += tokens
            offloaded[block] = tokens
        while self._offloaded_tokens > self._offload_capacity:
            self._offloaded_tokens -= offloaded.popitem(last=False)[1]
        return found

    def unpin(self, prompt: Prompt, output_tokens: int) -> None:
        users = self._users
        self.pinned_tokens -= _private_tokens(prompt, output_tokens)
        for block, tokens in reversed(_sized(prompt)):  # So that tails are evicted before heads.
            if users[block] > 1:
                users[block] -= 1
            else:
                del users[block]
                self.pinned_tokens -= tokens
                self._idle[block] = tokens
                self._idle_tokens += tokens


def _sized(prompt: Prompt) -> list[tuple[int, int]]:
    sizes = [end - start for start, end in pairwise([0, *prompt.block_ends])]
    return list(zip(prompt.blocks, sizes, strict=True))


def _private_tokens(prompt: Prompt, output_tokens: int) -> int:
    return prompt.tokens - (prompt.block_ends[-1] if prompt.blocks else 0) + output_tokens

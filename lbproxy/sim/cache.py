"""A model of vLLM's KV cache: blocks in use are pinned, the rest are evicted oldest first."""

from collections import OrderedDict
from itertools import pairwise

from lbproxy.routing.prompt import Prompt


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pinned_tokens = 0
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, int] = OrderedDict()  # Each block with its tokens.
        self._idle_tokens = 0

    def has_room(self, prompt: Prompt, output_tokens: int) -> bool:
        needed = prompt.tokens + output_tokens
        if self.pinned_tokens + needed <= self.capacity:
            return True
        shared = sum(tokens for block, tokens in _sized(prompt) if block in self._users)
        return self.pinned_tokens + needed - shared <= self.capacity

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
        self.pinned_tokens += _private_tokens(prompt, output_tokens)
        while idle and self.pinned_tokens + self._idle_tokens > self.capacity:
            self._idle_tokens -= idle.popitem(last=False)[1]
        return hits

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

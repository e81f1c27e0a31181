"""Remembers which prefixes went to which backend, to predict what each has cached.

Consecutive blocks that have always travelled together form one `Run`, so a request costs a
look-up per fork in its history, not per block. Hashes are chained, so a run is found by its
first block and matched by its last, and no run needs to know its neighbours.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Iterator
from itertools import count, islice
from math import exp

import msgspec

from lbproxy.routing.backend import Backend
from lbproxy.routing.prompt import Prompt

MAX_BYTES = 128 << 20
_RUN_BYTES, _BLOCK_BYTES, _HOLDER_BYTES = 680, 9, 70  # About what CPython takes for each.
HEAT_MEMORY = 32  # Heat falls to 1/e in this many requests per backend.
DEMAND_MEMORY = 4  # Requests per backend for which a cache hit shows demand.
# Token counts are estimates, and forgetting what a backend still holds is the costlier mistake.
CAPACITY_MARGIN = 1.2


class Run(msgspec.Struct, eq=False, gc=False):
    blocks: "array[int]"
    tokens: int
    heat: float
    used_at: int
    holders: dict[int, int]
    """Cache ids, oldest first, each with that backend's `cache_written` when the run went there."""
    is_leaf: bool
    """A prompt ended with it, and no other run follows it."""


class Match:
    """The indexed runs with which a prompt starts."""

    __slots__ = ("blocks", "continues", "path", "tokens")

    def __init__(self) -> None:
        self.path: list[tuple[Run, int, int]] = []
        """Each run, with the prompt's blocks and tokens up to the end of what matched."""
        self.blocks = self.tokens = 0
        self.continues = False
        """Whether the prompt holds the whole of an earlier one that nothing has followed yet."""

    def cached_on(self, backend: Backend) -> int:
        """The leading tokens that the backend probably has."""
        cached, cache_id = 0, backend.cache_id
        oldest = backend.cache_written - CAPACITY_MARGIN * backend.cache_tokens
        for run, _, tokens in self.path:
            written = run.holders.get(cache_id)
            if written is None or written < oldest:
                break
            cached = tokens
        return cached


class Index:
    def __init__(self) -> None:
        self._by_first_block: dict[int, Run] = {}
        self._by_age: OrderedDict[Run, None] = OrderedDict()
        self._backends: dict[int, Backend] = {}
        self._cache_ids = count(1)
        self._requests = self._tokens = self._bytes = 0
        self._max_tokens = 0.0

    def __len__(self) -> int:
        return len(self._by_age)

    def resize(self, backends: Collection[Backend]) -> None:
        for backend in backends:
            backend.cache_id = backend.cache_id or next(self._cache_ids)
        self._backends = {backend.cache_id: backend for backend in backends}
        self._max_tokens = CAPACITY_MARGIN * sum(backend.cache_tokens for backend in backends)

    def forget(self, backend: Backend) -> None:
        if self._backends.pop(backend.cache_id, None):
            backend.cache_id = next(self._cache_ids)
            self._backends[backend.cache_id] = backend

    def heat(self, run: Run) -> float:
        age = self._requests - run.used_at
        return run.heat * exp(-age / (HEAT_MEMORY * (len(self._backends) or 1)))

    def in_demand(self, backend: Backend) -> bool:
        """Whether requests have lately come to the backend for what it has cached."""
        return self._requests < backend.in_demand_until

    def holders(self, run: Run, limit: int) -> Iterator[Backend]:
        """Of the last `limit` backends that the run went to, those that probably still have it."""
        return (
            backend
            for cache_id, written in islice(reversed(run.holders.items()), limit)
            if (backend := self._backends.get(cache_id))
            and backend.cache_written - written <= CAPACITY_MARGIN * backend.cache_tokens
        )

    def match(self, prompt: Prompt) -> Match:
        match, blocks, start = Match(), prompt.blocks, 0
        while start < len(blocks) and (run := self._by_first_block.get(blocks[start])):
            shared = _shared_blocks(run.blocks, blocks, start)
            start += shared
            match.blocks, match.tokens = start, prompt.block_ends[start - 1]
            match.path.append((run, start, match.tokens))
            if shared < len(run.blocks):
                break
            if run.is_leaf:
                match.continues = True
                break
        return match

    def record(self, prompt: Prompt, match: Match, backend: Backend, new_tokens: int) -> None:
        """Note that the prompt went to the backend. `match` must be the index's latest word."""
        self._requests += 1
        backend.cache_written += new_tokens
        if new_tokens < prompt.tokens:
            backend.in_demand_until = self._requests + DEMAND_MEMORY * len(self._backends)
        cache_id, written = backend.cache_id, backend.cache_written
        # Tails first, so that they are evicted before their heads.
        for run in reversed(self._runs_of(prompt, match, cache_id)):
            # Only forks make heat. A long chat, or many samples of one prompt, is best kept whole.
            run.heat = 1 if run.is_leaf else self.heat(run) + 1
            run.used_at = self._requests
            if run.holders.pop(cache_id, None) is None:
                self._make_room_for_holder(run)
            run.holders[cache_id] = written
            self._by_age.move_to_end(run)
        while self._by_age and (self._tokens > self._max_tokens or self._bytes > MAX_BYTES):
            run, _ = self._by_age.popitem(last=False)
            self._by_first_block.pop(run.blocks[0], None)
            self._tokens -= run.tokens
            self._bytes -= _RUN_BYTES + _BLOCK_BYTES * len(run.blocks)
            self._bytes -= _HOLDER_BYTES * len(run.holders)

    def _make_room_for_holder(self, run: Run) -> None:
        self._bytes += _HOLDER_BYTES
        if len(run.holders) >= len(self._backends):  # Then some have restarted or left.
            for cache_id in run.holders.keys() - self._backends.keys():
                del run.holders[cache_id]
                self._bytes -= _HOLDER_BYTES

    def _runs_of(self, prompt: Prompt, match: Match, cache_id: int) -> list[Run]:
        """Split, lengthen and add runs until some of them cover the prompt exactly."""
        runs = [run for run, _, _ in match.path]
        if runs:
            _, start, start_tokens = match.path[-2] if len(runs) > 1 else (None, 0, 0)
            if match.blocks - start < len(runs[-1].blocks):
                runs[-1] = self._split(runs[-1], match.blocks - start, match.tokens - start_tokens)
        if match.blocks == len(prompt.blocks):
            return runs
        blocks = array("Q", prompt.blocks[match.blocks :])
        tokens = prompt.block_ends[-1] - match.tokens
        self._tokens += tokens
        self._bytes += _BLOCK_BYTES * len(blocks)
        if match.continues and runs[-1].holders.keys() == {cache_id}:
            runs[-1].blocks += blocks
            runs[-1].tokens += tokens
            return runs
        if runs:
            runs[-1].is_leaf = False
        return [*runs, self._insert(Run(blocks, tokens, 0, 0, {}, is_leaf=True))]

    def _split(self, run: Run, blocks: int, tokens: int) -> Run:
        """Return the run's head as a new run; the tail keeps the old one's age."""
        head = Run(run.blocks[:blocks], tokens, run.heat, run.used_at, dict(run.holders), False)
        run.blocks, run.tokens = run.blocks[blocks:], run.tokens - tokens
        self._by_first_block[run.blocks[0]] = run
        return self._insert(head)

    def _insert(self, run: Run) -> Run:
        self._by_first_block[run.blocks[0]] = run
        self._by_age[run] = None
        self._bytes += _RUN_BYTES + _HOLDER_BYTES * len(run.holders)
        return run


def _shared_blocks(run: "array[int]", blocks: list[int], start: int) -> int:
    length = min(len(run), len(blocks) - start)
    if run[length - 1] == blocks[start + length - 1]:
        return length
    return bisect_left(range(length), True, key=lambda i: run[i] != blocks[start + i])

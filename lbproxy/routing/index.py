"""Remembers which prefixes went to which backend, to predict what each has cached.

Consecutive blocks that have always travelled together form one `Run`, so a request costs a
look-up per fork in its history, not per block. Hashes are chained, so a run is found by its
first block and matched by its last, and no run needs to know its neighbours.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection
from itertools import count
from math import exp

import msgspec

from lbproxy.routing.backend import Backend
from lbproxy.routing.prompt import Prompt

MAX_RUNS = 200_000
MAX_BLOCKS = 4_000_000
MAX_HOLDERS = 64
HEAT_MEMORY = 32  # Heat falls to 1/e in this many requests per backend.
# Forgetting what a backend still holds costs far more than remembering what it has evicted.
CAPACITY_MARGIN = 1.5


class Run(msgspec.Struct, eq=False, gc=False):
    blocks: "array[int]"
    tokens: int
    heat: float
    used_at: int
    holders: dict[int, int]
    """Cache ids, oldest first, each with that backend's `cache_written` when the run went there."""


class Match:
    """The indexed runs with which a prompt starts."""

    __slots__ = ("blocks", "path")

    def __init__(self) -> None:
        self.path: list[tuple[Run, int, int]] = []
        """Each run, with the prompt's blocks and tokens up to the end of what matched."""
        self.blocks = 0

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
        self._requests = self._blocks = self._tokens = 0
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

    def holders(self, run: Run, limit: int) -> list[Backend]:
        """The backends that the run went to last, latest first."""
        found = []
        for cache_id in reversed(run.holders):
            if backend := self._backends.get(cache_id):
                found.append(backend)
                if len(found) == limit:
                    break
        return found

    def match(self, prompt: Prompt) -> Match:
        match, blocks, start = Match(), prompt.blocks, 0
        while start < len(blocks) and (run := self._by_first_block.get(blocks[start])):
            shared = _shared_blocks(run.blocks, blocks, start)
            start += shared
            match.path.append((run, start, prompt.block_ends[start - 1]))
            if shared < len(run.blocks):
                break
        match.blocks = start
        return match

    def record(self, prompt: Prompt, match: Match, backend: Backend, new_tokens: int) -> None:
        """Note that the prompt went to the backend. `match` must be the index's latest word."""
        self._requests += 1
        backend.cache_written += new_tokens
        runs = self._runs_of(prompt, match)
        cache_id, written = backend.cache_id, backend.cache_written
        decay = -1 / (HEAT_MEMORY * (len(self._backends) or 1))
        for run in reversed(runs):  # Tails first, so that they are evicted before their heads.
            run.heat = run.heat * exp((self._requests - run.used_at) * decay) + 1
            run.used_at = self._requests
            holders = run.holders
            if holders.pop(cache_id, None) is None and len(holders) == MAX_HOLDERS:
                del holders[next(iter(holders))]
            holders[cache_id] = written
            self._by_age.move_to_end(run)
        while self._by_age and (
            self._tokens > self._max_tokens
            or self._blocks > MAX_BLOCKS
            or len(self._by_age) > MAX_RUNS
        ):
            run, _ = self._by_age.popitem(last=False)
            self._by_first_block.pop(run.blocks[0], None)
            self._blocks -= len(run.blocks)
            self._tokens -= run.tokens

    def _runs_of(self, prompt: Prompt, match: Match) -> list[Run]:
        """Split and add runs until some of them cover the prompt exactly."""
        runs, matched_tokens = [run for run, _, _ in match.path], 0
        if runs:
            _, start, start_tokens = match.path[-2] if len(runs) > 1 else (None, 0, 0)
            last, end, matched_tokens = match.path[-1]
            if end - start < len(last.blocks):
                runs[-1] = self._split(last, end - start, matched_tokens - start_tokens)
        if match.blocks < len(prompt.blocks):
            blocks = array("Q", prompt.blocks[match.blocks :])
            runs.append(self._insert(Run(blocks, prompt.block_ends[-1] - matched_tokens, 0, 0, {})))
            self._blocks += len(blocks)
            self._tokens += runs[-1].tokens
        return runs

    def _split(self, run: Run, blocks: int, tokens: int) -> Run:
        """Return the run's head as a new run; the tail keeps the old one's age."""
        head = Run(run.blocks[:blocks], tokens, run.heat, run.used_at, dict(run.holders))
        run.blocks, run.tokens = run.blocks[blocks:], run.tokens - tokens
        self._by_first_block[run.blocks[0]] = run
        return self._insert(head)

    def _insert(self, run: Run) -> Run:
        self._by_first_block[run.blocks[0]] = run
        self._by_age[run] = None
        return run


def _shared_blocks(run: "array[int]", blocks: list[int], start: int) -> int:
    length = min(len(run), len(blocks) - start)
    if run[length - 1] == blocks[start + length - 1]:
        return length
    return bisect_left(range(length), True, key=lambda i: run[i] != blocks[start + i])

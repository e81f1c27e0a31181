"""Remembers which prefixes went to which backend, to predict what each has cached.

Consecutive blocks that have always travelled together form one `Run`, so a request costs a
look-up per fork in its history, not per block. Hashes are chained, so a run is found by its
first block and matched by its last.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Iterator
from copy import copy
from itertools import count, islice
from math import exp

import msgspec

from lbproxy.scheduler.admission.evidence import Lookup
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.prompt import Prompt

MAX_BYTES, BYTES_PER_BACKEND = 128 << 20, 4 << 20
_RUN_BYTES, _BLOCK_BYTES, _HOLDER_BYTES = 900, 9, 70  # About what CPython takes for each.
HEAT_MEMORY = 32  # Heat falls to 1/e in this many requests per backend.
# Token counts are estimates, and forgetting what a backend still holds is the costlier mistake.
CAPACITY_MARGIN = 1.2


class Run(msgspec.Struct, eq=False, gc=False):
    blocks: "array[int]"
    tokens: int
    heat: float
    used_at: int
    holders: dict[int, int]
    """Cache ids, oldest first, each with that backend's `cache.written` when the run went there."""
    is_leaf: bool
    """A prompt ended with it, and no other run follows it."""
    parent: "Run | None"
    pins: dict[Backend, int]
    """The backends whose working sets it is in, by how many visits and following runs."""
    visit: "Visit | None" = None
    """The latest that included it."""

    def grow(self, tokens: int) -> None:
        self.tokens += tokens
        for backend in self.pins:
            backend.cache.working_set += tokens

    def pin(self, backend: Backend) -> None:
        run: Run | None = self
        while run and backend not in run.pins:
            run.pins[backend] = 1
            backend.cache.working_set += run.tokens
            run = run.parent
        if run:
            run.pins[backend] += 1

    def unpin(self, backend: Backend) -> None:
        run: Run | None = self
        while run and run.pins[backend] == 1:
            del run.pins[backend]
            backend.cache.working_set -= run.tokens
            run = run.parent
        if run:
            run.pins[backend] -= 1


class Visit(msgspec.Struct, eq=False, gc=False):
    """One request's part in a backend's working set."""

    backend: Backend
    cache_id: int
    run: Run | None
    """The last of its prompt; None once it is no longer live."""
    lookup: Lookup
    tokens: int
    session: int | None
    began_at: float
    before: "Visit | None"
    """While it is open, its conversation's previous turn."""
    ended_at: float | None = None
    own: int = 0
    """The tokens that it shares with nobody, until a later turn takes them over."""
    stamp: int = 0
    """Where those lie in the backend's `Recency`, once it has ended."""
    turns: int = 1
    """Of its conversation, since that became live."""
    returned: bool = False
    is_dismissed: bool = False
    leaving: int = 0
    """The tokens that it gave up before its pause was over."""


class Entry(msgspec.Struct, gc=False):
    """What one placement added to the index, should it have to be taken back."""

    prompt: Prompt
    backend: Backend
    known_blocks: int
    new_tokens: int
    visit: Visit | None = None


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
        cache = backend.cache
        cached, cache_id, oldest = 0, cache.id, cache.written - CAPACITY_MARGIN * cache.tokens
        for run, _, tokens in self.path:
            written = run.holders.get(cache_id)
            if written is None or written < oldest:
                break
            cached = tokens
        # A cache that overflows has no room for more than its working set.
        return min(cached, self.live_on(backend)) if cache.overflows else cached

    def sent_to(self, backend: Backend) -> int:
        """The leading blocks that have gone to the backend, however long ago."""
        sent = 0
        for run, blocks, _ in self.path:
            if backend.cache.id not in run.holders:
                break
            sent = blocks
        return sent

    def live_on(self, backend: Backend) -> int:
        """The leading tokens that are in the backend's working set."""
        for run, _, tokens in reversed(self.path):
            if backend in run.pins:
                return tokens
        return 0

    def live_tokens(self) -> int:
        return max((tokens for run, _, tokens in self.path if run.pins), default=0)


class Index:
    def __init__(self) -> None:
        self._by_first_block: dict[int, Run] = {}
        self._by_age: OrderedDict[Run, None] = OrderedDict()
        self._backends: dict[int, Backend] = {}
        self._cache_ids = count(1)
        self._requests = self._bytes = self._max_bytes = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def resize(self, backends: Collection[Backend]) -> None:
        for backend in backends:
            backend.cache.id = backend.cache.id or next(self._cache_ids)
        self._backends = {backend.cache.id: backend for backend in backends}
        self._max_bytes = min(MAX_BYTES, BYTES_PER_BACKEND * len(backends))

    def forget(self, backend: Backend) -> None:
        if self._backends.pop(backend.cache.id, None):
            backend.cache.restart(next(self._cache_ids))
            self._backends[backend.cache.id] = backend

    def heat(self, run: Run) -> float:
        age = self._requests - run.used_at
        return run.heat * exp(-age / (HEAT_MEMORY * (len(self._backends) or 1)))

    def holders(self, run: Run, limit: int) -> Iterator[Backend]:
        """Of the last `limit` backends that the run went to, those that probably still have it."""
        return (
            backend
            for cache_id, written in islice(reversed(run.holders.items()), limit)
            if (backend := self._backends.get(cache_id))
            and backend.cache.written - written <= CAPACITY_MARGIN * backend.cache.tokens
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

    def record(self, prompt: Prompt, match: Match, backend: Backend, new_tokens: int) -> list[Run]:
        """Note where the prompt went, and return its runs. `match` must be the latest word."""
        self._requests += 1
        backend.cache.written += new_tokens
        cache_id, written = backend.cache.id, backend.cache.written
        # Tails first, so that they are evicted before their heads.
        for run in reversed(runs := self._runs_of(prompt, match, cache_id)):
            # Only forks make heat. A long chat, or many samples of one prompt, is best kept whole.
            run.heat = 1 if run.is_leaf else self.heat(run) + 1
            run.used_at = self._requests
            if run.holders.pop(cache_id, None) is None:
                self._make_room_for_holder(run)
            run.holders[cache_id] = written
            self._by_age.move_to_end(run)
        while self._bytes > self._max_bytes and self._by_age:
            run, _ = self._by_age.popitem(last=False)
            self._by_first_block.pop(run.blocks[0], None)
            self._bytes -= _RUN_BYTES + _BLOCK_BYTES * len(run.blocks)
            self._bytes -= _HOLDER_BYTES * len(run.holders)
        return runs

    def retract(self, entry: Entry) -> None:
        """Take back a placement whose prompt was not prefilled, once its visit has ended."""
        prompt, backend, known = entry.prompt, entry.backend, entry.known_blocks
        backend.cache.written -= entry.new_tokens
        for run, end, _ in reversed(self.match(prompt).path):
            if end <= known or run.blocks[-1] != prompt.blocks[end - 1]:
                return
            if end - known < len(run.blocks):  # It had lengthened this run.
                del run.blocks[known - end :]
                self._bytes -= _BLOCK_BYTES * (end - known)
                run.grow(prompt.block_ends[known - 1] - prompt.block_ends[end - 1])
            elif backend not in run.pins and run.holders.pop(backend.cache.id, None) is not None:
                self._bytes -= _HOLDER_BYTES

    def last_holder(self, run: Run) -> Backend | None:
        """Where the run went last, however long ago."""
        return self._backends.get(next(reversed(run.holders), 0))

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
        self._bytes += _BLOCK_BYTES * len(blocks)
        if match.continues and runs[-1].holders.keys() == {cache_id}:
            runs[-1].blocks += blocks
            runs[-1].grow(tokens)
            return runs
        if runs:
            runs[-1].is_leaf = False
        leaf = Run(blocks, tokens, 0, 0, {}, True, runs[-1] if runs else None, {})
        return [*runs, self._insert(leaf)]

    def _split(self, run: Run, blocks: int, tokens: int) -> Run:
        """Return the run's head as a new run; the tail keeps the old one's age."""
        head = copy(run)
        head.blocks, head.tokens, head.is_leaf = run.blocks[:blocks], tokens, False
        head.holders, head.pins = dict(run.holders), dict.fromkeys(run.pins, 1)
        run.blocks, run.tokens, run.parent = run.blocks[blocks:], run.tokens - tokens, head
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

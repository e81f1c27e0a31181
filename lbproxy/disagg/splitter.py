"""The prefill pool, and the rule for which prompts are worth sending there. See docs/split.md.

A request always reserves a decoder first, through the usual scheduler and its queue. Its prefill
leg never waits in the proxy: it gets a backend at once, or the decoder computes the prompt itself.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from enum import StrEnum, auto
from itertools import chain
from math import inf, sqrt

from msgspec import structs

from lbproxy.scheduler.backend import Backend, Group, Standing
from lbproxy.scheduler.placement.candidates import Candidates, Choice
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation
from lbproxy.scheduler.scheduler import Scheduler

# A split may always delay the first token by this many of the prompt's own prefills. Even an idle
# decoder gains from it, since it may be given streams before such a prefill is over.
MIN_DELAY_FACTOR = 2


class Verdict(StrEnum):
    """Whether a request was split, or why not."""

    SPLIT = auto()
    SHORT = auto()
    UNSUPPORTED = auto()
    BACKLOG = auto()
    UNAVAILABLE = auto()
    PREFILL_FAILED = auto()
    NO_HANDLE = auto()
    TRANSFER_FAILED = auto()
    ABANDONED = auto()


class Splitter:
    """Has a scheduler for each pool, and reserves prefill backends. It does no I/O."""

    def __init__(self, decoders: Scheduler) -> None:
        self.decoders, self._policy = decoders, decoders.policy
        # The prefill budget and delay protect streams, and a prefill backend has none.
        unpaced = replace(self._policy, prefill_budget=None, prefill_delay_factor=0)
        self.prefillers = decoders.sibling(replace(unpaced, max_cache_wait=0, no_backend_wait=0))
        self.outcomes = Counter(dict.fromkeys(Verdict, 0))
        self._prefilling: defaultdict[Backend, dict[Reservation, Prompt]] = defaultdict(dict)
        """For each decoder, its requests whose prefill leg is under way."""

    def scheduler_of(self, backend: Backend) -> Scheduler:
        return self.prefillers if backend.is_prefiller else self.decoders

    def scheduler_for(self, model: str | None, only: list[Backend] | None = None) -> Scheduler:
        """Who takes a whole request: the decoders, unless the prefill pool is in better shape."""
        if only:
            return self.scheduler_of(only[0])
        pools = (self.decoders, self.prefillers)
        for pool in pools:
            if pool.backend_set.group(model).members:
                return pool
        reserves = (pool for pool in pools if pool.backend_set.serving(model, (Standing.RESERVE,)))
        paused = (pool for pool in pools if pool.backend_set.paused_until(model, None) == inf)
        return next(chain(reserves, paused), self.decoders)

    def is_long(self, prompt: Prompt, decoder: Reservation) -> bool:
        return self._uncached_tokens(prompt, decoder) > self._policy.split_threshold

    def book(
        self, prompt: Prompt, decoder: Reservation, barred: Collection[Backend] = ()
    ) -> Reservation | Verdict:
        """Reserve a prefill backend if that pays. Call `arrived` once it has ended, well or not."""
        placer, cap = self.prefillers.placer, self._policy.max_backend_inflight
        fit = [b for b in placer.backend_set.group(prompt.model).members if b not in barred]
        # Finished legs, whose blocks only wait for their decoder, do not count against the cap.
        free = [b for b in fit if not cap or b.inflight - b.prefill.decoding < cap]
        if (candidates := placer.candidates(prompt, Group(free), with_room=False)) is None:
            return Verdict.BACKLOG if fit else Verdict.UNAVAILABLE
        backend = _soonest(prompt, candidates)
        there = backend.backlog + prompt.tokens - candidates.cached_tokens(backend)
        if not self._pays(there, self._uncached_tokens(prompt, decoder), decoder):
            return Verdict.BACKLOG
        # As a stream, it counts as backlog until its reply, and we learn the speed from it.
        leg = structs.replace(prompt, stream=True)
        reservation = placer.grant(leg, candidates, Choice(backend, "prefill"))
        self._prefilling[decoder.backend][decoder] = prompt
        self.decoders.placer.skip_prefill(decoder)
        return reservation

    def arrived(self, decoder: Reservation, *, prefilled: bool) -> None:
        """The prefill leg has ended. If it failed, the decoder must compute the prompt itself."""
        coming = self._prefilling[decoder.backend]
        prompt = coming.pop(decoder)
        if not coming:
            del self._prefilling[decoder.backend]
        if not (prefilled or decoder.released):
            self.decoders.placer.restore_prefill(decoder, prompt.stream)

    def _pays(self, there: int, uncached: int, decoder: Reservation) -> bool:
        """Whether the split delays the first token by little enough, counted in tokens to prefill.

        `there` and `here` are what the prefill backend or the decoder would compute before it.
        A split spares each of the decoder's n other requests this prefill. Allowing a delay of n
        prefills would minimise their total time, but this request would wait very long. The square
        root of n gives nearly the same total.
        """
        backend = decoder.backend
        here = backend.backlog - decoder.pending_tokens + uncached
        return there - here <= uncached * (MIN_DELAY_FACTOR + sqrt(backend.load - 1))

    def _uncached_tokens(self, prompt: Prompt, decoder: Reservation) -> int:
        """The prompt's tokens that the decoder has not cached.

        The prefix index counts a prompt as cached even during its prefill leg. We correct that.
        """
        cached = decoder.cached_tokens
        for other, coming in self._prefilling.get(decoder.backend, {}).items():
            if (had := other.cached_tokens) < cached and _share_next_block(prompt, coming, had):
                cached = had
        return prompt.tokens - cached


def _share_next_block(one: Prompt, other: Prompt, tokens: int) -> bool:
    """Whether the prompts share the block that follows their first `tokens` tokens."""
    at = bisect_right(one.block_ends, tokens)
    return one.blocks[at : at + 1] == other.blocks[at : at + 1] != []


def _soonest(prompt: Prompt, candidates: Candidates) -> Backend:
    """The one with the fewest tokens to compute. Ties go by the ring, on which replicas agree."""
    owner = next(candidates.ring.walk(prompt.prefix_key or 0, candidates.backends))

    def cost(backend: Backend) -> tuple[float, bool]:
        uncached = prompt.tokens - candidates.cached_tokens(backend)
        return (backend.backlog + uncached) / backend.weight, backend is not owner

    return min(candidates.backends, key=cost)

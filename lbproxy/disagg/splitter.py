"""The prefill pool, and the rule for which prompts are worth sending there. See docs/split.md.

A request is always booked on a decoder first, by the usual scheduler and its queue. Its prefill
leg never waits in the proxy: it is booked at once, or the decoder computes the prompt itself.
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

LEAST_WORTH = 2  # Even an idle decoder may be given streams before its prefill is over.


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
    def __init__(self, decoders: Scheduler) -> None:
        self.decoders, self._policy = decoders, decoders.policy
        # What paces a decoder's prompts would only idle a backend that has nothing else to do.
        unpaced = replace(self._policy, prefill_budget=None, prefill_delay_factor=0)
        self.prefillers = decoders.sibling(replace(unpaced, max_cache_wait=0, no_backend_wait=0))
        self.outcomes = Counter(dict.fromkeys(Verdict, 0))
        self._coming: defaultdict[Backend, dict[Reservation, Prompt]] = defaultdict(dict)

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
        return self._lacks(prompt, decoder) > self._policy.split_threshold

    def book(
        self, prompt: Prompt, decoder: Reservation, barred: Collection[Backend] = ()
    ) -> Reservation | Verdict:
        """Book a prefill leg if it pays. Call `arrived` once it has ended, well or not."""
        placer, cap = self.prefillers.placer, self._policy.max_backend_inflight
        fit = [b for b in placer.backend_set.group(prompt.model).members if b not in barred]
        # Blocks that only wait for their decoder take no turn.
        free = [b for b in fit if not cap or b.inflight - b.prefill.decoding < cap]
        if (candidates := placer.candidates(prompt, Group(free), with_room=False)) is None:
            return Verdict.BACKLOG if fit else Verdict.UNAVAILABLE
        backend = _soonest(prompt, candidates)
        there = backend.backlog + prompt.tokens - candidates.cached_tokens(backend)
        if not self._pays(there, self._lacks(prompt, decoder), decoder):
            return Verdict.BACKLOG
        # As a stream, it is pending until its reply and teaches the backend's speed.
        leg = structs.replace(prompt, stream=True)
        reservation = placer.grant(leg, candidates, Choice(backend, "prefill"))
        self._coming[decoder.backend][decoder] = prompt
        self.decoders.placer.skip_prefill(decoder)
        return reservation

    def arrived(self, decoder: Reservation, *, prefilled: bool) -> None:
        coming = self._coming[decoder.backend]
        prompt = coming.pop(decoder)
        if not coming:
            del self._coming[decoder.backend]
        if not (prefilled or decoder.released):
            self.decoders.placer.restore_prefill(decoder, prompt.stream)

    def _pays(self, there: int, lacks: int, decoder: Reservation) -> bool:
        """`there` is the tokens that the prefill backend would compute before this first token.

        Every request on the decoder is spared the prefill. Counting each in full would minimise
        their summed time, at many times the wait for this one; the root gets nearly all of that.
        """
        backend = decoder.backend
        here = backend.backlog - decoder.pending_tokens + lacks
        return there - here <= lacks * (LEAST_WORTH + sqrt(backend.load - 1))

    def _lacks(self, prompt: Prompt, decoder: Reservation) -> int:
        """The index credits a decoder with a prompt at once, though its leg may take seconds."""
        cached = decoder.cached_tokens
        for other, coming in self._coming.get(decoder.backend, {}).items():
            if other.cached_tokens < cached and _agree_past(prompt, coming, other.cached_tokens):
                cached = other.cached_tokens
        return prompt.tokens - cached


def _agree_past(one: Prompt, other: Prompt, tokens: int) -> bool:
    at = bisect_right(one.block_ends, tokens)
    return one.blocks[at : at + 1] == other.blocks[at : at + 1] != []


def _soonest(prompt: Prompt, candidates: Candidates) -> Backend:
    """Ties go to the ring's choice, on which replicas of the proxy agree."""
    owner = next(candidates.ring.walk(prompt.prefix_key or 0, candidates.backends))

    def cost(backend: Backend) -> tuple[float, bool]:
        uncached = prompt.tokens - candidates.cached_tokens(backend)
        return (backend.backlog + uncached) / backend.weight, backend is not owner

    return min(candidates.backends, key=cost)

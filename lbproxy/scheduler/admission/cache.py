"""One backend's KV cache: its real size, and whether its conversations have outgrown it.

Reported sizes mislead: they leave out most offload tiers, hybrid models count other units, and our
token counts are estimates. So the size is only a first guess, which each `HitSample` corrects.
`Cache.overflows` is what starts and stops admission.
"""

from math import inf
from typing import NamedTuple

from lbproxy.scheduler.admission.hit_sample import HitSample
from lbproxy.scheduler.admission.lru_stack import LruStack
from lbproxy.scheduler.admission.payoff import Payoff

ASSUMED_TOKENS = 1_000_000  # Of a cache whose size is not given.
# Misses that would need a cache smaller than this have some other cause.
LEAST_SHARE_OF_GIVEN, LEAST_TOKENS = 0.25, 4096
LARGEST_CUT = 0.3  # Of the size, by one sample: a burst of misses must not empty the backend.
# While it is in demand, a size that proves right is raised by a step, which grows each time.
STEP_IF_MEASURED, STEP_IF_GIVEN, STEP_IF_GUESSED, LARGEST_STEP = 0.0002, 0.001, 0.05, 0.15
STEP_GROWTH = 1.3
# A sample's prompt tokens over the size. A smaller sample is mostly noise.
SMALLEST_SAMPLE, LARGEST_SAMPLE = 0.25, 2
# An offload tier is taken for this many times the given size at most, until its hits show more.
# The one measured on H100s (docs/simulator.md) had 3.9. Past it, admission does not wait for
# misses, which come only after every conversation has been prefilled once.
LIKELY_TIER = 4

FILL = 0.94  # Of a cache; the rest is for answers, and for conversations to grow into.
SETTLED = 1.1  # Above this, the backend is still working off what came before admission.
RETURNING = 0.6  # Traffic that repeats less of itself than this has no working set to protect.
# Shares of a backend's time spent on prefilling again: with requests queued there, and without.
WASTE, GROSS_WASTE = 0.15, 0.5
FOREIGN_TRAFFIC = 1.5  # With this many times our requests, a backend has other clients too.
MEMORY = 0.7  # Of those counts, from one reading to the next: one reading can be stale.


class Reading(NamedTuple):
    """A backend's metrics: prompt tokens since the last reading, and its requests now."""

    queried: float
    found: float
    running: float
    waiting: float
    offloaded: float = 0
    """The part of `found` that came from an offload tier."""


class Cache:
    """What we know of one backend's cache."""

    def __init__(self) -> None:
        self.tokens = ASSUMED_TOKENS
        """Its size, as far as it has been learnt."""
        self.given: int | None = None
        """Its size by the backend's metrics or the operator."""
        self.working_set = 0
        """The tokens of its live conversations, each shared prefix once."""
        self.leaving = 0
        """The tokens of those that have just given up their place."""
        self.overflows = False
        """Whether it evicts conversations that return, at a cost that admission can save."""
        self.has_foreign_traffic = False
        """Whether it runs requests that we know nothing of, in which case admission is off."""
        self.has_tier = False
        """Whether it has had hits in an offload tier."""
        self.wanted = False
        """Whether somebody has waited for it since the last reading."""

        self.id = 0  # Changes on a restart, which voids the index's entries for it.
        self.written = 0  # Tokens that have passed through it: the index's clock.
        self.lru = LruStack()
        self.sample: HitSample | None = None  # None until the backend has reported something.
        self.payoff = Payoff()

        self._step = STEP_IF_GUESSED
        self._has_shrunk = False
        self._ours = self._theirs = self._read_at = 0.0

    def resize(self, tokens: int | None) -> None:
        if tokens != self.given:
            self.given, self.tokens = tokens, tokens or ASSUMED_TOKENS
            self._step = STEP_IF_GIVEN if tokens else STEP_IF_GUESSED

    def restart(self, new_id: int) -> None:
        self.id, self.sample, self.has_tier = new_id, None, False

    def compare_requests(self, ours: float, theirs: float) -> None:
        """Take the requests that we know the backend to have, and those that it reports."""
        self._ours = MEMORY * self._ours + ours + 1
        self._theirs = MEMORY * self._theirs + theirs
        self.has_foreign_traffic = self._theirs > FOREIGN_TRAFFIC * self._ours

    def read(
        self, reading: Reading, now: float, token_seconds: float | None, pause: float, queued: bool
    ) -> None:
        """Learn from a reading, our own prefill times and the mean pause.

        `queued` says that requests wait for the backend in the proxy.
        """
        seconds, self._read_at = now - self._read_at, now
        if (sample := self.sample) is None:
            self.sample = HitSample(now)
            return
        sample.count(reading.queried, reading.found, reading.waiting)
        sample.was_congested |= queued
        self.has_tier |= reading.offloaded > 0
        self.payoff.time_prefill(
            reading.queried - reading.found, seconds, self.tokens, token_seconds
        )
        self.payoff.count_down(reading.queried / self.tokens)
        if self.has_foreign_traffic:
            self.overflows = False
            sample.clear(now)
            return
        self._consider_stopping(reading.queried, seconds)
        is_wanted, self.wanted = self.wanted, False
        if sample.tokens < SMALLEST_SAMPLE * min(self.tokens, 2 * self.working_set or inf):
            return
        waste = sample.prefilled_again * self.payoff.token_seconds
        is_gross = token_seconds is not None and waste > GROSS_WASTE * (now - sample.since)
        hurts = is_gross or (sample.was_congested and waste > WASTE * (now - sample.since))
        returns = sample.returning > RETURNING
        may_shrink = returns and (hurts or self.overflows) and not self.payoff.is_backing_off
        if sample.found is None or self._correct_size(sample, sample.found, may_shrink, is_wanted):
            sample.clear(now)
            self.overflows &= returns
        is_past_tier = queued and self.working_set > self._largest_likely_size()
        if (hurts or is_past_tier) and returns and self.working_set > FILL * self.tokens:
            self._consider_starting(pause)

    def _consider_starting(self, pause: float) -> None:
        tokens = self.tokens
        if self._has_unknown_tier and not self.overflows:
            # From above: too small a size keeps conversations from the depths that would show it.
            guess = min(self._largest_likely_size(), (1 - LARGEST_CUT) * self.working_set)
            tokens = max(tokens, round(guess))
        if self.payoff.is_likely(tokens, pause):
            self.overflows, self.tokens = True, tokens

    @property
    def _has_unknown_tier(self) -> bool:
        return self.has_tier and not self._has_shrunk

    def _largest_likely_size(self) -> float:
        if self._has_unknown_tier and self.given:
            return max(LIKELY_TIER * self.given, self.tokens / (1 - LARGEST_CUT))
        return inf

    def _consider_stopping(self, served: float, seconds: float) -> None:
        if not self.wanted or self.payoff.is_backing_off:
            self.overflows &= self.working_set >= self.tokens / 2
        elif self.working_set > SETTLED * self.tokens:
            self.payoff.start_anew()
        elif seconds and not self.payoff.pays(served, seconds, self.tokens):
            self._give_up()

    def _correct_size(
        self, sample: HitSample, found: float, may_shrink: bool, is_wanted: bool
    ) -> bool:
        """Move the size towards one that explains the hits. Return whether the sample is spent."""
        expected, margin = sample.hits(self.tokens), sample.margin()
        if found > expected + margin:
            self._grow(sample.size_for(min(found, sample.hits(inf)) - margin / 2))
        elif found < expected - margin and may_shrink:
            self._shrink(sample.size_for(found + margin / 2))
        elif sample.tokens < LARGEST_SAMPLE * self.tokens:
            return False
        elif found >= expected - margin / 2 and (is_wanted or self.tokens < (self.given or 0)):
            # A size that is too small keeps conversations from the depths that would show it.
            self.tokens += round(self._step * self.tokens)
            self._step = min(LARGEST_STEP, self._step * STEP_GROWTH)
        return True

    def _grow(self, tokens: int) -> None:
        if tokens > self.tokens:
            self._step = max(self._step, min(LARGEST_STEP, (tokens / self.tokens - 1) / 2))
            self.tokens = tokens

    def _shrink(self, tokens: int) -> None:
        in_use = min(self.tokens, self.working_set)
        self.tokens = min(self.tokens, max(tokens, round((1 - LARGEST_CUT) * in_use)))
        self._step, self._has_shrunk = STEP_IF_MEASURED, True
        self.payoff.start_anew()
        if self.tokens < (LEAST_SHARE_OF_GIVEN * self.given if self.given else LEAST_TOKENS):
            self.tokens = self.given or ASSUMED_TOKENS
            self._give_up()

    def _give_up(self) -> None:
        self.overflows = False
        self.payoff.give_up()

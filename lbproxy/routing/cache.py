"""One backend's cache: how large it really is, and whether its conversations have outgrown it.

Reported sizes mislead: they leave out most offload tiers, hybrid models count other units, and our
token counts are estimates. So the size is only a first guess, which `Evidence` corrects.
"""

from math import inf
from typing import NamedTuple

from lbproxy.routing.evidence import Evidence
from lbproxy.routing.recency import Recency

ASSUMED_TOKENS = 1_000_000  # Of a cache whose size is not given.
# Misses that would need a cache smaller than this have some other cause.
LEAST_SHARE_OF_GIVEN, LEAST_TOKENS = 0.25, 4096
LARGEST_CUT = 0.3
# While it is in demand, a size that proves right is raised by a step, which grows each time.
STEP_IF_MEASURED, STEP_IF_GIVEN, STEP_IF_GUESSED, LARGEST_STEP = 0.0002, 0.001, 0.05, 0.15
STEP_GROWTH = 1.3
SHORTEST_TRIAL, LONGEST_TRIAL = 0.25, 2  # In prompt tokens, over the size.

FILL = 0.94  # Of a cache; the rest is for answers, and for conversations to grow into.
RETURNING = 0.6  # Traffic that repeats less of itself than this has no working set to protect.
# Shares of a backend's time spent on prefilling again: with requests queued there, and without.
WASTE, GROSS_WASTE = 0.15, 0.5
STRANGERS = 1.5  # With this many times our requests, a backend has clients that we cannot hold.
MEMORY = 0.7  # Of those counts, from one reading to the next.


class Reading(NamedTuple):
    """From a backend: prompt tokens since the last reading, and its requests now."""

    queried: float
    found: float
    running: float
    waiting: float


class Cache:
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
        """Whether it has been seen to lose conversations, and cannot afford to."""
        self.wanted = False
        """Whether somebody has lately waited for it."""
        self.token_seconds = 0.0
        """The time that it takes to prefill a token."""

        self.id = 0  # Changes on a restart, which voids the index's entries for it.
        self.written = 0  # Tokens that have passed through it: the index's clock.
        self.recency = Recency()
        self.evidence: Evidence | None = None  # None until the backend has reported something.

        self._step = STEP_IF_GUESSED
        self._is_futile = False
        self._ours = self._theirs = 0.0
        self._missed = self._missing_since = 0.0
        self._best_token_seconds = inf

    def resize(self, tokens: int | None) -> None:
        if tokens != self.given:
            self.given, self.tokens = tokens, tokens or ASSUMED_TOKENS
            self._step = STEP_IF_GIVEN if tokens else STEP_IF_GUESSED

    def restart(self, new_id: int) -> None:
        self.id, self.evidence = new_id, None

    def read(self, reading: Reading, load: int, token_seconds: float | None, now: float) -> None:
        """`load` is what we know to be open there; `token_seconds` is from its first tokens."""
        if (evidence := self.evidence) is None:
            self.evidence = Evidence()
            self.evidence.clear(now)
            self._missed, self._missing_since = 0, now
            return
        evidence.count(reading.queried, reading.found, reading.waiting)
        self._time_prefill(reading.queried - reading.found, token_seconds or inf, now)
        self._ours = MEMORY * self._ours + load + 1
        self._theirs = MEMORY * self._theirs + reading.running + reading.waiting
        if not self.wanted and self.working_set < self.tokens / 2:
            self.overflows = False
        found = evidence.found
        if self._theirs > STRANGERS * self._ours:
            self.overflows = False
            evidence.clear(now)
        elif evidence.tokens >= SHORTEST_TRIAL * min(self.tokens, 2 * self.working_set or inf):
            waste = (evidence.repeated - (found or 0)) * self.token_seconds
            is_gross = token_seconds is not None and waste > GROSS_WASTE * (now - evidence.since)
            hurts = is_gross or (evidence.was_congested and waste > WASTE * (now - evidence.since))
            if found is None or self._judge(evidence, found, hurts):
                evidence.clear(now)

    def _judge(self, evidence: Evidence, found: float, hurts: bool) -> bool:
        """Return whether the evidence is used up."""
        returns = evidence.returning > RETURNING
        expected = evidence.hits(self.tokens)
        doubt, is_over = evidence.doubt(expected), True
        if found > expected + doubt:
            most = min(found, evidence.hits(inf))
            if (size := evidence.size_for(most - doubt / 2)) > self.tokens:
                self._step = max(self._step, min(LARGEST_STEP, (size / self.tokens - 1) / 2))
                self.tokens = size
        elif found < expected - doubt and returns and (hurts or self.overflows):
            self._shrink(evidence.size_for(found + doubt / 2))
        elif is_over := evidence.tokens >= LONGEST_TRIAL * self.tokens:
            self.overflows &= returns
            if found >= expected - doubt / 2:
                self._probe()
            self.wanted = False
        if hurts and returns and self.working_set > FILL * self.tokens and not self._is_futile:
            self.overflows = True
        return is_over

    def _shrink(self, fitting: int) -> None:
        self._step = STEP_IF_MEASURED
        if self._is_futile:
            return
        in_use = min(self.tokens, self.working_set)
        self.tokens = min(self.tokens, max(fitting, round((1 - LARGEST_CUT) * in_use)))
        if self.tokens < (LEAST_SHARE_OF_GIVEN * self.given if self.given else LEAST_TOKENS):
            self.tokens, self.overflows, self._is_futile = self.given or ASSUMED_TOKENS, False, True

    def _probe(self) -> None:
        """A size that is too small keeps conversations from the depths that would show it."""
        self._is_futile = False
        if self.wanted or self.tokens < (self.given or 0):
            self.tokens += round(self._step * self.tokens)
            self._step = min(LARGEST_STEP, self._step * STEP_GROWTH)

    def _time_prefill(self, missed: float, token_seconds: float, now: float) -> None:
        """Calls that are not streamed show no first token, but the best rate seen is a bound."""
        self._missed += missed
        if self._missed >= self.tokens / 2:
            seconds = (now - self._missing_since) / self._missed
            self._best_token_seconds = min(self._best_token_seconds, seconds)
            self._missed, self._missing_since = 0, now
        if (best := min(2 * token_seconds, self._best_token_seconds)) < inf:
            self.token_seconds = best

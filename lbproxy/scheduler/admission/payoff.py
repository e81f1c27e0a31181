"""Judges whether admission gets more from a backend than prefilling for everybody would.

It pays only if refilling the cache takes longer than a typical pause between turns. Otherwise the
few admitted conversations leave the GPU idle. Admission is tried where that looks likely, measured
while it runs, and backed off from if it does not pay.
"""

from math import inf

# Refilling the cache must take this many mean pauses. At 1, admission would only break even.
LEAST_PAUSES = 1.5
# These are in prompt tokens over the cache's size. A trial spans several turns of each resident.
TRIAL = 3
FIRST_BACKOFF, BACKOFF_GROWTH, LONGEST_BACKOFF = 32, 4, 512  # Or a failed trial would soon recur.
# Prompt tokens served, over those that it could have prefilled. A clear gain resets the backoff.
LEAST_GAIN, CLEAR_GAIN = 1.0, 1.5
WITH_DECODING = 1.2  # Prefill is slower beside decoding than a lone prompt's first token shows.


class Payoff:
    """One backend's prefill speed, and the result of trying admission on it."""

    def __init__(self) -> None:
        self.token_seconds = 0.0
        """The time that it takes to prefill a token, beside decoding. 0 until it is known."""
        self._best_token_seconds = inf
        self._missed = self._missed_seconds = 0.0
        self._served = self._served_seconds = 0.0
        self._backoff, self._next_backoff = 0.0, FIRST_BACKOFF

    @property
    def is_backing_off(self) -> bool:
        return self._backoff > 0

    def is_likely(self, cache_tokens: int, mean_pause: float) -> bool:
        refill_seconds = cache_tokens * self.token_seconds
        return not self.is_backing_off and refill_seconds >= LEAST_PAUSES * mean_pause

    def time_prefill(
        self, missed: float, seconds: float, cache_tokens: int, by_first_tokens: float | None
    ) -> None:
        """Take the best rate seen: a backend that thrashes does little but prefill."""
        self._missed += missed
        self._missed_seconds += seconds
        if self._missed >= cache_tokens / 2:
            token_seconds = self._missed_seconds / self._missed
            self._best_token_seconds = min(self._best_token_seconds, token_seconds)
            self._missed = self._missed_seconds = 0
        if (best := min(self._best_token_seconds, WITH_DECODING * (by_first_tokens or inf))) < inf:
            self.token_seconds = best

    def pays(self, served: float, seconds: float, cache_tokens: int) -> bool:
        """False once it serves fewer prompt tokens, hits included, than it could prefill."""
        self._served += served
        self._served_seconds += seconds
        if self._served < TRIAL * cache_tokens:
            return True
        gain = self._served * self.token_seconds / self._served_seconds
        self._served, self._served_seconds = self._served / 2, self._served_seconds / 2
        if gain > CLEAR_GAIN:
            self._next_backoff = FIRST_BACKOFF
        return gain >= LEAST_GAIN

    def start_anew(self) -> None:
        self._served = self._served_seconds = 0

    def give_up(self) -> None:
        self._backoff = self._next_backoff
        self._next_backoff = min(LONGEST_BACKOFF, self._next_backoff * BACKOFF_GROWTH)
        self.start_anew()

    def count_down(self, tokens_over_size: float) -> None:
        self._backoff = max(0, self._backoff - tokens_over_size)

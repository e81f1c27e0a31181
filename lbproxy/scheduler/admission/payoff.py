"""Whether holding conversations back gets more from a backend than prefilling for everybody.

It does not where prefill is quick beside the pauses: the few that fit then leave the backend idle.
"""

from math import inf

# Residents send a cacheful in each pause at the most, so prefilling one must take longer than that.
LEAST_PAUSES = 1.5
TRIAL = 3  # In cachefuls of prompt tokens, as are the rests.
FIRST_REST, REST_GROWTH, LONGEST_REST = 32, 4, 512
LEAST_GAIN, CLEAR_GAIN = 1.0, 1.5
WITH_DECODING = 1.2  # First tokens show the pace of a backend that does little but prefill.


class Payoff:
    def __init__(self) -> None:
        self.token_seconds = 0.0
        """The time that it takes to prefill a token, beside decoding. 0 until it is known."""
        self._best_token_seconds = inf
        self._missed = self._missed_seconds = 0.0
        self._served = self._served_seconds = 0.0
        self._rest, self._next_rest = 0.0, FIRST_REST

    @property
    def is_resting(self) -> bool:
        return self._rest > 0

    def is_likely(self, cache_tokens: int, mean_pause: float) -> bool:
        refill_seconds = cache_tokens * self.token_seconds
        return not self.is_resting and refill_seconds >= LEAST_PAUSES * mean_pause

    def time_prefill(
        self, missed: float, seconds: float, cache_tokens: int, by_first_tokens: float | None
    ) -> None:
        """The best rate seen is near the true one, once the backend has been past the cliff."""
        self._missed += missed
        self._missed_seconds += seconds
        if self._missed >= cache_tokens / 2:
            token_seconds = self._missed_seconds / self._missed
            self._best_token_seconds = min(self._best_token_seconds, token_seconds)
            self._missed = self._missed_seconds = 0
        if (best := min(self._best_token_seconds, WITH_DECODING * (by_first_tokens or inf))) < inf:
            self.token_seconds = best

    def pays(self, served: float, seconds: float, cache_tokens: int) -> bool:
        """Judge by the prompt tokens that it serves while others wait for it."""
        self._served += served
        self._served_seconds += seconds
        if self._served < TRIAL * cache_tokens:
            return True
        gain = self._served * self.token_seconds / self._served_seconds
        self._served, self._served_seconds = self._served / 2, self._served_seconds / 2
        if gain > CLEAR_GAIN:
            self._next_rest = FIRST_REST
        return gain >= LEAST_GAIN

    def start_anew(self) -> None:
        self._served = self._served_seconds = 0

    def give_up(self) -> None:
        self._rest = self._next_rest
        self._next_rest = min(LONGEST_REST, self._next_rest * REST_GROWTH)
        self.start_anew()

    def rest(self, cachefuls: float) -> None:
        self._rest = max(0, self._rest - cachefuls)

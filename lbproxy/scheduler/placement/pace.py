"""Learns from times to first token what no count shows.

A backend whose first tokens keep coming later than its queue explains is slow. A first token that
comes before the prompt could have been prefilled means that the backend had it cached without our
knowing, which is the sign of other replicas of the proxy.
"""

from math import exp

from lbproxy.scheduler.backend import Backend

OVERHEAD_TOKENS = 500  # The network and the step under way take about as long as this many.
MEMORY = 50  # Evidence falls to 1/e in this many first tokens per backend.
MAX_OUTLIER = 5  # One stall must not brand a backend.
DOUBT_SECONDS = 1.0  # Lateness that is small beside this is taken for noise.
TOLERANCE = 1.1
MAX_SLOWNESS = 3.0

TELLING_TOKENS = 1000  # A shorter prefill is lost in the overhead.
EARLY = 0.5
EARLY_MEMORY = 0.995
CONVINCING_SHARE = 0.05


class Pace:
    def __init__(self) -> None:
        self.fleet_size = 1
        self.unseen_hits = 0.2
        """From 0 to 1: how sure we are that something else fills the caches too."""
        self._samples = 0
        self._seconds = self._tokens = 0.0
        self._telling = self._early = 0.0

    def slowness(self, backend: Backend) -> float:
        """How many times longer than the fleet it takes; exactly 1 unless that is clear."""
        record = backend.prefill
        fade = self._fade(self._samples - record.timed_at)
        ratio = (record.taken * fade + DOUBT_SECONDS) / (record.expected * fade + DOUBT_SECONDS)
        return min(MAX_SLOWNESS, max(1.0, ratio / TOLERANCE))

    def observe(self, backend: Backend, own_tokens: int, all_tokens: int, seconds: float) -> None:
        """A first token took `seconds`. `all_tokens` counts the prompts ahead of it too."""
        record, tokens = backend.prefill, all_tokens + OVERHEAD_TOKENS
        self._samples += 1
        if self._seconds:
            per_token = self._seconds / self._tokens
            if own_tokens >= TELLING_TOKENS and record.expected:
                usual = per_token * record.taken / record.expected  # A fast backend is not early.
                self._note(early=seconds < EARLY * usual * (own_tokens + OVERHEAD_TOKENS))
            seconds = min(seconds, MAX_OUTLIER * per_token * tokens)
            fade = self._fade(self._samples - record.timed_at)
            record.taken = record.taken * fade + seconds
            record.expected = record.expected * fade + per_token * tokens
            record.timed_at = self._samples
            record.lags = record.taken > TOLERANCE * record.expected
        fade = self._fade(1)
        self._seconds = self._seconds * fade + seconds
        self._tokens = self._tokens * fade + tokens

    def _note(self, *, early: bool) -> None:
        self._telling = self._telling * EARLY_MEMORY + 1
        self._early = self._early * EARLY_MEMORY + early
        share = (self._early + 0.2) / (self._telling + 20)  # As if 1 in 100 had been seen before.
        self.unseen_hits = min(1.0, share / CONVINCING_SHARE)

    def _fade(self, samples: int) -> float:
        return exp(-samples / (MEMORY * self.fleet_size))

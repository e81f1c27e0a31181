"""Learns two things from times to first token: which backends are slow, and if we are alone.

A backend whose first tokens keep coming later than its backlog explains is slow. A first token
that comes before the prompt could have been prefilled means that the backend had it cached without
our knowing, which is the sign of other replicas of the proxy.
"""

from math import exp

from lbproxy.scheduler.backend import Backend

OVERHEAD_TOKENS = 500  # The network and the step under way take about as long as this many.
MEMORY = 50  # A sample's weight falls to 1/e in this many first tokens per backend.
MAX_OUTLIER = 5  # Times the expected time. Without it, one stall marks a backend as slow.
DOUBT_SECONDS = 1.0  # Lateness that is small beside this is taken for noise.
TOLERANCE = 1.1  # Equal backends differ this much by chance.
MAX_SLOWNESS = 3.0  # A slow backend must still get some requests, or it could not recover.

MIN_TIMED_TOKENS = 1000  # A shorter prefill is lost in the overhead.
EARLY = 0.5  # A first token in under this share of the usual time was a cache hit.
EARLY_MEMORY = 0.995  # About the last 200 prompts count.
CONVINCING_SHARE = 0.05  # With so many of them early, other replicas are taken for certain.


class FirstTokenTimes:
    """The fleet's times to first token, against which each backend's are judged."""

    def __init__(self) -> None:
        self.fleet_size = 1
        self.unseen_hits = 0.2
        """From 0 to 1: how sure we are that something else fills the caches too."""
        self._samples = 0
        self._seconds = self._tokens = 0.0
        self._timed = self._early = 0.0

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
            if own_tokens >= MIN_TIMED_TOKENS and record.expected:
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
        self._timed = self._timed * EARLY_MEMORY + 1
        self._early = self._early * EARLY_MEMORY + early
        share = (self._early + 0.2) / (self._timed + 20)  # As if 1 in 100 had been seen before.
        self.unseen_hits = min(1.0, share / CONVINCING_SHARE)

    def _fade(self, samples: int) -> float:
        return exp(-samples / (MEMORY * self.fleet_size))

"""A backend's prefill speed, and the state that `PREFILL_DELAY_FACTOR` needs."""

from statistics import median

from lbproxy.scheduler.clock import Timer

# Too high a guess only weakens the pacing. Too low a one invents a backlog that moves chats away.
_ASSUMED_TOKENS_PER_SECOND = 100_000
_MEMORY = 0.9  # About the last ten samples count.
_COLD_SAMPLES = 15  # Enough for a median that ignores a stall or an unexpected hit.


class PrefillState:
    """How fast one backend prefills, learnt from first tokens and from its metrics."""

    __slots__ = (
        "_cold", "_is_timed", "_seconds", "_tokens", "batch_started", "decoding", "expected",
        "lags", "rest", "taken", "timed_at",
    )  # fmt: skip

    def __init__(self) -> None:
        self.decoding = 0  # Open requests that are past their prefill.
        self.batch_started = 0.0  # When the backend last went from no pending prompt to some.
        self.rest: Timer | None = None  # Runs while new prompts leave the backend to its decoding.
        # Kept by `FirstTokenTimes`: the seconds that its first tokens took, and should have taken.
        self.taken = self.expected = 0.0
        self.timed_at = 0
        self.lags = self._is_timed = False
        # A ratio of sums, so that short prompts, whose time is mostly overhead, weigh little.
        self._tokens = 256.0
        self._seconds = self._tokens / _ASSUMED_TOKENS_PER_SECOND
        self._cold: list[float] = []

    def learn_cold(self, tokens: int, seconds: float) -> None:
        """Learn from a prompt that was new to the backend and had no other ahead of it."""
        self._cold.append(seconds / tokens)
        del self._cold[:-_COLD_SAMPLES]

    def token_seconds(self) -> float | None:
        if self._cold:
            return median(self._cold)
        return self.seconds_for(1) if self._is_timed else None

    def learn(self, tokens: float, seconds: float) -> None:
        self._is_timed = True
        self._tokens = self._tokens * _MEMORY + tokens
        self._seconds = self._seconds * _MEMORY + seconds

    def seconds_for(self, tokens: int) -> float:
        return tokens * self._seconds / self._tokens

"""Limits retries to a share of recent requests, so that they cannot multiply an overload."""

from collections.abc import Callable
from math import exp

SHARE = 0.2
ALLOWANCE = 10
MEMORY_SECONDS = 10.0


class RetryBudget:
    def __init__(self, time: Callable[[], float]) -> None:
        self._time = time
        self._at = time()
        self._requests = self._retries = 0.0

    def note_request(self) -> None:
        self._fade()
        self._requests += 1

    def spend(self) -> bool:
        self._fade()
        if self._retries + 1 > SHARE * self._requests + ALLOWANCE:
            return False
        self._retries += 1
        return True

    def refund(self, retries: int) -> None:
        self._retries = max(0.0, self._retries - retries)

    def _fade(self) -> None:
        now = self._time()
        if now - self._at > 0.1:
            kept = exp((self._at - now) / MEMORY_SECONDS)
            self._at, self._requests, self._retries = (
                now,
                self._requests * kept,
                self._retries * kept,
            )

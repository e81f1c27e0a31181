"""Limits retries to a share of recent requests, so that they cannot multiply an overload."""

import asyncio
import contextlib
from collections.abc import Callable
from math import exp

SHARE = 0.2
ALLOWANCE = 10
MEMORY_SECONDS = 10.0
_FADE_SECONDS = 0.1


class RetryBudget:
    """Counts recent requests and retries. A retry that succeeds is refunded."""

    def __init__(self, time: Callable[[], float]) -> None:
        self._time = time
        self._at = time()
        self._requests = self._retries = 0.0
        self._waiting, self._refunded = asyncio.Lock(), asyncio.Event()

    def note_request(self) -> None:
        self._fade()
        self._requests += 1

    def spend(self) -> bool:
        self._fade()
        if self._retries + 1 > SHARE * self._requests + ALLOWANCE:
            return False
        self._retries += 1
        return True

    async def spend_in_turn(self) -> None:
        """Wait until there is room. Refunds then let retries go as fast as they succeed."""
        async with self._waiting:
            while not self.spend():
                self._refunded.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_FADE_SECONDS):
                        await self._refunded.wait()

    def refund(self, retries: int) -> None:
        self._refunded.set()
        self._retries = max(0.0, self._retries - retries)

    def _fade(self) -> None:
        now = self._time()
        if now - self._at > _FADE_SECONDS:
            kept = exp((self._at - now) / MEMORY_SECONDS)
            self._at, self._requests, self._retries = (
                now,
                self._requests * kept,
                self._retries * kept,
            )

"""Spaces out reads of models and metrics, which cost both sides far more than a probe."""

import asyncio
from collections import deque

READS_PER_SECOND = 50  # Over the whole fleet, so that a large one cannot keep the proxy busy.
_GAP = 1.05 / READS_PER_SECOND  # A little wider, so that jitter cannot fit one more in a second.


class Pacer:
    """A rate limiter with two queues. Urgent reads go first."""

    def __init__(self) -> None:
        self._urgent: deque[asyncio.Future[None]] = deque()
        self._routine: deque[asyncio.Future[None]] = deque()
        self._busy = False

    async def turn(self, urgent: bool) -> None:
        turn = asyncio.get_running_loop().create_future()
        (self._urgent if urgent else self._routine).append(turn)
        if not self._busy:
            self._release_next()
        await turn

    def _release_next(self) -> None:
        self._busy = False
        while queue := self._urgent or self._routine:
            if not (turn := queue.popleft()).done():
                turn.set_result(None)
                self._busy = True
                asyncio.get_running_loop().call_later(_GAP, self._release_next)
                return

"""Spaces out reads of models and metrics, which cost both sides far more than a probe."""

import asyncio
from collections import deque

READS_PER_SECOND = 50
_GAP = 1.05 / READS_PER_SECOND  # A little wider, so that jitter cannot fit one more in a second.


class Pacer:
    def __init__(self) -> None:
        self._urgent: deque[asyncio.Future[None]] = deque()
        self._routine: deque[asyncio.Future[None]] = deque()
        self._busy = False

    async def turn(self, urgent: bool) -> None:
        turn = asyncio.get_running_loop().create_future()
        (self._urgent if urgent else self._routine).append(turn)
        if not self._busy:
            self._admit()
        await turn

    def _admit(self) -> None:
        self._busy = False
        while line := self._urgent or self._routine:
            if not (turn := line.popleft()).done():
                turn.set_result(None)
                self._busy = True
                asyncio.get_running_loop().call_later(_GAP, self._admit)
                return

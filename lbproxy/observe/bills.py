"""What each tenant has used of each model: since the start, and in the last minutes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from copy import copy
from operator import sub

from msgspec.structs import astuple

from lbproxy.misses.totals import Prefill
from lbproxy.observe.slices import in_slices

STEP_SECONDS = 5
MINUTE_STEPS = 60 // STEP_SECONDS
MINUTES = 5

Account = tuple[str, str]
"""A model and a tenant, as the metrics label them."""


class Bill(Prefill):
    """Requests and tokens of one tenant on one model."""

    output: int = 0
    audio_seconds: int = 0
    # The parts of the prompt, cached and output tokens that no backend reported.
    estimated_prompt: int = 0
    estimated_cached: int = 0
    estimated_output: int = 0
    predicted: int = 0
    """The uncached tokens of requests whose backends reported no cached ones."""
    model: str = ""
    tenant: str = ""

    def since(self, earlier: "Bill") -> "Bill":
        bill = Bill(*map(sub, astuple(self)[:-2], astuple(earlier)[:-2]))
        bill.model, bill.tenant = self.model, self.tenant
        return bill


class Bills:
    """Keeps a copy of each bill from before its first change in a step.

    So the dashboard's figures cost nothing for the tenants that are idle, who may be thousands.
    """

    def __init__(self) -> None:
        self.totals: dict[Account, Bill] = {}
        self._before_step: dict[Account, Bill] = {}
        self._before_steps = deque([self._before_step], maxlen=MINUTE_STEPS + 1)
        self._before_minutes: deque[dict[Account, Bill]] = deque(maxlen=MINUTES - 1)
        self._steps = 0

    def to_change(self, account: Account) -> Bill:
        if account not in self._before_step:
            empty = Bill(model=account[0], tenant=account[1])
            self._before_step[account] = copy(self.totals.setdefault(account, empty))
        return self.totals[account]

    def drop(self, model: str) -> None:
        for bills in (self.totals, *self._before_steps, *self._before_minutes):
            for account in [account for account in bills if account[0] == model]:
                del bills[account]

    def end_step(self) -> None:
        if len(self._before_steps) > MINUTE_STEPS:  # The oldest step leaves the last minute.
            if self._steps % MINUTE_STEPS == 0:
                self._before_minutes.append({})
            self._steps += 1
            minute = self._before_minutes[-1]
            for account in (oldest := self._before_steps[0]).keys() - minute.keys():
                minute[account] = oldest[account]
        self._before_step = {}
        self._before_steps.append(self._before_step)

    def last_minute(self) -> AsyncIterator[Bill]:
        return self._since(self._before_steps)

    def last_minutes(self) -> AsyncIterator[Bill]:
        """The last four to five minutes: they leave a whole minute at a time."""
        return self._since([*self._before_minutes, *self._before_steps])

    async def _since(self, periods: Iterable[dict[Account, Bill]]) -> AsyncIterator[Bill]:
        earliest: dict[Account, Bill] = {}
        for period in reversed(list(periods)):
            if period:
                earliest |= period
                await asyncio.sleep(0)
        async for accounts in in_slices(earliest):
            for account in accounts:
                if bill := self.totals.get(account):
                    yield bill.since(earliest[account])

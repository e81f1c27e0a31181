"""Tells the stall judge which backends have requests open, and whether anything arrives."""

import asyncio

from lbproxy.core.contract import Control, Outcome
from lbproxy.fleet.stalls import Activity, report_interval
from lbproxy.proxy.exchange import Exchange


class Watch:
    """A sweep over the open exchanges, because a timer for each would cost on every event."""

    def __init__(self, control: Control, stall_timeout: float) -> None:
        self.exchanges: set[Exchange] = set()
        self._control, self._stall_timeout = control, stall_timeout

    async def run(self) -> None:
        reported = False
        while self._stall_timeout:
            await asyncio.sleep(report_interval(self._stall_timeout))
            if (activity := self._sweep()) or reported:
                self._control.report(activity)
            reported = bool(activity)

    def abandon(self, backend: str, begun_too: bool) -> None:
        for exchange in [each for each in self.exchanges if each.backend == backend]:
            if begun_too or not exchange.flowing:
                exchange.fail(Outcome.STALLED)

    def _sweep(self) -> dict[str, Activity]:
        activity: dict[str, Activity] = {}
        for exchange in self.exchanges:
            if (seen := activity.get(exchange.backend)) is None:
                seen = activity[exchange.backend] = Activity()
            if exchange.pieces != exchange.pieces_seen:
                exchange.pieces_seen, seen.progressed = exchange.pieces, True
            if exchange.paused:  # It waits for its client, not for the backend.
                continue
            if exchange.streamed:
                seen.oldest_stream = min(seen.oldest_stream, exchange.since)
            else:
                seen.oldest_call = min(seen.oldest_call, exchange.since)
        return activity

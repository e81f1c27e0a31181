"""Tells the stall judge which backends have requests open, and whether anything arrives."""

import asyncio

from lbproxy.core.contract import Core, Outcome
from lbproxy.fleet.stalls import Activity, report_interval
from lbproxy.proxy.answer import Answer


class Watch:
    """A sweep over the open answers, because a timer for each would cost on every event."""

    def __init__(self, core: Core, stall_timeout: float) -> None:
        self.answers: set[Answer] = set()
        self._core, self._stall_timeout = core, stall_timeout

    async def run(self) -> None:
        reported = False
        while self._stall_timeout:
            await asyncio.sleep(report_interval(self._stall_timeout))
            if (activity := self._sweep()) or reported:
                self._core.report(activity)
            reported = bool(activity)

    def abandon(self, backend: str, begun_too: bool) -> None:
        for answer in [each for each in self.answers if each.backend == backend]:
            if begun_too or not answer.flowing:
                answer.fail(Outcome.STALLED)

    def _sweep(self) -> dict[str, Activity]:
        activity: dict[str, Activity] = {}
        for answer in self.answers:
            if (seen := activity.get(answer.backend)) is None:
                seen = activity[answer.backend] = Activity()
            if answer.pieces != answer.pieces_seen:
                answer.pieces_seen, seen.progressed = answer.pieces, True
            if answer.paused:  # It waits for its client, not for the backend.
                continue
            if answer.streamed:
                seen.oldest_stream = min(seen.oldest_stream, answer.since)
            else:
                seen.oldest_call = min(seen.oldest_call, answer.since)
        return activity

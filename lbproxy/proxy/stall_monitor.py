"""Tells the stall judge which backends have requests open, and whether anything arrives."""

import asyncio
from collections.abc import Sequence
from math import inf

from lbproxy.dispatch.contract import Core, Outcome
from lbproxy.fleet.fleet import Scope
from lbproxy.fleet.stalls import Activity, report_interval
from lbproxy.proxy.upstream_response import UpstreamResponse

_PACED_PIECES = 4  # Fewer may be one token, and the events that open a stream.


class StallMonitor:
    """A sweep over the open answers, because a timer for each would cost on every event."""

    def __init__(self, core: Core, stall_timeout: float) -> None:
        self.answers: set[UpstreamResponse] = set()
        self._core, self._interval = core, report_interval(stall_timeout)
        self._transfer_seconds = stall_timeout / 2 or inf  # Before its decoder seems stalled.

    async def run(self) -> None:
        reported = False
        while True:
            await asyncio.sleep(self._interval)
            if (activity := self._sweep()) or reported:
                self._core.report(activity)
            reported = bool(activity)

    def abandon(self, backend: str, scope: Scope, answer_ids: Sequence[str]) -> None:
        for answer in list(self.answers):
            transfer = answer.call.transfer if answer.verdict is None else None
            if scope is Scope.TRANSFERS:
                goes = answer.backend == backend and bool(transfer or answer.call.needs.is_leg)
            elif answer.backend == backend:
                goes = scope is Scope.ALL or not answer.flowing
            else:
                goes = transfer is not None and transfer.source == backend
            if goes:
                answer.fail(Outcome.STALLED)

    def _sweep(self) -> dict[str, Activity]:
        activity: dict[str, Activity] = {}
        now, latest = asyncio.get_running_loop().time(), dict[str, float]()
        for answer in self.answers:
            if (seen := activity.get(answer.backend)) is None:
                seen = activity[answer.backend] = Activity()
            if answer.pieces != answer.pieces_seen:
                answer.pieces_seen, answer.seen_at, seen.progressed = answer.pieces, now, True
            if answer.paused:  # It waits for its client, not for the backend.
                continue
            if answer.streamed:
                seen.oldest_stream = min(seen.oldest_stream, answer.since)
                pulls = answer.verdict is None and answer.call.transfer
                if pulls and now - answer.since > self._transfer_seconds:
                    answer.fail(Outcome.STALLED)
            else:
                seen.oldest_call = min(seen.oldest_call, answer.since)
            if not seen.progressed and answer.pieces >= _PACED_PIECES:
                gap = (answer.seen_at - answer.since) / answer.pieces
                seen.token_gap = max(seen.token_gap, gap)
                latest[answer.backend] = max(latest.get(answer.backend, 0), answer.seen_at)
        for answer in self.answers if latest else ():
            # A prompt that was sent after the streams had stopped is not what stopped them.
            if not answer.pieces and answer.since < latest.get(answer.backend, 0) + self._interval:
                seen = activity[answer.backend]
                seen.longest_prefill = max(seen.longest_prefill, answer.lease.uncached)
        return activity

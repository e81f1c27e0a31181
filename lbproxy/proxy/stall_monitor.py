"""Tells the core which backends have requests open here, and whether anything arrives."""

import asyncio
from collections.abc import Sequence
from math import inf

from lbproxy.dispatch.contract import Core
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.fleet.fleet import Scope
from lbproxy.fleet.stalls import Activity, report_interval
from lbproxy.proxy.upstream_response import UpstreamResponse

_PACED_EVENTS = 4  # Fewer may be one token, and the events that open a stream.
_RESPONSES_PER_TURN = 500  # A sweep over thousands of streams must not delay their events.


class StallMonitor:
    """Sweeps over the open responses, because a timer for each would cost on every event."""

    def __init__(self, core: Core, stall_timeout: float) -> None:
        self.responses: set[UpstreamResponse] = set()
        self._core, self._interval = core, report_interval(stall_timeout)
        self._transfer_seconds = stall_timeout / 2 or inf  # Before its decoder seems stalled.

    async def run(self) -> None:
        reported = False
        while True:
            await asyncio.sleep(self._interval)
            if (activity := await self._sweep()) or reported:
                self._core.report(activity)
            reported = bool(activity)

    def abandon(self, backend: str, scope: Scope, answer_ids: Sequence[str]) -> None:
        """Carry out the core's verdict on a backend."""
        for response in list(self.responses):
            is_there, has_begun = response.backend == backend, response.parser.has_begun
            transfer = None if has_begun else response.request.transfer
            if scope is Scope.ABORTED:
                if is_there:
                    response.parser.expect_abort(answer_ids)
                continue
            if scope is Scope.TRANSFERS:
                goes = is_there and bool(transfer or response.request.needs.is_leg)
            elif is_there:
                goes = scope is Scope.ALL or not has_begun
            else:
                goes = transfer is not None and transfer.source == backend
            if goes:
                response.give_up(Outcome.STALLED)

    async def _sweep(self) -> dict[str, Activity]:
        activity: dict[str, Activity] = {}
        last_event: dict[str, float] = {}  # On the backends whose streams have all stopped.
        prefilling: list[UpstreamResponse] = []
        now = asyncio.get_running_loop().time()
        for count, response in enumerate(list(self.responses), 1):
            if count % _RESPONSES_PER_TURN == 0:
                await asyncio.sleep(0)
            if response not in self.responses:
                continue
            if (seen := activity.get(response.backend)) is None:
                seen = activity[response.backend] = Activity()
            if (pace := response.pace) is None:
                seen.without_output += 1
                self._note_waiting(response, seen, now)
                prefilling.append(response)
                continue
            seen.with_output += 1
            if (events := response.events) != pace.events_seen:
                pace.events_seen, pace.seen_at, seen.progressed = events, now, True
                response.lease.note_output(events)
            if response.is_paused:  # It waits for its client, not for the backend.
                continue
            seen.oldest_stream = min(seen.oldest_stream, pace.since)
            if not seen.progressed and (paced := events - pace.events_before) >= _PACED_EVENTS:
                seen.token_gap = max(seen.token_gap, (pace.seen_at - pace.since) / paced)
                last_event[response.backend] = max(
                    last_event.get(response.backend, 0), pace.seen_at
                )
        for response in prefilling:
            # A prompt that was sent after the streams had stopped is not what stopped them.
            if response.sent_at < last_event.get(response.backend, -inf) + self._interval:
                seen = activity[response.backend]
                seen.longest_prefill = max(seen.longest_prefill, response.lease.uncached)
        return activity

    def _note_waiting(self, response: UpstreamResponse, seen: Activity, now: float) -> None:
        """For a request that has had no output yet."""
        if response.is_paused:
            return
        if not (response.is_stream or response.request.needs.prompt.stream):
            seen.oldest_call = min(seen.oldest_call, response.sent_at)
            return
        seen.oldest_stream = min(seen.oldest_stream, response.sent_at)
        if response.request.transfer and now - response.sent_at > self._transfer_seconds:
            response.give_up(Outcome.STALLED)

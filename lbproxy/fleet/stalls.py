"""Finds engines that have stopped while their server still answers.

A backend is silent from the later of its last token and the start of its oldest open request.
After half the timeout we note vLLM's token counters, and at the timeout we look again. If they
moved, it is working for someone else and our requests are only queued. If not, a silent stream
proves a stall. A call that is not streamed is silent by nature, so it proves one only if the
counters were seen to stand still, or the server has stopped answering probes as well.
"""

import asyncio
from collections.abc import Mapping

import msgspec

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member


class Activity(msgspec.Struct, gc=False, array_like=True):
    """What one process has open on one backend. Times are the event loop's."""

    progressed: bool = False
    oldest_stream: float = float("inf")
    oldest_call: float = float("inf")


def report_interval(stall_timeout: float) -> float:
    return min(1.0, stall_timeout / 8)


class StallJudge:
    def __init__(self, fleet: Fleet, timeout: float) -> None:
        self._fleet, self._timeout = fleet, timeout
        self._loop = asyncio.get_running_loop()
        self._reports: dict[int, Mapping[str, Activity]] = {}
        self._inquiries: dict[Member, asyncio.Task[None]] = {}

    def report(self, activity: Mapping[str, Activity], reporter: int) -> None:
        self._reports[reporter] = activity
        if not activity:
            del self._reports[reporter]
        for name, seen in activity.items():
            if (member := self._fleet.by_name.get(name)) is None:
                continue
            if seen.progressed:
                member.last_token = self._loop.time()
            elif member not in self._inquiries and max(self._silence(member)) >= self._timeout / 2:
                self._inquiries[member] = asyncio.create_task(self._inquire(member))

    def _silence(self, member: Member) -> tuple[float, float]:
        """How long the backend has been silent to streams, and to other calls."""
        seen = [report.get(member.name) or Activity() for report in self._reports.values()]
        stream = min((each.oldest_stream for each in seen), default=float("inf"))
        call = min((each.oldest_call for each in seen), default=float("inf"))
        now = self._loop.time()
        return now - max(member.last_token, stream), now - max(member.last_token, call)

    async def _inquire(self, member: Member) -> None:
        try:
            before, _ = await asyncio.gather(self._tokens(member), asyncio.sleep(self._timeout / 2))
            # The pause lets the news of a last-moment token arrive.
            after, _ = await asyncio.gather(
                self._tokens(member), asyncio.sleep(1.5 * report_interval(self._timeout))
            )
        finally:
            del self._inquiries[member]
        counted = before is not None and after is not None
        to_streams, to_calls = self._silence(member)
        unresponsive = member.health.state is State.SILENT and member.stats and member.stats.tokens
        if counted and before != after:
            member.last_token = self._loop.time()
        elif to_streams >= self._timeout or (
            to_calls >= self._timeout and (counted or unresponsive)
        ):
            member.health.stalled(self._loop.time())
            member.sync()
            self._fleet.abandon(member, begun_too=True)
            member.last_token = self._loop.time()

    async def _tokens(self, member: Member) -> float | None:
        timeout = min(2.0, self._timeout / 4)
        stats = await self._fleet.prober.read_metrics(member, urgent=True, timeout=timeout)
        return stats.tokens if stats else None

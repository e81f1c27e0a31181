"""Whether the requests that are open now get tokens. Their records come only when they end."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import Any

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.fleet.stalls import REPORT_SECONDS, Activity

# Longer than all but the largest prefills. The page of a large fleet polls every 5 s, and must
# still show a hang within 20.
HANG_SECONDS = 12
FLOW_SECONDS = 3 * REPORT_SECONDS


class Liveness:
    """Follows the reports that each relay makes every second on its open requests."""

    def __init__(self, fleet: Fleet, served: Callable[[], int]) -> None:
        """`served` counts the requests that have ended well."""
        self._served, self._served_before = served, 0
        self._fleet, self._time = fleet, asyncio.get_running_loop().time
        self._reports: dict[int, Mapping[str, Activity]] = {}
        self._flowed_at: dict[str, float] = {}
        self._counters: dict[str, tuple[float, float]] = {}
        """The tokens that each backend's engine has counted, and when that last changed."""
        self._quiet_since = inf
        """Since then requests have been open, and no backend has shown any work."""

    def report(self, activity: Mapping[str, Activity], reporter: int) -> None:
        now, members = self._time(), self._fleet.by_name
        self._reports[reporter] = activity
        for name, seen in activity.items():
            if seen.progressed:
                self._flowed_at[name], self._quiet_since = now, inf
            if (member := members.get(name)) and member.stats and member.stats.tokens is not None:
                tokens, _ = self._counters.setdefault(name, (member.stats.tokens, -inf))
                if tokens != member.stats.tokens:
                    self._counters[name], self._quiet_since = (member.stats.tokens, now), inf
        if (served := self._served()) != self._served_before:
            self._served_before, self._quiet_since = served, inf
        self._quiet_since = min(self._quiet_since, now) if any(self._open()) else inf

    def end_step(self) -> None:
        in_use = {name for report in self._reports.values() for name in report}
        for known in (self._flowed_at, self._counters):
            for name in known.keys() - in_use:
                del known[name]

    def streaming(self) -> int:
        """The open streams that have output, on backends that are sending some now."""
        since = self._time() - FLOW_SECONDS
        flowing = (s for m, s in self._open() if self._flowed_at.get(m.name, -inf) >= since)
        return sum(seen.with_output for seen in flowing)

    def summary(self) -> dict[str, Any]:
        open_now = [*self._open()]
        quiet = self._time() - self._quiet_since
        return {
            "awaiting_first_token": sum(seen.without_output for _, seen in open_now),
            "quiet_seconds": quiet if quiet >= HANG_SECONDS else None,
            "is_hanging": quiet >= HANG_SECONDS and any(_can_tell(*each) for each in open_now),
        }

    def hanging(self) -> dict[str, float]:
        """The backends whose open requests get nothing, with for how many seconds."""
        now, hanging = self._time(), dict[str, float]()
        for member, seen in self._open():
            _, counted_at = self._counters.get(member.name, (0, -inf))
            oldest = min(seen.oldest_stream, seen.oldest_call)
            silence = now - max(oldest, member.last_token, counted_at)
            if silence >= HANG_SECONDS and _can_tell(member, seen):
                hanging[member.name] = max(silence, hanging.get(member.name, 0))
        return hanging

    def _open(self) -> Iterator[tuple[Member, Activity]]:
        """Leaves out paused backends, and streams that wait only for their clients to read."""
        for report in self._reports.values():
            for name, seen in report.items():
                member = self._fleet.by_name.get(name)
                waits = min(seen.oldest_stream, seen.oldest_call) < inf
                if member and waits and not member.is_paused:
                    yield member, seen


def _can_tell(member: Member, seen: Activity) -> bool:
    """A call that is not streamed is silent even when all is well, so it needs more evidence."""
    has_counters = member.stats is not None and member.stats.tokens is not None
    return seen.oldest_stream < inf or has_counters or member.health.misses > 0

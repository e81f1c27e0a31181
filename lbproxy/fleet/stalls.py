"""Finds backends that have stopped, so that no request waits on one.

A backend is silent from the later of its last token and the start of its oldest open request. It
is allowed a silence of

    2 s                     if it is known to be down
    3 s or more             if streams that kept a pace have stopped: see `_allowed_by_pace`
    60 s or more            if it recomputes its requests after a pause or a control call
    10 s or more            if decoders wait for it to prefill: see `_allowed_to_prefill`
    the stall timeout       otherwise

The clock stands still while it is paused, or works on a call through `/admin/fleet`.

Halfway there we note vLLM's token counters, and at the end we look again. If they moved, it is
working for someone else and our requests are only queued. If they stood still it is stalled, unless
it says that it is paused. Without counters, only the stall timeout or being down proves anything,
and a call that is not streamed proves it only if probes go unanswered too.
"""

import asyncio
from collections.abc import Mapping
from math import inf

import msgspec

from lbproxy.fleet.fleet import Fleet, Scope
from lbproxy.fleet.health import State
from lbproxy.fleet.member import RECOMPUTE_REPORTS, Member

REPORT_SECONDS = 1.0  # How often each process reports its `Activity`.
DOWN_SECONDS = 2.0  # A server that is shutting down has closed its port, but may still send tokens.
# Streams that kept a pace count as stopped after both this time and this many of their usual gaps.
FROZEN_SECONDS, MISSED_TOKENS = 3.0, 20
RECOMPUTE_SECONDS = 60.0  # If the stall timeout is shorter. A guess: we do not see the contexts.
PREFILL_SECONDS, PREFILL_MARGIN = 10.0, 4  # A prefill server gets 10 s, and 4 times our estimate.
# On a CPU, 27 tokens are prefilled in the time of one decoded; on a GPU, hundreds.
PREFILLED_PER_STEP = 16
_UNANSWERING = (State.SILENT, State.DOWN)


class Activity(msgspec.Struct, gc=False, array_like=True):
    """What one process has open on one backend. Times are the event loop's."""

    progressed: bool = False
    """Whether any output has arrived since the last report."""
    oldest_stream: float = inf
    oldest_call: float = inf
    """When the oldest request that is not streamed was sent."""
    token_gap: float = 0.0
    """The mean time between tokens of the slowest stream that has shown a pace."""
    longest_prefill: int = 0
    """The most uncached tokens of a request that has no output, and may be what delays the rest."""
    with_output: int = 0
    without_output: int = 0
    """The open requests that have had output, and those that wait for their first."""


def report_interval(stall_timeout: float) -> float:
    return min(REPORT_SECONDS, (stall_timeout or inf) / 8)


class StallJudge:
    """Takes the processes' reports, and gives up the requests of a backend that has stalled."""

    def __init__(self, fleet: Fleet, timeout: float) -> None:
        self._fleet, self._timeout = fleet, timeout or inf
        self._interval = report_interval(timeout)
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
            if is_excused := _is_excused(member):
                member.expect_recompute(self._loop.time())
            elif member.recomputing:
                member.recomputing = (
                    member.recomputing - 1 if seen.progressed else RECOMPUTE_REPORTS
                )
            if seen.progressed or is_excused:
                member.last_token = self._loop.time()
                if inquiry := self._inquiries.pop(member, None):
                    inquiry.cancel()
                continue
            if member.endpoint not in self._fleet.members:  # Nobody else probes it any more.
                self._fleet.prober.probe_soon(member)
            silence, allowed, _ = self._assess(member)
            if member not in self._inquiries and silence >= allowed / 2 - self._interval / 2:
                self._inquiries[member] = asyncio.create_task(self._inquire(member))

    def _assess(self, member: Member) -> tuple[float, float, float]:
        """Return its silence, the silence that it is allowed, and its silence to streams alone."""
        seen = [report[member.name] for report in self._reports.values() if member.name in report]
        stream = min((each.oldest_stream for each in seen), default=inf)
        oldest = min([stream, *(each.oldest_call for each in seen)])
        now, since = self._loop.time(), member.last_token
        return now - max(since, oldest), self._allowed(member, seen), now - max(since, stream)

    def _allowed(self, member: Member, seen: list[Activity]) -> float:
        if member.recomputing and member.health.state not in _UNANSWERING:
            return max(self._timeout, RECOMPUTE_SECONDS)
        allowed = DOWN_SECONDS if member.health.state is State.DOWN else inf
        if self._timeout < inf and member.stats and member.stats.tokens is not None:
            allowed = min(allowed, _allowed_by_pace(member, seen))
        if _is_awaited(member):
            allowed = min(allowed, _allowed_to_prefill(member, self._timeout))
        return min(allowed, self._timeout)

    async def _inquire(self, member: Member) -> None:
        """Compare its token counters over the rest of the silence. Cancelled if a token comes."""
        timeout, prober = min(1.0, self._timeout / 4), self._fleet.prober
        try:
            prober.probe_soon(member)
            before = await self._tokens(member, timeout)
            silence, allowed, _ = self._assess(member)
            while 0 < silence < allowed:  # What is allowed shrinks if a probe finds it down.
                await asyncio.sleep(min(self._interval, allowed - silence))
                silence, allowed, _ = self._assess(member)
            # The sleep gives the report of a last-moment token time to arrive.
            after, *_ = await asyncio.gather(
                self._tokens(member, timeout),
                prober.read_pause(member, timeout),
                asyncio.sleep(self._interval),
            )
        finally:
            if self._inquiries.get(member) is asyncio.current_task():
                del self._inquiries[member]
        silence, allowed, to_streams = self._assess(member)
        counted = before is not None and after is not None
        unanswering = member.health.state in _UNANSWERING
        proven = counted or unanswering or to_streams >= self._timeout or _is_awaited(member)
        # A frozen server gives no counters, but one that is merely busy would in the end.
        proven |= before is after is None and member.health.misses > 0 and allowed < self._timeout
        if _is_excused(member) or (counted and before != after):
            member.last_token = self._loop.time()
        elif silence >= allowed and proven:
            member.health.stalled(self._loop.time())
            member.sync()
            self._fleet.abandon(member, Scope.ALL)
            member.last_token = self._loop.time()

    async def _tokens(self, member: Member, timeout: float) -> float | None:
        stats = await self._fleet.prober.read_metrics(member, urgent=True, timeout=timeout)
        return stats.tokens if stats else None


def _is_excused(member: Member) -> bool:
    """vLLM's engine stops for a control call, but its HTTP server goes on answering probes."""
    return member.is_paused or (member.in_control_call and member.health.state not in _UNANSWERING)


def _is_awaited(member: Member) -> bool:
    """Whether decode servers wait for it to prefill a prompt, or to hand over its blocks."""
    return bool(member.legs or member.leases)


def _allowed_to_prefill(member: Member, timeout: float) -> float:
    """At most half the timeout, so that we give up before a waiting decoder seems stalled."""
    if member.health.state is State.SILENT:
        return min(DOWN_SECONDS, timeout / 2)
    if not member.has_served or timeout == inf:  # Its speed is unknown.
        return timeout / 2
    expected = member.backend.prefill.seconds_for(member.backend.backlog)
    return min(PREFILL_SECONDS + PREFILL_MARGIN * expected, timeout / 2)


def _allowed_by_pace(member: Member, seen: list[Activity]) -> float:
    """Without chunked prefill, every stream stops for the whole of a prompt's prefill."""
    if not (gap := max((each.token_gap for each in seen), default=0)):
        return inf
    of_other_replicas = member.backend.peer_load.tokens
    prefill = max(of_other_replicas, *(each.longest_prefill for each in seen))
    return max(FROZEN_SECONDS, MISSED_TOKENS * gap) + gap * prefill / PREFILLED_PER_STEP

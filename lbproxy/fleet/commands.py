"""The effects of `/admin/fleet` calls on the proxy's view of the fleet, on every replica."""

import asyncio
import math
from collections import deque
from collections.abc import Collection, Mapping
from typing import Literal
from weakref import WeakKeyDictionary

import msgspec

from lbproxy.fleet.fleet import Fleet, Scope
from lbproxy.fleet.member import Member

PAUSES = ("pause", "sleep")
MAX_ENDED = 1000  # Unloads are remembered, so that a replica that missed one cannot undo it.
_MAX_SPANS = 64  # Pauses remembered for each backend. Older ones count against a request's timeout.

OpenCalls = Mapping[str, bool]
"""The URLs of servers that have yet to answer a control call, and whether new requests wait."""


class FleetCommand(msgspec.Struct, frozen=True):
    """One effect of an admin's call. Replicas send these to each other.

    `abort` and `forget` (a cache was cleared) happen once. The other kinds stay in force: of the
    commands of one kind and name that cover a server, the latest counts.
    """

    kind: Literal["pause", "sleep", "adapter", "abort", "forget"]
    model: str | None = None
    """It covers the servers of this model, or all."""
    on: bool = True
    """False for a resume, a wake-up or an unload."""
    urls: tuple[str, ...] = ()
    """The servers that it has reached."""
    answer_ids: tuple[str, ...] = ()
    """For an abort: the answers that it names, or empty for all."""
    name: str = ""
    """For an adapter, as are the next three fields."""
    body: bytes = b""
    """The body of the call that loads it."""
    replaces: bool = False
    """Servers may have cached blocks that other weights computed under this name."""
    unloaded_paths: tuple[str, ...] = ()
    """Where the adapters that were last unloaded under this name had come from."""
    at: float = 0.0

    def covers(self, member: Member) -> bool:
        return self.model is None or self.model in (member.backend.models or ())


class FleetCommands:
    """Applies commands to the fleet's members, and keeps those that stay in force."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._time = fleet, asyncio.get_running_loop().time
        self.kept: dict[tuple[str, str, str | None], FleetCommand] = {}
        """Oldest first."""
        self._pauses: list[FleetCommand] = []
        self._open_calls: dict[str, OpenCalls] = {}
        self._spans: WeakKeyDictionary[Member, deque[list[float]]] = WeakKeyDictionary()
        """When each of a member's pauses began and ended."""
        fleet.change_listeners.append(self._update_paused)

    def apply(self, command: FleetCommand) -> None:
        members = [member for member in self._fleet.members.values() if command.covers(member)]
        urls, key = set(command.urls), (command.kind, command.name, command.model)
        reached = [member for member in members if member.endpoint.url in urls]
        if command.kind == "abort":
            for member in reached:
                self._fleet.abandon(member, Scope.ABORTED, command.answer_ids)
        elif command.kind == "forget":
            for member in reached:
                self._fleet.scheduler_of(member).index.forget(member.backend)
                if self._fleet.has_roles and member.admin_paused:
                    # The weights may change, and a transfer would bring blocks of the old ones.
                    self._fleet.abandon(member, Scope.TRANSFERS)
        elif key not in self.kept or self.kept[key].at < command.at:
            self._keep(key, command)
            # As one change, or the first server to return would get every request that waits.
            with self._fleet.scheduler.one_change():
                for member in reached if command.kind in PAUSES and not command.on else ():
                    if command.kind == "sleep":
                        member.health.sleep_reported(False)
                    member.health.pause_reported(False)
                    member.sync()
                for member in reached if command.kind == "adapter" else ():
                    member.note_adapter(command.name, self._time())
                for member in members:
                    self._update_paused(member)

    def set_open_calls(self, replica: str, calls: OpenCalls) -> None:
        """Replace what one replica, which may be this one, is waiting for."""
        if calls == self._open_calls.get(replica, {}):
            return
        self._open_calls[replica] = calls
        if not calls:
            del self._open_calls[replica]
        with self._fleet.scheduler.one_change():
            for member in self._fleet.members.values():
                is_open = any(member.endpoint.url in each for each in self._open_calls.values())
                if member.in_control_call and not is_open:
                    member.expect_recompute(self._time())
                member.in_control_call = is_open
                self._update_paused(member)

    def pauses(self, member: Member) -> list[FleetCommand]:
        return _in_force(self._pauses, member)

    def adapters(self, member: Member) -> list[FleetCommand]:
        return _in_force([each for each in self.kept.values() if each.kind == "adapter"], member)

    def seconds_paused(self, model: str | None, of_last: float) -> float:
        """How much of the last `of_last` seconds a backend of the model was paused, at most."""
        now = self._time()
        return max(
            (
                sum(max(0, min(end, now) - max(start, now - of_last)) for start, end in spans)
                for member, spans in self._spans.items()
                if FleetCommand("pause", model).covers(member)
            ),
            default=0,
        )

    def _keep(self, key: tuple[str, str, str | None], command: FleetCommand) -> None:
        self.kept[key] = msgspec.structs.replace(command, urls=())
        self.kept = dict(sorted(self.kept.items(), key=lambda item: item[1].at))
        unloads = [key for key, each in self.kept.items() if each.kind == "adapter" and not each.on]
        for old in unloads[:-MAX_ENDED]:
            del self.kept[old]
        self._pauses = [each for each in self.kept.values() if each.kind in PAUSES]

    def _update_paused(self, member: Member) -> None:
        url = member.endpoint.url
        paused = bool(self.pauses(member)) or any(c.get(url) for c in self._open_calls.values())
        if member.admin_paused == paused:
            return
        spans = self._spans.setdefault(member, deque(maxlen=_MAX_SPANS))
        member.admin_paused = paused
        if paused:
            spans.append([self._time(), math.inf])
        else:
            spans[-1][1] = self._time()
        member.backend.paused_until = spans[-1][1]
        self._fleet.scheduler_of(member).backend_set.invalidate()
        member.sync()


def _in_force(oldest_first: Collection[FleetCommand], member: Member) -> list[FleetCommand]:
    latest = {(each.kind, each.name): each for each in oldest_first if each.covers(member)}
    return [command for command in latest.values() if command.on]

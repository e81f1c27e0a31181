"""What an admin has asked of the whole fleet, and what of it still stands."""

import asyncio
import math
from collections import deque
from collections.abc import Collection
from typing import Literal
from weakref import WeakKeyDictionary

import msgspec

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member

HOLDS = ("pause", "sleep")
MAX_ENDED = 1000  # Ended orders are kept so that a replica that missed the end cannot revive them.
_MAX_SPANS = 64


class FleetCommand(msgspec.Struct, frozen=True):
    """Of the orders of one kind and name that cover a server, the latest counts."""

    kind: Literal["pause", "sleep", "adapter", "abort", "forget"]
    model: str | None
    """It covers the servers of this model, or all."""
    on: bool = True
    name: str = ""
    body: bytes = b""
    """For an adapter, the call that loads it."""
    urls: tuple[str, ...] = ()
    """The servers on which the call behind it has worked."""
    at: float = 0.0

    def covers(self, member: Member) -> bool:
        return self.model is None or self.model in (member.backend.models or ())


class FleetCommands:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._time = fleet, asyncio.get_running_loop().time
        self.kept: dict[tuple[str, str, str | None], FleetCommand] = {}
        self._holds: list[FleetCommand] = []
        self._spans: WeakKeyDictionary[Member, deque[list[float]]] = WeakKeyDictionary()
        fleet.change_listeners.append(self._hold_or_release)

    def apply(self, order: FleetCommand) -> None:
        members = [member for member in self._fleet.members.values() if order.covers(member)]
        urls, key = set(order.urls), (order.kind, order.name, order.model)
        reached = [member for member in members if member.endpoint.url in urls]
        if order.kind == "abort":
            for member in members:
                member.aborted_at = self._time()
        elif order.kind == "forget":
            for member in reached:
                self._fleet.scheduler_of(member).index.forget(member.backend)
        elif key not in self.kept or self.kept[key].at < order.at:
            self._keep(key, order)
            # As one change, or the first server to return would get every request that waits.
            with self._fleet.scheduler.one_change():
                for member in reached if order.kind in HOLDS and not order.on else ():
                    if order.kind == "sleep":
                        member.health.sleep_reported(False)
                    member.health.pause_reported(False)
                    member.sync()
                for member in members:
                    self._hold_or_release(member)

    def holds(self, member: Member) -> list[FleetCommand]:
        return _in_force(self._holds, member)

    def adapters(self, member: Member) -> list[FleetCommand]:
        return _in_force([each for each in self.kept.values() if each.kind == "adapter"], member)

    def seconds_paused(self, model: str | None, of_last: float) -> float:
        now = self._time()
        return max(
            (
                sum(max(0, min(end, now) - max(start, now - of_last)) for start, end in spans)
                for member, spans in self._spans.items()
                if FleetCommand("pause", model).covers(member)
            ),
            default=0,
        )

    def _keep(self, key: tuple[str, str, str | None], order: FleetCommand) -> None:
        self.kept[key] = msgspec.structs.replace(order, urls=())
        orders = sorted(self.kept.items(), key=lambda item: item[1].at)
        ended = [key for key, each in orders if not each.on and each.kind == "adapter"]
        self.kept = dict(orders)
        for old in ended[:-MAX_ENDED]:
            del self.kept[old]
        self._holds = [each for each in self.kept.values() if each.kind in HOLDS]

    def _hold_or_release(self, member: Member) -> None:
        if member.admin_paused == bool(self.holds(member)):
            return
        spans = self._spans.setdefault(member, deque(maxlen=_MAX_SPANS))
        member.admin_paused = not member.admin_paused
        if member.admin_paused:
            spans.append([self._time(), math.inf])
        else:
            spans[-1][1] = self._time()
        member.backend.paused_until = spans[-1][1]
        self._fleet.scheduler_of(member).backend_set.invalidate()
        member.sync()


def _in_force(oldest_first: Collection[FleetCommand], member: Member) -> list[FleetCommand]:
    latest = {(each.kind, each.name): each for each in oldest_first if each.covers(member)}
    return [order for order in latest.values() if order.on]

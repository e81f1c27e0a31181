"""Keeps the scheduler's backends equal to what the sources and the admin ask for."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from itertools import chain
from typing import TypeVar
from weakref import WeakValueDictionary

import msgspec

from lbproxy.background import keep_running
from lbproxy.disagg.splitter import Splitter
from lbproxy.fleet.catalog import Catalog
from lbproxy.fleet.health import Health, State
from lbproxy.fleet.member import Member
from lbproxy.fleet.prober import Prober
from lbproxy.fleet.sources.addresses import PREFILL, Options, Target, roles_first
from lbproxy.scheduler.backend import Backend, Standing
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.upstream.endpoint import Endpoint
from lbproxy.upstream.pool import Pool

log = logging.getLogger(__name__)

SETTLE_SECONDS = 2.0  # The longest that a change waits for its new backends' first probes.
# A backend that joins a busy fleet begins at this share of its weight, and takes this long to reach
# all of it. At full weight, with no load, it would get every new prompt at once.
EASE_START, EASE_SECONDS = 0.1, 30
_RING_BATCH = 4  # Backends put on or taken off the ring between two turns of the event loop.
_ADMIN = "admin"

T = TypeVar("T")


class Scope(Enum):
    """Which of a backend's open requests `Fleet.abandon` is about."""

    TRANSFERS = auto()  # Those on either side of a KV transfer that have no output yet.
    WAITING = auto()  # Those that have no output yet.
    ALL = auto()
    ABORTED = auto()  # An admin has told the backend to abort these requests.


class Fleet:
    """The current members, and the one place where backends join and leave."""

    def __init__(
        self, scheduler: Scheduler, pool: Pool, credentials: bytes, health_interval: float
    ) -> None:
        self.scheduler, self.splitter = scheduler, Splitter(scheduler)
        """`scheduler` has all backends but the prefill servers, which are in `splitter`."""
        self.has_roles = False  # Never unset: without prefill servers, decoders keep a connector.
        self.members: dict[Endpoint, Member] = {}
        self.prober = Prober(pool, credentials, health_interval, self.splitter, self._on_sleep)
        self.catalog = Catalog(self.members.values(), self.prober)
        self.abandon_listeners: list[Callable[[str, Scope, Sequence[str]], None]] = []
        self.change_listeners: list[Callable[[Member], None]] = []
        """Each hears of a member's change before the scheduler does."""
        # Also has removed members with open requests, so that one that rejoins keeps its load.
        self.by_name: WeakValueDictionary[str, Member] = WeakValueDictionary()
        self._listings: dict[object, list[Target]] = {_ADMIN: []}
        self._removed: set[str] = set()
        self._drained: set[str] = set()
        self._followers: dict[Member, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    async def update(self, listings: dict[object, list[Target]], *, at_start: bool = False) -> None:
        """Take these sources' latest lists."""
        self._listings |= listings
        if self._removed or self._drained:
            # Once no source lists an address, the next server to get it is another one.
            listed = {t.endpoint.url for t in chain.from_iterable(self._listings.values())}
            self._removed &= listed
            self._drained &= listed

        async def reconcile() -> None:
            async with self._changing:
                await self._reconcile(at_start)

        await asyncio.shield(reconcile())  # An admin who hangs up must not leave half a change.

    async def add(self, target: Target) -> None:
        self._removed.discard(target.endpoint.url)
        others = [t for t in self._listings[_ADMIN] if t.endpoint != target.endpoint]
        await self.update({_ADMIN: [*others, target]})

    async def remove(self, url: str) -> None:
        """Keep the server out for as long as a source lists it."""
        self._removed.add(url)
        self._drained.discard(url)
        await self.update({_ADMIN: [t for t in self._listings[_ADMIN] if t.endpoint.url != url]})

    def set_drained(self, url: str, drained: bool) -> None:
        (self._drained.add if drained else self._drained.discard)(url)
        for member in self.at(url):
            member.drained = drained
            member.sync()

    def at(self, url: str) -> list[Member]:
        return [member for member in self.members.values() if member.endpoint.url == url]

    def scheduler_of(self, member: Member) -> Scheduler:
        return self.splitter.scheduler_of(member.backend)

    def is_up(self, member: Member) -> bool:
        """Whether it takes requests: it is healthy, or one of its models has no better backend."""
        backend = member.backend
        if backend.standing is not Standing.RESERVE:
            return backend.standing is not Standing.OUT
        if member.health.state in (State.UP, State.TRIAL):
            return True
        models: Iterable[str | None] = backend.models or (None,)
        return not all(
            self.scheduler_of(member).backend_set.group(model).members for model in models
        )

    def bound(self, member: Member) -> float | None:
        """Its load bound among the backends of its first model, or None if it is not healthy."""
        backend, policy = member.backend, self.scheduler.policy
        group = self.scheduler.backend_set.group(
            next(iter(member.cards or member.options.models), None)
        )
        if backend not in group.members:
            return None
        return policy.bound(backend, policy.load_per_weight(group) * backend.weight)

    def abandon(self, member: Member, scope: Scope, answer_ids: Sequence[str] = ()) -> None:
        """Tell the processes that relay requests to stop expecting these from the backend.

        `answer_ids` narrows `Scope.ABORTED` to the answers that an admin has named.
        """
        for listener in self.abandon_listeners:
            listener(member.name, scope, answer_ids)

    async def close(self) -> None:
        for task in self._followers.values():
            task.cancel()
        await asyncio.gather(*self._followers.values(), return_exceptions=True)
        self.prober.pool.close()

    def _wanted(self) -> dict[Endpoint, Options]:
        """The backends that should be members: one for each rank. The first listing counts."""
        wanted: dict[Endpoint, Options] = {}
        for target in roles_first(chain.from_iterable(self._listings.values())):
            endpoint, options = target.endpoint, target.options
            if self._removed and endpoint.url in self._removed:
                continue
            if options.ranks is None:
                wanted.setdefault(endpoint, options)
            for rank in range(options.ranks or 0):
                wanted.setdefault(msgspec.structs.replace(endpoint, rank=rank), options)
        by_name = {endpoint.name: endpoint for endpoint in reversed(wanted)}
        return {endpoint: wanted[endpoint] for endpoint in reversed(by_name.values())}

    async def _reconcile(self, at_start: bool) -> None:
        wanted = self._wanted()
        self.has_roles |= any(options.role for options in wanted.values())
        await asyncio.sleep(0)  # Each step is a pass over the fleet; streams go on in between.
        leaving = [member for endpoint, member in self.members.items() if endpoint not in wanted]
        for member in leaving:
            # Until its successors are up, a leaving backend is better than none.
            member.leaving = True
            member.sync()
        probes: list[asyncio.Event] = []
        changed = [e for e, o in wanted.items() if (m := self.members.get(e)) and m.options != o]
        for endpoint in changed:
            self._change_options(self.members[endpoint], wanted[endpoint])
            await asyncio.sleep(0)
        for endpoints in _batches([e for e in wanted if e not in self.members]):
            await asyncio.sleep(0)
            joining = [self._join(e, wanted[e], at_start) for e in endpoints]
            for scheduler, backends in self._by_scheduler(joining).items():
                scheduler.add(backends)
            for member in joining:
                probes.append(asyncio.Event())
                self._followers[member] = keep_running(partial(self._follow, member, probes[-1]))
        await _within(SETTLE_SECONDS, probes)
        for members in _batches(leaving):
            for member in members:
                log.info("Backend %s is removed", member.name)
                self._followers.pop(member).cancel()
                del self.members[member.endpoint]
                self.catalog.forget(member)
            for scheduler, backends in self._by_scheduler(members).items():
                scheduler.remove(backends)
            await asyncio.sleep(0)

    def _join(self, endpoint: Endpoint, options: Options, at_start: bool) -> Member:
        member = self.by_name.get(endpoint.name)
        if member is None or member.endpoint != endpoint:
            member = self.by_name[endpoint.name] = Member(endpoint, options, self._on_change)
        member.options, member.health, member.ease = options, Health(), 1.0
        member.tells_pauses, member.has_served = True, False
        member.leaving, member.present_at_start = False, at_start
        member.drained = endpoint.url in self._drained
        self.members[endpoint] = member
        self._assign_role(member)
        member.sync()
        return member

    def _change_options(self, member: Member, options: Options) -> None:
        member.options = options
        former = self.scheduler_of(member)
        if member.backend.is_prefiller == (options.role == PREFILL):
            former.backend_set.remove([member.backend])
        else:
            former.remove([member.backend])
            self._assign_role(member)
        self.scheduler_of(member).backend_set.add({member.backend: options.weight})
        member.sync()
        self.scheduler_of(member).refresh()

    def _assign_role(self, member: Member) -> None:
        backend, is_prefiller = member.backend, member.options.role == PREFILL
        if backend.is_prefiller != is_prefiller:  # Each scheduler numbers its own caches.
            backend.is_prefiller, backend.cache.id = is_prefiller, 0

    def _by_scheduler(self, members: list[Member]) -> dict[Scheduler, list[Backend]]:
        pools: dict[Scheduler, list[Backend]] = {}
        for member in members:
            pools.setdefault(self.scheduler_of(member), []).append(member.backend)
        return pools

    async def _follow(self, member: Member, settled: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as tasks:
            if not (member.present_at_start or member.backend.is_prefiller):
                tasks.create_task(self._ease_in(member))
            await self.prober.follow(member, settled)

    async def _ease_in(self, member: Member) -> None:
        """An empty backend wins every comparison, so on a busy fleet its weight starts low."""
        seconds_up = 0
        while member.health.state in (State.STARTING, State.DOWN) or (
            seconds_up < EASE_SECONDS and self._is_busy()
        ):
            ease = EASE_START + (1 - EASE_START) * seconds_up / EASE_SECONDS
            member.ease = ease if self._is_busy() else 1.0
            member.sync()
            await asyncio.sleep(1)
            seconds_up += member.health.state is State.UP
        member.ease = 1.0
        member.sync()

    def _is_busy(self) -> bool:
        everyone = self.scheduler.backend_set.group(None)
        return everyone.load >= max(1, len(everyone.members))

    def _on_change(self, member: Member, earlier_models: Collection[str]) -> None:
        self.catalog.note(member, earlier_models)
        for listener in self.change_listeners:
            listener(member)
        self.scheduler_of(member).refresh()

    def _on_sleep(self, member: Member) -> None:
        """Retry its waiting requests elsewhere, unless it is only paused and has no stand-in."""
        has_peers = self.scheduler.backend_set.group(next(iter(member.cards or ()), None)).members
        if not member.admin_paused and (has_peers or member.health.state is State.ASLEEP):
            self.abandon(member, Scope.WAITING)


def _batches(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + _RING_BATCH] for start in range(0, len(items), _RING_BATCH))


async def _within(seconds: float, events: Iterable[asyncio.Event]) -> None:
    try:
        async with asyncio.timeout(seconds):
            for event in events:
                await event.wait()
    except TimeoutError:
        return

"""Takes each request to a backend, and to another when its `Failures` allow that."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from lbproxy.dispatch.contract import Lease, Needs, RequestRecord, Ticket
from lbproxy.dispatch.failures import Failures
from lbproxy.dispatch.outcomes import Outcome, Stage
from lbproxy.dispatch.progress import Progress
from lbproxy.dispatch.retries import RetryBudget
from lbproxy.dispatch.stored import StoredResponses
from lbproxy.errors import ProxyError
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.stalls import Activity, StallJudge
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.fair_queue import Waiter
from lbproxy.scheduler.reservation import Reservation
from lbproxy.tenants.charge import Charge
from lbproxy.tenants.limits import Limits

_NO_SALT = (
    "vLLM cannot keep tenants' caches apart on this route, so it needs a server whose metrics "
    "show --no-enable-prefix-caching."
)


class Observer(Protocol):
    """Hears of placements and finished requests. A request keeps one `prompt` object."""

    def placed(self, prompt: Prompt, reservation: Reservation, after: Outcome | None) -> None:
        """`after` is the failure that this placement follows, if it is a retry.

        `prompt` is the caller's own, and the same object in every call for one request.
        """

    def finished(self, prompt: Prompt | None, record: RequestRecord) -> None: ...


class Dispatcher:
    """What all tickets share."""

    def __init__(self, fleet: Fleet, limits: Limits, stall_timeout: float) -> None:
        self.limits = limits
        self.fleet, self.scheduler = fleet, fleet.scheduler
        self.loop = asyncio.get_running_loop()
        self.observers: list[Observer] = []
        self.report_listeners: list[Callable[[Mapping[str, Activity], int], None]] = []
        self.progress = Progress()
        self.budget = RetryBudget(self.loop.time)
        self._last_cuts: WeakKeyDictionary[Member, float] = WeakKeyDictionary()
        self.stored = StoredResponses(fleet)
        self._stalls = StallJudge(fleet, stall_timeout)

    def new_failures(self) -> Failures:
        return Failures(self.fleet, self.budget, self._last_cuts)

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        self._stalls.report(activity, reporter)
        for listener in self.report_listeners:
            listener(activity, reporter)


class LocalTicket(Ticket):
    """A request's ticket in the core's own process."""

    __slots__ = (
        "_asked_at", "_charge", "_dispatcher", "_failures", "_issued", "_leases", "_only",
        "_prompt", "_scheduler", "_waiter",
    )  # fmt: skip

    def __init__(self, dispatcher: Dispatcher, record: RequestRecord) -> None:
        self._dispatcher, self.record = dispatcher, record
        self._prompt: Prompt | None = None  # The caller's own: that of the first attempt.
        self._failures: Failures | None = None
        self._leases: dict[int, tuple[Member, Reservation, Needs]] = {}
        self._only: list[Backend] | None = None
        self._waiter: Waiter | None = None
        self._scheduler, self._issued = dispatcher.scheduler, 0
        self._asked_at: float | None = None  # Until its first token.
        self._charge: Charge | None = None

    async def charge(self, charge: Charge) -> dict[str, str]:
        if charge.follows:
            charge.input += self._dispatcher.stored.tokens(charge.follows)
        headers, self._charge = self._dispatcher.limits.begin(charge), charge
        return headers

    async def may_be_refused(self) -> bool:
        return self._waiter.may_be_refused if self._waiter else not self._leases

    async def acquire(self, needs: Needs) -> Lease:
        dispatcher, prompt = self._dispatcher, needs.prompt
        catalog = dispatcher.fleet.catalog
        tried: Collection[Backend] = ()
        admitted = self._prompt is not None or not needs.uses_engine
        if self._prompt is None:
            self._prompt, self._asked_at = prompt, dispatcher.loop.time()
            dispatcher.progress.requests += 1
            dispatcher.budget.note_request()
            if needs.stored_id is not None or prompt.model not in catalog.named:
                await self._look_up(needs)
            if prompt.model in catalog.uneven:
                tried = catalog.too_short_for(prompt)
        elif self._failures:
            tried = await self._failures.backends_to_avoid(needs)
        if dispatcher.fleet.has_roles:
            self._scheduler = dispatcher.fleet.splitter.scheduler_for(prompt.model, self._only)
        scheduler = self._scheduler
        if reservation := scheduler.place(prompt, tried, self._only, admitted=admitted) or (
            None if needs.queues else scheduler.place_at_once(prompt, tried, self._only)
        ):
            lease = self._lease(reservation, needs)
        else:
            lease = await self._wait_for_lease(needs, tried, admitted)
        if needs.bars_prefix_cache:
            await self._require_no_prefix_cache(lease)
        return lease

    async def _wait_for_lease(
        self, needs: Needs, tried: Collection[Backend], admitted: bool
    ) -> Lease:
        answer: asyncio.Future[Lease | ProxyError] = self._dispatcher.loop.create_future()

        def deliver(result: Reservation | ProxyError) -> None:
            # The ticket owns the lease from here on, even if its handler is already cancelled.
            lease = self._lease(result, needs) if isinstance(result, Reservation) else result
            self._waiter = None
            if not answer.done():
                answer.set_result(lease)

        self._waiter = self._scheduler.enqueue(
            needs.prompt, deliver, tried, self._only, admitted=admitted
        )
        result = await answer
        self._waiter = None
        if isinstance(result, ProxyError):
            raise result
        return result

    async def _require_no_prefix_cache(self, lease: Lease) -> None:
        """Without a salt, one tenant could tell another's input by how fast it is served."""
        member, prober = self._leases[lease.number][0], self._dispatcher.fleet.prober
        stats = member.stats or await prober.read_metrics(member, urgent=True)
        if stats and stats.prefix_caching is False:
            return
        self.release(lease.number, Outcome.PASSED, None)
        if stats is None:
            raise ProxyError(503, "shared_cache", f"{_NO_SALT} Its metrics could not be read.")
        raise ProxyError(403, "shared_cache", _NO_SALT)

    def first_token(self, lease: int) -> None:
        member, reservation, needs = self._leases[lease]
        if self._asked_at is not None:
            seconds, self._asked_at = self._dispatcher.loop.time() - self._asked_at, None
            self._dispatcher.progress.first_token(member.name, seconds)
        reservation.first_token()
        self._served(member, needs)

    def release(self, lease: int, outcome: Outcome, calls_tool: bool | None) -> None:
        member, reservation, needs = self._leases.pop(lease)
        if outcome is Outcome.SERVED:
            if not needs.prompt.stream:  # A stream gave its proof with its first token.
                self._served(member, needs)
            if needs.uses_engine:
                member.health.finished()
            if self._failures:
                self._failures.finished(needs)
        elif outcome.is_failure:
            self._dispatcher.progress.failures[member.name, outcome] += 1
            # First, or the freed slot would go to a queued request.
            self._failures = self._failures or self._dispatcher.new_failures()
            self._failures.add(member, outcome, needs, reservation.granted_at)
        reservation.prefilled = outcome.stage is Stage.OUTPUT
        reservation.ended_in_tool_call = calls_tool
        reservation.release()
        if member.health.state is State.TRIAL:
            member.sync()

    def close(self) -> None:
        dispatcher, record = self._dispatcher, self.record
        record.charge = self._charge
        if self._waiter:
            self._scheduler.cancel(self._waiter)
            self._waiter = None
        while self._leases:
            self.release(next(iter(self._leases)), Outcome.LEFT, None)
        if self._failures:
            self._failures.settle(served=False)
        if record.stored_id and record.backend and self._prompt:
            dispatcher.stored.remember(record.stored_id, record.backend, self._prompt)
        if record.route:
            for observer in dispatcher.observers:
                observer.finished(self._prompt or record.asked, record)

    async def _look_up(self, needs: Needs) -> None:
        stored, catalog = self._dispatcher.stored, self._dispatcher.fleet.catalog
        if needs.stored_id and (
            holder := await stored.holder(needs.stored_id, needs.prompt.tenant, needs.credentials)
        ):
            self._only = [holder.backend]
        elif needs.lacks_model:
            catalog.require_single_base()
        elif needs.prompt.model is not None and needs.prompt.model not in catalog.named:
            await catalog.require(needs.prompt.model)

    def _lease(self, reservation: Reservation, needs: Needs) -> Lease:
        member = self._dispatcher.fleet.by_name[reservation.backend.name]
        self._issued += 1
        self._leases[self._issued] = member, reservation, needs
        after = self._failures.latest if self._failures else None
        for observer in self._dispatcher.observers:
            observer.placed(self._prompt or needs.prompt, reservation, after)
        uncached = reservation.tokens - reservation.cached_tokens
        return Lease(self, self._issued, member.endpoint, reservation.reason, uncached)

    def _served(self, member: Member, needs: Needs) -> None:
        if needs.uses_engine:
            member.last_token = self._dispatcher.loop.time()
            member.has_served, member.is_refusing = True, False
            if member.health.served():
                member.sync()
        if self._failures:
            self._failures.settle(served=True)

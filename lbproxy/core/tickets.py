"""Takes each request to a backend, and decides whether it may move when that one fails.

    The attempt ended with              The request moves
    no connection                       always
    a 404 from an unlisted backend      always
    a drop, 429 or 5xx; no output       within the budget, or from a broken backend to a fit one
    an abort, or an error with no code  the same, but only once
    a stall; no output                  once
    anything after output began         never

Of the backends that were sent the request and might have served it, there are at most three.
"""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from lbproxy.core.contract import Lease, Needs, Outcome, Record, Ticket, Usage
from lbproxy.core.retries import RetryBudget
from lbproxy.core.stored import StoredResponses
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.stalls import Activity, StallJudge
from lbproxy.routing.backend import Backend, Standing
from lbproxy.routing.lease import Lease as Booking
from lbproxy.routing.prompt import Prompt
from lbproxy.routing.queue import Waiter
from lbproxy.routing.refusal import Refusal, no_backend

MAX_BACKENDS = 3
_FREE = (Outcome.UNREACHABLE, Outcome.WRONG_MODEL)
_ONCE = (Outcome.STALLED, Outcome.UNCLEAR, Outcome.ABORTED)
_SUSPICIOUS = (Outcome.DROPPED, Outcome.ERROR, Outcome.UNCLEAR, Outcome.ABORTED)


class Observer(Protocol):
    def placed(self, prompt: Prompt, booking: Booking, after: Outcome | None) -> None:
        """`after` is the failure that this placement follows, if it is a retry."""

    def finished(self, prompt: Prompt | None, record: Record) -> None: ...


class Dispatcher:
    def __init__(self, fleet: Fleet, stall_timeout: float) -> None:
        self.fleet, self.scheduler = fleet, fleet.scheduler
        self.loop = asyncio.get_running_loop()
        self.observers: list[Observer] = []
        self.budget = RetryBudget(self.loop.time)
        self.stored = StoredResponses(fleet)
        self._stalls = StallJudge(fleet, stall_timeout)

    def ticket(self, record: Record) -> Ticket:
        return LocalTicket(self, record)

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        self._stalls.report(activity, reporter)


class LocalTicket(Ticket):
    __slots__ = (
        "_dispatcher", "_failures", "_issued", "_leases", "_only", "_prompt", "_spent", "_waiter",
    )  # fmt: skip

    def __init__(self, dispatcher: Dispatcher, record: Record) -> None:
        self._dispatcher, self.record = dispatcher, record
        self._prompt: Prompt | None = None  # The caller's own: that of the first attempt.
        self._failures: list[tuple[Member, Outcome]] = []
        self._leases: dict[int, tuple[Member, Booking, Needs]] = {}
        self._only: list[Backend] | None = None
        self._waiter: Waiter | None = None
        self._issued = self._spent = 0

    async def acquire(self, needs: Needs) -> Lease:
        dispatcher, prompt = self._dispatcher, needs.prompt
        tried: set[Backend] | tuple[()] = ()
        if self._prompt is None:
            self._prompt = prompt
            dispatcher.budget.note_request()
            if needs.stored_id is not None or prompt.model not in dispatcher.fleet.catalog.named:
                await self._look_up(needs)
        elif self._failures:
            tried = self._tried(prompt.model)
            await self._earn_retry(tried, prompt.model)
        if booking := dispatcher.scheduler.place(prompt, tried, self._only):
            return self._lease(booking, needs)
        answer: asyncio.Future[Lease | Refusal] = dispatcher.loop.create_future()

        def deliver(result: Booking | Refusal) -> None:
            # The ticket owns the lease from here on, even if its handler is already cancelled.
            lease = self._lease(result, needs) if isinstance(result, Booking) else result
            if not answer.done():
                answer.set_result(lease)

        self._waiter = dispatcher.scheduler.hold(prompt, deliver, tried, self._only)
        result = await answer
        self._waiter = None
        if isinstance(result, Refusal):
            raise result
        return result

    def first_token(self, lease: int) -> None:
        member, booking, needs = self._leases[lease]
        booking.first_token()
        self._served(member, needs)

    def release(self, lease: int, outcome: Outcome, usage: Usage | None) -> None:
        member, booking, needs = self._leases.pop(lease)
        if outcome is Outcome.SERVED:
            if not needs.prompt.stream:  # A stream gave its proof with its first token.
                self._served(member, needs)
            if needs.uses_engine:
                member.health.finished()
        elif outcome is not Outcome.PASSED and outcome is not Outcome.LEFT:
            # First, or the freed slot would go to a queued request.
            self._failed(member, outcome, needs.prompt)
        booking.release()
        if member.health.state is State.TRIAL:
            member.sync()

    def close(self) -> None:
        dispatcher, record = self._dispatcher, self.record
        if self._waiter:
            dispatcher.scheduler.cancel(self._waiter)
            self._waiter = None
        while self._leases:
            self.release(next(iter(self._leases)), Outcome.LEFT, None)
        if self._failures:
            self._settle(served=False)
        if record.stored_id and record.backend:
            dispatcher.stored.remember(record.stored_id, record.backend)
        if record.route:
            for observer in dispatcher.observers:
                observer.finished(self._prompt, record)

    async def _look_up(self, needs: Needs) -> None:
        stored, catalog = self._dispatcher.stored, self._dispatcher.fleet.catalog
        if needs.stored_id and (holder := await stored.holder(needs.stored_id, needs.credentials)):
            self._only = [holder.backend]
        elif needs.lacks_model:
            catalog.require_single_base()
        elif needs.prompt.model is not None and needs.prompt.model not in catalog.named:
            await catalog.require(needs.prompt.model)

    def _lease(self, booking: Booking, needs: Needs) -> Lease:
        member = self._dispatcher.fleet.by_name[booking.backend.name]
        self._issued += 1
        self._leases[self._issued] = member, booking, needs
        after = self._failures[-1][1] if self._failures else None
        for observer in self._dispatcher.observers:
            observer.placed(needs.prompt, booking, after)
        unlisted = booking.backend.models is None and needs.prompt.model is not None
        return Lease(self, self._issued, member.endpoint, booking.reason, unlisted)

    def _tried(self, model: str | None) -> set[Backend]:
        tried = {member.backend for member, _ in self._failures}
        roster = self._dispatcher.scheduler.roster
        if self._failures[-1][1] is Outcome.WRONG_MODEL and model and roster.is_listed(model):
            tried.update(backend for backend in roster if backend.presumed)
        return tried

    async def _earn_retry(self, tried: set[Backend], model: str | None) -> None:
        dispatcher, (member, last) = self._dispatcher, self._failures[-1]
        outcomes = [outcome for _, outcome in self._failures]
        if (
            len(outcomes) > len(dispatcher.fleet.members) + MAX_BACKENDS  # Waits allow repeats.
            or sum(outcome not in _FREE for outcome in outcomes) >= MAX_BACKENDS
            or (last in _ONCE and outcomes.count(last) > 1)
        ):
            raise no_backend()
        if last in _FREE or last is Outcome.STALLED or member.health.standing is Standing.OUT:
            return
        if all(backend in tried for backend in dispatcher.scheduler.roster):
            raise no_backend()
        if not dispatcher.budget.spend():
            if last is Outcome.BUSY:
                raise no_backend()
            await asyncio.shield(dispatcher.fleet.prober.probe_soon(member))
            is_broken = member.health.misses or member.health.standing is not Standing.FIT
            fit = dispatcher.scheduler.roster.group(model).members
            if is_broken and not tried.issuperset(fit):
                return
            if not dispatcher.budget.spend():
                raise no_backend()
        self._spent += 1

    def _served(self, member: Member, needs: Needs) -> None:
        if needs.uses_engine:
            member.last_token = self._dispatcher.loop.time()
            if member.health.served():
                member.sync()
        if self._failures:
            self._dispatcher.budget.refund(self._spent)
            self._settle(served=True)

    def _failed(self, member: Member, outcome: Outcome, prompt: Prompt) -> None:
        self._failures.append((member, outcome))
        if outcome is Outcome.UNREACHABLE:
            member.health.refused("a connection could not be made")
        elif outcome in _SUSPICIOUS:
            member.health.doubt(self)
        elif outcome is Outcome.CUT:
            blocks = prompt.blocks
            member.health.cut(blocks[-1] if blocks else id(self), self._dispatcher.loop.time())
        if outcome in (Outcome.UNREACHABLE, Outcome.DROPPED, Outcome.CUT):
            self._dispatcher.fleet.prober.probe_soon(member)
        member.sync()

    def _settle(self, *, served: bool) -> None:
        failures, self._failures, self._spent = self._failures, [], 0
        for member, _ in failures:
            member.health.settle(self, served, self._dispatcher.loop.time())
            member.sync()

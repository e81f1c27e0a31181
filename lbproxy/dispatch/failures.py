"""One request's failures: whom they count against, and whether the request may move.

    The attempt ended with                  The request moves
    no connection, or an unknown model      always
    a prompt that is too long               to a backend with a longer context
    a stall, or the proxy's key refused     always
    another 4xx                             if the backend seems to refuse what its peers serve
    a drop, 429, 5xx or a cut               within the budget, or from a broken backend to a fit one
    an abort, or an error with no code      the same, but only once
    an abort after output                   if its server is going away

Of the backends that were sent the request and might have served it, there are at most three.
"""

import asyncio

from lbproxy.dispatch.contract import Needs, Outcome
from lbproxy.dispatch.retries import RetryBudget
from lbproxy.errors import ProxyError, no_backend
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.scheduler.backend import Backend, Standing

MAX_BACKENDS = 3
ASKED_FOR = "abort_asked_for"
_FREE = (Outcome.UNREACHABLE, Outcome.WRONG_MODEL, Outcome.TOO_LONG)
_UNBUDGETED = (*_FREE, Outcome.OVERRUN, Outcome.STALLED, Outcome.DENIED, Outcome.HALTED)
_VAGUE = (Outcome.UNCLEAR, Outcome.ABORTED)
_SUSPICIOUS = (Outcome.DROPPED, Outcome.ERROR, *_VAGUE)
_LOST = (Outcome.CUT, Outcome.HALTED, Outcome.UNREACHABLE)
_REFUSALS = (Outcome.DENIED, Outcome.REFUSED)
_PARTING_PROBES = 5  # vLLM aborts its requests a moment before it closes its port.


class Failures:
    def __init__(self, fleet: Fleet, budget: RetryBudget) -> None:
        self._fleet, self._budget = fleet, budget
        self._time = asyncio.get_running_loop().time
        self._all: list[tuple[Member, Outcome]] = []
        self._nameless = object()
        self._settled = self._spent = 0
        self._is_final = self._was_asked_for = False

    @property
    def latest(self) -> Outcome | None:
        """The failure that the next attempt follows, unless one has succeeded since."""
        return self._all[-1][1] if len(self._all) > self._settled else None

    def add(self, member: Member, outcome: Outcome, needs: Needs, leased_at: float) -> None:
        health, prober = member.health, self._fleet.prober
        if outcome is Outcome.NOT_FOUND:
            is_guess = member.backend.models is None and needs.stored_id is None
            outcome = Outcome.WRONG_MODEL if is_guess else Outcome.REFUSED
        self._all.append((member, outcome))
        self._was_asked_for = leased_at <= member.aborted_at
        self._is_final = self._was_asked_for and outcome is Outcome.ABORTED
        if outcome is Outcome.UNREACHABLE:
            health.refused("a connection could not be made")
        elif outcome is Outcome.OVERRUN:
            health.connect_timed_out(self._time())
        elif outcome is Outcome.CUT:
            health.cut(self._identity(needs), self._time())
        elif outcome is Outcome.WRONG_MODEL:
            prober.read_models_soon(member)
        elif outcome in _REFUSALS:
            self._is_final = not self._is_odd_refusal(member, outcome, needs)
        if outcome in (*_SUSPICIOUS, *_REFUSALS) and not self._is_final:
            health.doubt(self)
        if outcome in (Outcome.UNREACHABLE, Outcome.DROPPED, Outcome.CUT):
            prober.probe_soon(member)
        member.sync()

    def settle(self, *, served: bool) -> None:
        """The request has been served, or never will be."""
        if served:
            self._budget.refund(self._spent)
        for member, outcome in self._all[self._settled :]:
            cause = "requests fail there and succeed elsewhere"
            if outcome in _REFUSALS:
                what = "the proxy's key" if outcome is Outcome.DENIED else "requests"
                cause = f"it refuses {what}, unlike its peers"
            member.health.settle(self, served, self._time(), cause)
            member.sync()
        self._settled, self._spent = len(self._all), 0

    def finished(self, needs: Needs) -> None:
        """Its answer has reached its end."""
        for member, outcome in self._all:
            if outcome is Outcome.CUT:
                member.health.finished_elsewhere(self._identity(needs))

    def _identity(self, needs: Needs) -> object:
        return needs.prompt.blocks[-1] if needs.prompt.blocks else self._nameless

    async def bar(self, needs: Needs) -> set[Backend]:
        """Return the backends that the next attempt must avoid. Raises if there is to be none."""
        barred = {member.backend for member, _ in self._all}
        if (last := self.latest) is None:
            return barred
        member, model = self._all[-1][0], needs.prompt.model
        outcomes = [outcome for _, outcome in self._all]
        if last is Outcome.HALTED:
            await self._require_parting(member)
        if (
            self._is_final
            or len(outcomes) > len(self._fleet.members) + MAX_BACKENDS  # Waits allow repeats.
            or sum(outcome not in _FREE for outcome in outcomes) >= MAX_BACKENDS
            or (last in _VAGUE and sum(outcome in _VAGUE for outcome in outcomes) > 1)
        ):
            raise no_backend()
        backend_set = self._fleet.splitter.scheduler_for(model).backend_set
        if last is Outcome.WRONG_MODEL and model and backend_set.is_listed(model):
            barred.update(backend for backend in backend_set if backend.presumed)
        elif last is Outcome.TOO_LONG:
            barred |= self._fleet.catalog.no_longer_than(member, model)
        usable = backend_set.serving(model, (Standing.FIT, Standing.TRIAL, Standing.RESERVE))
        if barred.issuperset(usable):
            if last is Outcome.OVERRUN or (needs.resumes and last in _LOST):
                return set()  # With no other backend left, one of these may yet do.
            if usable or last is Outcome.TOO_LONG:
                raise no_backend()
        if last not in _UNBUDGETED and member.health.standing is not Standing.OUT:
            await self._pay(member, last, barred, model)
        return barred

    async def _pay(
        self, member: Member, last: Outcome, barred: set[Backend], model: str | None
    ) -> None:
        if not self._budget.spend():
            if last is Outcome.BUSY:
                raise no_backend()
            await asyncio.shield(self._fleet.prober.probe_soon(member))
            is_broken = member.health.misses or member.health.standing is not Standing.FIT
            if is_broken and not barred.issuperset(
                self._fleet.splitter.scheduler_for(model).backend_set.group(model).members
            ):
                return
            if not self._budget.spend():
                raise no_backend()
        self._spent += 1

    def _is_odd_refusal(self, member: Member, outcome: Outcome, needs: Needs) -> bool:
        """Whether a peer should get the same request: most 4xx are the caller's own mistake."""
        if needs.stored_id is not None:
            return False
        if needs.resumes or (outcome is Outcome.DENIED and needs.own_key):
            return True
        if not needs.uses_engine:
            return False
        is_first, member.is_refusing = not member.is_refusing, True
        if member.has_served and is_first:
            return False
        group = self._fleet.scheduler.backend_set.group(needs.prompt.model)
        peers = (self._fleet.by_name[backend.name] for backend in group.members)
        return any(peer.has_served and not peer.is_refusing for peer in peers)

    async def _require_parting(self, member: Member) -> None:
        for _ in range(_PARTING_PROBES):
            if self._was_asked_for or member.is_paused or member.health.state is State.ASLEEP:
                raise ProxyError(503, ASKED_FOR, "The request was aborted.")
            if member.leaving or member.health.misses or member.health.state is State.DOWN:
                return
            await asyncio.shield(self._fleet.prober.probe_soon(member))
        raise no_backend()

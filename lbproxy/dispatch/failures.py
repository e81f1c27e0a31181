"""One request's failures: whom they count against, and whether the request may move.

This applies the table in `outcomes.py`. A request is sent to at most three backends that might have
served it, so one that crashes servers cannot tour the fleet.
"""

import asyncio
from collections.abc import MutableMapping

from lbproxy.dispatch.contract import Needs
from lbproxy.dispatch.outcomes import Blame, Outcome, Retry, Stage
from lbproxy.dispatch.retries import RetryBudget
from lbproxy.errors import ProxyError, no_backend
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.scheduler.backend import Backend, Standing

MAX_BACKENDS = 3
ASKED_FOR = "abort_asked_for"
_SHUTDOWN_PROBES = 5  # vLLM aborts its requests a moment before it closes its port.


class Failures:
    """The failed attempts of one request."""

    def __init__(
        self, fleet: Fleet, budget: RetryBudget, last_cuts: MutableMapping[Member, float]
    ) -> None:
        self._fleet, self._budget, self._last_cuts = fleet, budget, last_cuts
        self._time = asyncio.get_running_loop().time
        self._all: list[tuple[Member, Outcome]] = []
        self._nameless = object()
        self._settled = self._spent = 0
        self._is_final = False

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
        self._is_final = outcome.retry is Retry.NO
        if outcome is Outcome.UNREACHABLE:
            health.refused("a connection could not be made")
        elif outcome is Outcome.OVERRUN:
            health.connect_timed_out(self._time())
        elif outcome is Outcome.CUT:
            # Answers that were open together break off together, as when a network resets them.
            if leased_at >= self._last_cuts.get(member, 0):
                self._last_cuts[member] = self._time()
                health.cut(self._identity(needs), self._time())
        elif outcome is Outcome.WRONG_MODEL:
            prober.read_models_soon(member)
        elif outcome.blame is Blame.BACKEND_IF_SERVED_ELSEWHERE:
            health.doubt(self)
        elif outcome.blame is Blame.CALLER and outcome.retry is not Retry.FREE:
            self._is_final = not self._is_odd_refusal(member, outcome, needs)
            if not self._is_final:
                health.doubt(self)
        if outcome in (Outcome.UNREACHABLE, Outcome.DROPPED, Outcome.CUT):
            prober.probe_soon(member)
        member.sync()

    def settle(self, *, served: bool) -> None:
        """The request has been served, or never will be."""
        if served or any(outcome is Outcome.CUT for _, outcome in self._all):
            self._budget.refund(self._spent)
        for member, outcome in self._all[self._settled :]:
            cause = "requests fail there and succeed elsewhere"
            if outcome.blame is Blame.CALLER:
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

    async def backends_to_avoid(self, needs: Needs) -> set[Backend]:
        """Return the backends that the next attempt must avoid. Raises if there is to be none."""
        barred = {member.backend for member, _ in self._all}
        member, model = self._all[-1][0], needs.prompt.model
        scheduler = self._fleet.splitter.scheduler_for(model)
        backend_set = scheduler.backend_set
        usable = backend_set.serving(model, (Standing.FIT, Standing.TRIAL, Standing.RESERVE))
        if (last := self.latest) is None:
            return set() if needs.resumes and barred.issuperset(usable) else barred
        outcomes = [outcome for _, outcome in self._all]
        if last is Outcome.ABORTED_MIDWAY:
            await self._raise_unless_shutting_down(member)
        if (
            self._is_final
            or len(outcomes) > len(self._fleet.members) + MAX_BACKENDS  # Waits allow repeats.
            or sum(outcome.retry is not Retry.FREE for outcome in outcomes) >= MAX_BACKENDS
            or (last.retry is Retry.ONCE and sum(each.retry is Retry.ONCE for each in outcomes) > 1)
        ):
            raise scheduler.refusals.no_backend(model)
        if last is Outcome.WRONG_MODEL and model and backend_set.is_listed(model):
            barred.update(backend for backend in backend_set if backend.presumed)
        elif last is Outcome.TOO_LONG:
            barred |= self._fleet.catalog.no_longer_than(member, model)
        if barred.issuperset(usable):
            if last is Outcome.OVERRUN or (needs.resumes and last.stage is not Stage.NO_OUTPUT):
                return set()  # With no other backend left, one of these may yet do.
            if usable or last is Outcome.TOO_LONG:
                raise scheduler.refusals.no_backend(model)
        is_budgeted = last.retry in (Retry.BUDGETED, Retry.ONCE)
        if is_budgeted and member.health.standing is not Standing.OUT:
            if last is Outcome.CUT:  # Its client has part of the answer, and can wait for the rest.
                await self._budget.spend_in_turn()
                self._spent += 1
            else:
                await self._pay(member, last, barred, model)
        return barred

    async def _pay(
        self, member: Member, last: Outcome, barred: set[Backend], model: str | None
    ) -> None:
        """Past the budget, a request moves only from a backend found broken to a fit one."""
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

    async def _raise_unless_shutting_down(self, member: Member) -> None:
        """An abort is somebody's wish, unless its server is going away."""
        for _ in range(_SHUTDOWN_PROBES):
            if member.is_paused or member.health.state is State.ASLEEP:
                raise ProxyError(503, ASKED_FOR, "The request was aborted.")
            if member.leaving or member.health.misses or member.health.state is State.DOWN:
                return
            await asyncio.shield(self._fleet.prober.probe_soon(member))
        raise no_backend()

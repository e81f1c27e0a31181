"""The scheduler's entrance: grants a reservation now, or has the request wait for one.

A request may wait for three things, in this order:

1. Room for its conversation in a cache: `admission/admission.py`.
2. A backend that is up and under the operator's limits: `queue/placement_queue.py`.
3. That backend being about to start it: `queue/backpressure.py`.
"""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from math import inf

from lbproxy.errors import ProxyError
from lbproxy.scheduler.admission.admission import Admission
from lbproxy.scheduler.admission.cache import Reading
from lbproxy.scheduler.backend import Backend, Group, Standing
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.load import Load
from lbproxy.scheduler.placement.candidates import Candidates, Choice, Strategy
from lbproxy.scheduler.placement.placer import Placer
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.backpressure import Backpressure
from lbproxy.scheduler.queue.fair_queue import Reach, Waiter
from lbproxy.scheduler.queue.order import FirstCome, QueueOrder
from lbproxy.scheduler.queue.placement_queue import PlacementQueue
from lbproxy.scheduler.reservation import Reservation


class Scheduler:
    """Places requests on one pool of backends. Call `place`, and `enqueue` if that gives None."""

    def __init__(
        self,
        policy: Policy,
        strategy: Strategy,
        clock: Clock,
        order: QueueOrder | None = None,
        tenant_weights: Mapping[str, float] | None = None,
    ) -> None:
        self.policy, self._weights = policy, tenant_weights
        self.placer = Placer(policy, strategy, clock, self._on_room)
        self.backend_set, self.index = self.placer.backend_set, self.placer.index
        self._clock, self._order = clock, order or FirstCome()
        shared = (policy, self.placer, clock, self._order, tenant_weights or {})
        self.backpressure = Backpressure(*shared, self._recall)
        self.admission = Admission(*shared, self._send_admitted, self.backpressure.waiting_for)
        self._unplaced = PlacementQueue(*shared, self._choose_and_grant)
        self.queue, self.refusals = self._unplaced.queue, self._unplaced.refusals
        self.peers: int | None = None  # The replicas that report their load, if any could.

    def sibling(self, policy: Policy) -> "Scheduler":
        """A scheduler for another pool of backends, which places and orders requests alike."""
        return Scheduler(policy, self.placer.strategy, self._clock, self._order, self._weights)

    def add(self, backends: Collection[Backend]) -> None:
        """Put backends on the ring, with points for their present weights."""
        self.backend_set.add({backend: backend.weight for backend in backends})
        self.refresh()

    def remove(self, backends: Collection[Backend]) -> None:
        """Their open reservations stay valid."""
        self.backend_set.remove(backends)
        self.refusals.note_removal()
        self.admission.overflowing.difference_update(backends)
        for backend in backends:
            self.backpressure.close(backend, self._move)
        self.refresh()

    def refresh(self) -> None:
        """Call after changing a backend's standing, models, weight or cache size."""
        self.backend_set.invalidate()
        backends = list(self.backend_set)
        self.index.resize(backends)
        self.refusals.note_standings()
        self.placer.first_tokens.fleet_size = len(backends) or 1
        if not self._unplaced.is_serving:
            for backend in [b for b in self.backpressure.windows if b.standing is not Standing.FIT]:
                self.backpressure.close(backend, self._move)
        self._unplaced.serve()

    def reweigh(self) -> None:
        """Call after changing the tenants' weights."""
        for queue in (self.admission.queue, self.queue, self.backpressure.queue):
            queue.reweigh()

    @contextlib.contextmanager
    def one_change(self) -> Iterator[None]:
        """Nobody who waits is served or refused until the block ends."""
        self._unplaced.is_serving = True
        try:
            yield
        finally:
            self._unplaced.is_serving = False
            self.refresh()

    def set_peer_load(self, backend: Backend, load: Load) -> None:
        """Set what other replicas have open on the backend."""
        before, backend.peer_load = backend.peer_load, load
        requests, tokens = load.requests - before.requests, load.tokens - before.tokens
        self.placer.shift_load(backend, requests, tokens)

    def read_queue(self, backend: Backend, running: float, waiting: float) -> None:
        """Learn from the sequences that a backend reports. Call it before `read_cache`."""
        sent = backend.load - self.backpressure.waiting_for(backend)
        backend.cache.compare_requests(sent, _as_requests(backend, running + waiting))
        if backend.standing is Standing.FIT:
            self.backpressure.read(backend, running, waiting)
        else:
            self.backpressure.close(backend, self._move)

    def read_cache(self, backend: Backend, reading: Reading) -> None:
        """Learn from the hits that a backend has counted since the last reading."""
        working_set, token_seconds = self.placer.working_set, backend.prefill.token_seconds()
        working_set.expire()
        reading = reading._replace(waiting=_as_requests(backend, reading.waiting))
        queued = self._unplaced.is_wanted(backend) or self.backpressure.waiting_for(backend) > 0
        now = self._clock.time()
        backend.cache.read(reading, now, token_seconds, working_set.pauses.mean, queued)
        self.admission.review(backend)

    def place(
        self,
        prompt: Prompt,
        tried: Collection[Backend] = (),
        only: Collection[Backend] | None = None,
        *,
        admitted: bool = False,
    ) -> Reservation | None:
        """Return a reservation, or None if the caller must `enqueue`. May raise `ProxyError`.

        `only` ties the request to certain backends, past the bound but not past a cap. One that
        is tied, or was `admitted` for an earlier attempt, does not wait for a cache.
        """
        placer = self.placer
        group = placer.eligible(prompt.model, tried, only)
        if not group.members:
            if self._unplaced.may_wait_for_backend(prompt.model, only):
                return None
            raise self.refusals.no_backend(prompt.model, only)
        is_new = not admitted and only is None
        if self.admission.overflowing and is_new and self._reason_to_wait(prompt, group):
            return None
        if self.backpressure.windows and self.backpressure.governs(group):
            return None
        if (candidates := self._free_now(prompt, group, tried, only)) is None:
            return None
        return placer.grant(prompt, candidates, self._choose(prompt, candidates, only))

    def place_at_once(
        self, prompt: Prompt, tried: Collection[Backend], only: Collection[Backend] | None
    ) -> Reservation | None:
        """For a request that gives the engine no work: it passes every cap and every queue."""
        placer = self.placer
        group = placer.eligible(prompt.model, tried, only)
        if not group.members:  # A paused server still answers it.
            backends = only or self.backend_set.serving(prompt.model, (Standing.OUT,))
            group = Group([b for b in backends if b.paused_until == inf and b not in tried])
        if (candidates := placer.candidates(prompt, group, with_room=False)) is None:
            return None
        return placer.grant(prompt, candidates, self._choose(prompt, candidates, only))

    def enqueue(
        self,
        prompt: Prompt,
        deliver: Callable[[Reservation | ProxyError], None],
        tried: Collection[Backend] = (),
        only: Collection[Backend] | None = None,
        *,
        admitted: bool = False,
    ) -> Waiter:
        """Queue a request. `deliver` is called once, perhaps at once, unless it is cancelled."""
        waiter, admission = Waiter(prompt, deliver, self._clock.time(), tried, only), self.admission
        group = self.placer.eligible(prompt.model, tried, only)
        waiter.is_typed, waiter.is_admitted = admission.is_typed(prompt), admitted
        if admission.overflowing and admission.was_cut(prompt, group):
            waiter.is_admitted = True
        if not admitted and only is None and self._reason_to_wait(prompt, group):
            admission.enqueue(waiter)
            return waiter
        free = self.backpressure.governs(group) and self._free_now(prompt, group, tried, only)
        if free:
            self._choose_and_grant(waiter, free)
            return waiter
        # Those that wait for a cache and those that wait for a backend share the limits.
        while not self.queue.has_room(prompt, beside=admission.queue) and admission.admit_first():
            pass
        self._unplaced.add(waiter)
        return waiter

    def cancel(self, waiter: Waiter) -> None:
        if waiter in self.admission.waiters:
            self.admission.remove(waiter, served=False)
        elif waiter in self.backpressure.waiters:
            _take_back(self.backpressure.remove(waiter, served=False))
        elif waiter.lane is not None:
            self._unplaced.cancel(waiter)

    def preview(
        self, prompt: Prompt, tried: Collection[Backend] = ()
    ) -> tuple[Candidates, Choice] | None:
        """The choice that `place` would make, with its scores. Changes nothing."""
        group = self.placer.eligible(prompt.model, tried, None)
        if (candidates := self.placer.candidates(prompt, group)) is None:
            return None
        candidates.scores, strategy = {}, self.placer.strategy
        with contextlib.suppress(TypeError, copy.Error):  # A user's class may contain a lock.
            strategy = copy.deepcopy(strategy)
        choice = self.admission.choose(prompt, candidates)
        return candidates, choice or strategy.choose(prompt, candidates)

    def why_wait(self, prompt: Prompt) -> str | None:
        """Why a new request would wait for room in a cache, if it would. Changes nothing."""
        return self._reason_to_wait(prompt, self.placer.eligible(prompt.model, (), None))

    def would_queue(self, prompt: Prompt, candidates: Candidates | None) -> bool:
        """Whether a new request, with those of `preview`, would wait for a backend.

        Raises the `ProxyError` that it would get. Changes nothing.
        """
        group, reach = self.placer.eligible(prompt.model, (), None), Reach.of(prompt, (), None)
        if not (group.members or self._unplaced.may_wait_for_backend(prompt.model, None)):
            raise self.refusals.no_backend(prompt.model)
        has_room = self.queue.has_room(prompt)
        if candidates and not (self.policy.prefill_budget and reach in self.queue.lines):
            return has_room and self._unplaced.cache_gain(candidates, group.members) > 0
        place = self._order.place(prompt, prompt.tokens, self._clock.time())
        if not (has_room or self.queue.victim(prompt, reach, place)):
            raise self.refusals.queue_full(self.queue.oldest())
        return True

    def _free_now(
        self,
        prompt: Prompt,
        group: Group,
        tried: Collection[Backend],
        only: Collection[Backend] | None,
    ) -> Candidates | None:
        """The backends that may be given the request now, or None if it has to queue for one."""
        can_wait = self.queue.has_room(prompt)
        # Others were first, if only for another model of the same backends. But a queue that
        # other models have filled must not keep this request from a free backend.
        if self._unplaced.has_ready and (
            can_wait or Reach.of(prompt, tried, only) in self.queue.lines
        ):
            return None
        if (candidates := self.placer.candidates(prompt, group)) is None:
            return None
        some_are_full = len(candidates.backends) < len(group.members)
        if can_wait and some_are_full and self._unplaced.cache_gain(candidates, group.members):
            return None
        return candidates

    def _choose(
        self, prompt: Prompt, candidates: Candidates, only: Collection[Backend] | None
    ) -> Choice:
        if only is not None:
            return Choice(candidates.least_loaded(), "stored")
        if self.admission.overflowing and (choice := self.admission.choose(prompt, candidates)):
            return choice
        return self.placer.strategy.choose(prompt, candidates)

    def _reason_to_wait(self, prompt: Prompt, group: Group) -> str | None:
        """With no room to wait, a request is sent rather than refused."""
        has_room = self.admission.queue.has_room(prompt, beside=self.queue)
        return self.admission.why_wait(prompt, group) if has_room else None

    def _send_admitted(self, waiter: Waiter, backend: Backend | None) -> None:
        prompt, waiter.is_admitted = waiter.prompt, True
        group = self.placer.eligible(prompt.model, waiter.tried, None)
        candidates = None if self._unplaced.has_ready else self.placer.candidates(prompt, group)
        if candidates is None:
            self._unplaced.add(waiter)
        elif backend is not None and backend in candidates.backends:
            self._grant(waiter, candidates, Choice(backend, "room"))
        else:
            self._choose_and_grant(waiter, candidates)

    def _choose_and_grant(self, waiter: Waiter, candidates: Candidates) -> None:
        self._grant(waiter, candidates, self._choose(waiter.prompt, candidates, waiter.only))

    def _on_room(self, backend: Backend) -> None:
        if self.backpressure.windows:
            self.backpressure.send(backend)
        if self.queue.count:
            self._unplaced.serve()

    def _grant(self, waiter: Waiter, candidates: Candidates, choice: Choice) -> None:
        reservation = self.placer.grant(waiter.prompt, candidates, choice, is_sent=False)
        if self._unplaced.is_serving:
            self.placer.batch.add(reservation.backend)
        is_short = self.placer.working_set.is_short(waiter.prompt.tokens)
        ahead = waiter.is_typed or waiter.is_admitted or is_short
        self.backpressure.add(waiter, reservation, ahead=ahead)

    def _recall(self, waiter: Waiter, reservation: Reservation) -> bool:
        """Send a request back to the cache queue if, as its turn comes, it has to make room."""
        residency = reservation.entry and reservation.entry.residency
        if not residency or waiter.only is not None:
            return False
        has_room = self.admission.queue.has_room(waiter.prompt, beside=self.queue)
        if not (has_room and self.admission.must_leave(waiter, residency)):
            return False
        _take_back(reservation)
        self.admission.enqueue(waiter)
        return True

    def _move(self, waiter: Waiter, reservation: Reservation) -> bool:
        """Find another way for a request whose backend is no longer fit, if that risks no 503."""
        prompt, tried, only = waiter.prompt, {*waiter.tried, reservation.backend}, waiter.only
        group = self.placer.eligible(prompt.model, tried, only)
        is_paused = self._unplaced.is_paused(prompt.model, only) and self.queue.has_room(prompt)
        if not (is_paused or self.placer.candidates(prompt, group)):
            return False
        _take_back(reservation)
        if candidates := self.placer.candidates(prompt, group):
            self._choose_and_grant(waiter, candidates)
        else:
            self._unplaced.add(waiter)
        return True


def _take_back(reservation: Reservation) -> None:
    reservation.prefilled = False
    reservation.release()


def _as_requests(backend: Backend, sequences: float) -> float:
    return sequences * backend.inflight / backend.sequences if backend.sequences else sequences

"""The scheduler's entrance: grants a reservation now, or has the request wait for one.

A request may wait for two things, in this order:

1. Room for its conversation in a cache: `admission/admission.py`.
2. A backend that is up and under the operator's limits: `queue/placement_queue.py`.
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
from lbproxy.scheduler.placement.candidates import Candidates, Choice, Strategy
from lbproxy.scheduler.placement.placer import Placer
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import Prompt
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
        self.placer = Placer(policy, strategy, clock, self._serve_queue)
        self.backend_set, self.index = self.placer.backend_set, self.placer.index
        self._clock, self._order = clock, order or FirstCome()
        self.admission = Admission(
            policy, self.placer, clock, self._order, tenant_weights or {}, self._send_admitted
        )
        self._unplaced = PlacementQueue(
            policy, self.placer, clock, self._order, tenant_weights or {}, self._send_dequeued
        )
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
        self.refresh()

    def refresh(self) -> None:
        """Call after changing a backend's standing, models, weight or cache size."""
        self.backend_set.invalidate()
        backends = list(self.backend_set)
        self.index.resize(backends)
        self.refusals.note_standings()
        self.placer.first_tokens.fleet_size = len(backends) or 1
        self._serve_queue()

    @contextlib.contextmanager
    def one_change(self) -> Iterator[None]:
        """Nobody who waits is served or refused until the block ends."""
        self._unplaced.is_serving = True
        try:
            yield
        finally:
            self._unplaced.is_serving = False
            self.refresh()

    def set_peer_load(self, backend: Backend, requests: int, tokens: int) -> None:
        """Set what other replicas have open on the backend."""
        self.placer.shift_load(
            backend,
            backend.inflight + requests - backend.load,
            backend.pending + tokens - backend.backlog,
        )

    def read_cache(self, backend: Backend, reading: Reading) -> None:
        """Learn from what a backend has counted since the last reading."""
        working_set, token_seconds = self.placer.working_set, backend.prefill.token_seconds()
        working_set.expire()
        now = self._clock.time()
        backend.cache.read(reading, now, backend.load, token_seconds, working_set.mean_pause)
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
        if self.admission.overflowing and is_new and self._waits_for_cache(prompt, group):
            return None
        can_wait = self.queue.has_room(prompt)
        # Others were first, if only for another model of the same backends. But a queue that
        # other models have filled must not keep this request from a free backend.
        if self._unplaced.has_ready and (
            can_wait or Reach.of(prompt, tried, only) in self.queue.lines
        ):
            return None
        if (candidates := placer.candidates(prompt, group)) is None:
            return None
        some_are_full = len(candidates.backends) < len(group.members)
        if can_wait and some_are_full and self._unplaced.cache_gain(candidates, group.members):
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
        waiter, admission = Waiter(prompt, deliver, self._clock.time()), self.admission
        group = self.placer.eligible(prompt.model, tried, only)
        if not admitted and only is None and self._waits_for_cache(prompt, group):
            admission.enqueue(waiter, tried)
            return waiter
        # Those that wait for a cache and those that wait for a backend share the limits.
        while not self.queue.has_room(prompt, beside=admission.queue) and admission.admit_first():
            pass
        self._unplaced.add(waiter, tried, only)
        return waiter

    def cancel(self, waiter: Waiter) -> None:
        if waiter in self.admission.waiters:
            self.admission.remove(waiter, served=False)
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
        return self._waits_for_cache(prompt, self.placer.eligible(prompt.model, (), None))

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

    def _choose(
        self, prompt: Prompt, candidates: Candidates, only: Collection[Backend] | None
    ) -> Choice:
        if only is not None:
            return Choice(candidates.least_loaded(), "stored")
        if self.admission.overflowing and (choice := self.admission.choose(prompt, candidates)):
            return choice
        return self.placer.strategy.choose(prompt, candidates)

    def _waits_for_cache(self, prompt: Prompt, group: Group) -> str | None:
        """With no room to wait, a request is sent rather than refused."""
        has_room = self.admission.queue.has_room(prompt, beside=self.queue)
        return self.admission.why_wait(prompt, group) if has_room else None

    def _send_admitted(
        self, waiter: Waiter, barred: Collection[Backend], backend: Backend | None
    ) -> None:
        prompt = waiter.prompt
        group = self.placer.eligible(prompt.model, barred, None)
        candidates = None if self._unplaced.has_ready else self.placer.candidates(prompt, group)
        if candidates is None:
            self._unplaced.add(waiter, barred, None)
        elif backend is not None and backend in candidates.backends:
            self._grant(waiter, candidates, Choice(backend, "room"))
        else:
            self._grant(waiter, candidates, self._choose(prompt, candidates, None))

    def _send_dequeued(
        self, waiter: Waiter, candidates: Candidates, only: Collection[Backend] | None
    ) -> None:
        self._grant(waiter, candidates, self._choose(waiter.prompt, candidates, only))

    def _serve_queue(self) -> None:
        if self.queue.count:
            self._unplaced.serve()

    def _grant(self, waiter: Waiter, candidates: Candidates, choice: Choice) -> None:
        reservation = self.placer.grant(waiter.prompt, candidates, choice)
        reservation.waited = reservation.granted_at - waiter.since
        if self._unplaced.is_serving:
            self.placer.batch.add(reservation.backend)
        waiter.deliver(reservation)

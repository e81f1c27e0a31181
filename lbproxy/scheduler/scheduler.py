"""The one entrance to routing: grants a reservation now, or has the request wait for one."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from math import inf

from lbproxy import errors
from lbproxy.errors import ProxyError
from lbproxy.scheduler.admission.admission import Admission
from lbproxy.scheduler.admission.cache import Reading
from lbproxy.scheduler.backend import Backend, Group, Standing
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.candidates import Candidates, Choice, Strategy
from lbproxy.scheduler.placement.placer import Placer
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.fair_queue import ModelQueue, Queue, Reach, Waiter
from lbproxy.scheduler.queue.order import FirstCome, QueueOrder
from lbproxy.scheduler.queue.ready_queues import ReadyQueues
from lbproxy.scheduler.reservation import Reservation

LOOKAHEAD = 16
MIN_CACHE_GAIN = 512  # Fewer tokens than this are not worth leaving a backend idle for.
PATIENCE_FACTOR = 4  # A request waits for its cache this many times the prefill that it saves,
MAX_PATIENCE = 2.0  # but no more seconds than this.


class Scheduler:
    def __init__(
        self,
        policy: Policy,
        strategy: Strategy,
        clock: Clock,
        order: QueueOrder | None = None,
        tenant_weights: Mapping[str, float] | None = None,
    ) -> None:
        self.policy, self._weights = policy, tenant_weights
        self.queue = Queue(policy.max_queue, policy.max_queue_bytes, tenant_weights or {})
        self.placer = Placer(policy, strategy, clock, self._serve_queue)
        self.backend_set, self.index = self.placer.backend_set, self.placer.index
        self._clock, self._order = clock, order or FirstCome()
        self.admission = Admission(
            policy, self.placer, clock, self._order, tenant_weights or {}, self._send_admitted
        )
        self._ready, self._ready_version = ReadyQueues(), 0
        self._serving = False
        self.peers: int | None = None  # The replicas that report their load, if any could.

    def sibling(self, policy: Policy) -> "Scheduler":
        """One for other backends, which places and orders requests alike."""
        return Scheduler(policy, self.placer.strategy, self._clock, self._order, self._weights)

    def add(self, backends: Collection[Backend]) -> None:
        """Put backends on the ring, with points for their present weights."""
        self.backend_set.add({backend: backend.weight for backend in backends})
        self.refresh()

    def remove(self, backends: Collection[Backend]) -> None:
        """Their open reservations stay valid."""
        self.backend_set.remove(backends)
        self.admission.overflowing.difference_update(backends)
        self.refresh()

    def refresh(self) -> None:
        """Call after changing a backend's standing, models, weight or cache size."""
        self.backend_set.invalidate()
        backends = list(self.backend_set)
        self.index.resize(backends)
        self.placer.pace.fleet_size = len(backends) or 1
        self._serve_queue()

    @contextlib.contextmanager
    def one_change(self) -> Iterator[None]:
        """Nobody who waits is served or refused until the block ends."""
        self._serving = True
        try:
            yield
        finally:
            self._serving = False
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
            if self._may_wait_for_backend(prompt.model, only):
                return None
            raise errors.no_backend()
        is_new = not admitted and only is None
        if self.admission.overflowing and is_new and self._waits_for_cache(prompt, group):
            return None
        can_wait = self.queue.has_room(prompt)
        # Others were first, if only for another model of the same backends. But a queue that
        # other models have filled must not keep this request from a free backend.
        if self._ready.lines and (can_wait or Reach.of(prompt, tried, only) in self.queue.lines):
            return None
        if (candidates := placer.candidates(prompt, group)) is None:
            return None
        some_are_full = len(candidates.backends) < len(group.members)
        if can_wait and some_are_full and self._cache_gain(candidates, group.members):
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
            admission.hold(waiter, tried)
            return waiter
        # Those that wait for a cache and those that wait for a backend share the limits.
        while not self.queue.has_room(prompt, beside=admission.queue) and admission.admit_first():
            pass
        self._wait_for_backend(waiter, tried, only)
        return waiter

    def _wait_for_backend(
        self, waiter: Waiter, tried: Collection[Backend], only: Collection[Backend] | None
    ) -> None:
        prompt, match = waiter.prompt, self.index.match(waiter.prompt)
        has_backend = bool(self.placer.eligible(prompt.model, tried, only).members)
        if not has_backend and not self._may_wait_for_backend(prompt.model, only):
            return waiter.deliver(errors.no_backend())
        # Whatever comes up after an outage is worth another try.
        reach = Reach.of(prompt, tried if has_backend else (), only)
        place = self._order.place(prompt, max(1, prompt.tokens - match.tokens), waiter.since)
        while not self.queue.has_room(prompt):
            if (victim := self.queue.victim(prompt, reach, place)) is None:
                return waiter.deliver(errors.queue_full())
            self._refuse(victim, errors.queue_full())
        line = self.queue.add(waiter, reach, place)
        limit = self.policy.queue_timeout if has_backend else self.policy.no_backend_wait
        waiter.deadline = self._clock.call_later(limit, partial(self._expire, waiter, limit))
        if has_backend:
            self._enlist(line)
        return self._serve_queue()

    def cancel(self, waiter: Waiter) -> None:
        if waiter in self.admission.waiters:
            self.admission.remove(waiter, served=False)
        elif waiter.lane is not None:
            self._dequeue(waiter, served=False)
            self._serve_queue()

    def preview(
        self, prompt: Prompt, tried: Collection[Backend] = ()
    ) -> tuple[Candidates, Choice] | None:
        """The choice that `place` would make, with its scores. Changes nothing."""
        group = self.placer.eligible(prompt.model, tried, None)
        if (candidates := self.placer.candidates(prompt, group)) is None:
            return None
        candidates.scores, strategy = {}, self.placer.strategy
        with contextlib.suppress(TypeError, copy.Error):  # A user's class may hold a lock.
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
        if not (group.members or self._may_wait_for_backend(prompt.model, None)):
            raise errors.no_backend()
        has_room = self.queue.has_room(prompt)
        if candidates and not (self.policy.prefill_budget and reach in self.queue.lines):
            return has_room and self._cache_gain(candidates, group.members) > 0
        place = self._order.place(prompt, prompt.tokens, self._clock.time())
        if not (has_room or self.queue.victim(prompt, reach, place)):
            raise errors.queue_full()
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
        return self.admission.obstacle(prompt, group) if has_room else None

    def _send_admitted(
        self, waiter: Waiter, barred: Collection[Backend], backend: Backend | None
    ) -> None:
        prompt = waiter.prompt
        group = self.placer.eligible(prompt.model, barred, None)
        candidates = None if self._ready.lines else self.placer.candidates(prompt, group)
        if candidates is None:
            self._wait_for_backend(waiter, barred, None)
        elif backend is not None and backend in candidates.backends:
            self._grant(waiter, candidates, Choice(backend, "room"))
        else:
            self._grant(waiter, candidates, self._choose(prompt, candidates, None))

    def _grant(self, waiter: Waiter, candidates: Candidates, choice: Choice) -> None:
        reservation = self.placer.grant(waiter.prompt, candidates, choice)
        reservation.waited = reservation.granted_at - waiter.since
        if self._serving:
            self.placer.batch.add(reservation.backend)
        waiter.deliver(reservation)

    def _may_wait_for_backend(self, model: str | None, only: Collection[Backend] | None) -> bool:
        """True in a pause, or in an outage that the operator has asked us to sit out."""
        if self._is_on_hold(model, only):
            return True
        if only is not None or self.policy.no_backend_wait <= 0:
            return False
        return not self.placer.eligible(model, (), None).members

    def _is_on_hold(self, model: str | None, only: Collection[Backend] | None) -> bool:
        is_held = self.backend_set.paused_until(model, only) == inf
        return is_held and not self.placer.eligible(model, (), only).members

    def _serve_queue(self) -> None:
        if not self.queue.count or self._serving:  # `deliver` may call back into the scheduler.
            return
        self._serving = True
        try:
            while self._serve_one():
                pass
        finally:
            self._serving = False
            self.placer.batch.clear()

    def _serve_one(self) -> bool:
        """Answer one waiting request, if any can be. Lines take turns by their first requests."""
        if self._ready_version != self.backend_set.version:
            self._ready, self._ready_version = ReadyQueues(), self.backend_set.version
            for line in list(self.queue.lines.values()):
                self._enlist(line)
            return True
        closed: set[Backend] = set()
        for pool, lines in self._ready.pools(closed):
            front = (waiter for line in lines for waiter in line.front(LOOKAHEAD))
            for waiter in islice(front, LOOKAHEAD):
                if (served := self._serve(waiter, closed)) is None:
                    closed |= pool  # Nobody overtakes it, or a large prompt would never go.
                    break
                if served:
                    return True
        return False

    def _enlist(self, line: ModelQueue) -> None:
        """Put a line on the rota. Without backends, it waits for a change or is refused."""
        if line in self._ready.lines:
            self._ready.update(line)
        elif backends := self.placer.eligible(*line.reach).members:
            self._ready.add(line, frozenset(backends))
        elif not self._may_wait_for_backend(line.reach.model, line.reach.only):
            while line.lanes:
                self._refuse(line.head(), errors.no_backend())

    def _serve(self, waiter: Waiter, closed: set[Backend]) -> bool | None:
        """Return whether it went, or None if it fits nowhere."""
        assert waiter.lane is not None
        placer, prompt, reach = self.placer, waiter.prompt, waiter.lane.line.reach
        group = placer.eligible(*reach)
        candidates = placer.candidates(prompt, group)
        if candidates and closed:
            candidates.backends = {b: None for b in candidates.backends if b not in closed}
        if candidates is None or not candidates.backends:
            return None
        if waiter.patient and (gain := self._cache_gain(candidates, group.members)):
            if waiter.patience is None:
                patience = min(MAX_PATIENCE, PATIENCE_FACTOR * gain)
                waiter.patience = self._clock.call_later(patience, partial(self._hurry, waiter))
            return False
        self._dequeue(waiter, served=True)
        self._grant(waiter, candidates, self._choose(prompt, candidates, reach.only))
        return True

    def _cache_gain(self, candidates: Candidates, eligible: Collection[Backend]) -> float:
        """The seconds of prefill saved by waiting for a backend that has no room now."""
        match = candidates.match
        if match.tokens < MIN_CACHE_GAIN or not self.policy.waits_for_cache:
            return 0
        for holder in self.index.holders(match.path[-1][0], 1):
            if holder in eligible and holder not in candidates.backends:
                at_hand = max(map(candidates.cached_tokens, candidates.backends))
                if (tokens := candidates.cached_tokens(holder) - at_hand) >= MIN_CACHE_GAIN:
                    return holder.prefill.seconds_for(tokens)
        return 0

    def _hurry(self, waiter: Waiter) -> None:
        waiter.patient = False
        self._serve_queue()

    def _expire(self, waiter: Waiter, waited: float) -> None:
        assert waiter.lane is not None
        model, _, only = waiter.lane.line.reach
        now = self._clock.time()
        pause_end = (
            now if self._is_on_hold(model, only) else self.backend_set.paused_until(model, only)
        )
        if 0 < (grace := pause_end + self.policy.queue_timeout - now) < inf:  # It starts anew.
            waiter.deadline = self._clock.call_later(grace, partial(self._expire, waiter, waited))
        elif not self._may_wait_for_backend(model, only):
            self._refuse(waiter, errors.queue_timeout())
        elif waited >= (limit := self.policy.no_backend_wait):
            self._refuse(waiter, errors.no_backend())
        else:  # The last backend went away while it waited for room.
            expire = partial(self._expire, waiter, limit)
            waiter.deadline = self._clock.call_later(limit - waited, expire)
        self._serve_queue()

    def _refuse(self, waiter: Waiter, reason: ProxyError) -> None:
        self._dequeue(waiter, served=False)
        waiter.deliver(reason)

    def _dequeue(self, waiter: Waiter, *, served: bool) -> None:
        assert waiter.lane is not None
        line = waiter.lane.line
        self.queue.remove(waiter, served=served)
        self._ready.update(line)
        for timer in (waiter.deadline, waiter.patience):
            if timer:
                timer.cancel()
        waiter.deadline = waiter.patience = None

"""The queue of requests that no backend can take yet.

They wait here while every backend is at a limit that the operator has set (`MAX_BACKEND_INFLIGHT`,
`PREFILL_BUDGET`, `PREFILL_DELAY_FACTOR`), while the fleet is paused, or under `NO_BACKEND_WAIT`.
A backend is chosen only when a request leaves. This is the one wait that can end in a refusal.
"""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import islice
from math import inf

from lbproxy.errors import ProxyError
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.candidates import Candidates
from lbproxy.scheduler.placement.index import Residency
from lbproxy.scheduler.placement.placer import Placer
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.queue.fair_queue import ModelQueue, Queue, Reach, Waiter
from lbproxy.scheduler.queue.order import QueueOrder
from lbproxy.scheduler.queue.ready_queues import ReadyQueues
from lbproxy.scheduler.queue.refusals import Refusals

LOOKAHEAD = 16  # The requests that one step considers; bounds its cost.
MIN_CACHE_GAIN = 512  # Fewer tokens than this are not worth leaving a backend idle for.
PATIENCE_FACTOR = 4  # A request waits for its cache this many times the prefill that it saves,
MAX_PATIENCE = 2.0  # but no more seconds than this, unless the caches overflow.

Grant = Callable[[Waiter, Candidates], None]
"""Takes a request whose wait is over, and the backends that have room for it."""


class PlacementQueue:
    """Serves waiting requests as backends gain room, and refuses those that time out."""

    def __init__(
        self,
        policy: Policy,
        placer: Placer,
        clock: Clock,
        order: QueueOrder,
        tenant_weights: Mapping[str, float],
        grant: Grant,
    ) -> None:
        self.queue = Queue(policy.max_queue, policy.max_queue_bytes, tenant_weights)
        self.refusals = Refusals(placer.backend_set, clock)
        self.is_serving = False
        self._policy, self._placer, self._clock, self._order = policy, placer, clock, order
        self._grant = grant
        self._kept: dict[Waiter, Residency] = {}  # Their conversations' previous turns.
        self._ready, self._ready_version = ReadyQueues(), 0

    @property
    def has_ready(self) -> bool:
        """Whether any request waits for room on a backend that is up."""
        return bool(self._ready.lines)

    def is_wanted(self, backend: Backend) -> bool:
        """Whether any request waits for room on this backend, among others."""
        return backend in self._ready.wanted

    def add(self, waiter: Waiter) -> None:
        prompt, tried, only = waiter.prompt, waiter.tried, waiter.only
        match = self._placer.index.match(prompt)
        has_backend = bool(self._placer.eligible(prompt.model, tried, only).members)
        if not has_backend and not self.may_wait_for_backend(prompt.model, only):
            return waiter.deliver(self.refusals.no_backend(prompt.model, only))
        # Whatever comes up after an outage is worth another try.
        reach = Reach.of(prompt, tried if has_backend else (), only)
        place = self._order.place(prompt, max(1, prompt.tokens - match.tokens), waiter.since)
        while not self.queue.has_room(prompt):
            refusal = self.refusals.queue_full(self.queue.oldest())
            if (victim := self.queue.victim(prompt, reach, place)) is None:
                return waiter.deliver(refusal)
            self._refuse(victim, refusal)
        line = self.queue.add(waiter, reach, place, ahead=waiter.is_typed)
        if before := self._placer.working_set.previous(match):
            self._placer.working_set.keep(prompt, self._kept.setdefault(waiter, before))
        limit = self._policy.queue_timeout if has_backend else self._policy.no_backend_wait
        waiter.deadline = self._clock.call_later(limit, partial(self._expire, waiter, limit))
        waiter.is_timed = lambda: not self.is_paused(prompt.model, only)
        if has_backend:
            self._enlist(line)
        return self.serve()

    def cancel(self, waiter: Waiter) -> None:
        self._dequeue(waiter, served=False)
        self.serve()

    def may_wait_for_backend(self, model: str | None, only: Collection[Backend] | None) -> bool:
        """True in a pause, or in an outage that the operator has asked us to sit out."""
        if self.is_paused(model, only):
            return True
        if only is not None or self._policy.no_backend_wait <= 0:
            return False
        return not self._placer.eligible(model, (), None).members

    def is_paused(self, model: str | None, only: Collection[Backend] | None) -> bool:
        is_paused = self._placer.backend_set.paused_until(model, only) == inf
        return is_paused and not self._placer.eligible(model, (), only).members

    def serve(self) -> None:
        if not self.queue.count or self.is_serving:  # `deliver` may call back into the scheduler.
            return
        self.is_serving = True
        try:
            while self._serve_one():
                pass
        finally:
            self.is_serving = False
            self._placer.batch.clear()

    def _serve_one(self) -> bool:
        """Answer one waiting request, if any can be. Lines take turns by their first requests."""
        if self._ready_version != self._placer.backend_set.version:
            self._ready, self._ready_version = ReadyQueues(), self._placer.backend_set.version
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
        """Mark a line as ready. Without backends, it waits for a change or is refused."""
        if line in self._ready.lines:
            self._ready.update(line)
        elif backends := self._placer.eligible(*line.reach).members:
            self._ready.add(line, frozenset(backends))
        elif not self.may_wait_for_backend(line.reach.model, line.reach.only):
            while line.lanes:
                refusal = self.refusals.no_backend(line.reach.model, line.reach.only)
                self._refuse(line.head(), refusal)

    def _serve(self, waiter: Waiter, closed: set[Backend]) -> bool | None:
        """Return whether it went, or None if it fits nowhere."""
        assert waiter.lane is not None
        placer, prompt, reach = self._placer, waiter.prompt, waiter.lane.line.reach
        group = placer.eligible(*reach)
        candidates = placer.candidates(prompt, group)
        if candidates and closed:
            candidates.backends = {b: None for b in candidates.backends if b not in closed}
        if candidates is None or not candidates.backends:
            return None
        if waiter.prefers_cache and (gain := self.cache_gain(candidates, group.members)):
            if waiter.cache_timer is None:
                # Caches that overflow have no room for a second copy of a conversation.
                is_full = any(backend.cache.overflows for backend in candidates.backends)
                usual = min(MAX_PATIENCE, PATIENCE_FACTOR * gain)
                patience = self._policy.queue_timeout / 2 if is_full else usual
                waiter.cache_timer = self._clock.call_later(
                    patience, partial(self._stop_preferring_cache, waiter)
                )
            return False
        self._dequeue(waiter, served=True)
        self._grant(waiter, candidates)
        return True

    def cache_gain(self, candidates: Candidates, eligible: Collection[Backend]) -> float:
        """The seconds of prefill saved by waiting for a backend that has no room now."""
        match = candidates.match
        if match.tokens < MIN_CACHE_GAIN or not self._policy.waits_for_cache:
            return 0
        for backend in self._placer.index.backends_with(match.path[-1][0], 1):
            if backend in eligible and backend not in candidates.backends:
                at_hand = max(map(candidates.cached_tokens, candidates.backends))
                if (tokens := candidates.cached_tokens(backend) - at_hand) >= MIN_CACHE_GAIN:
                    return backend.prefill.seconds_for(tokens)
        return 0

    def _stop_preferring_cache(self, waiter: Waiter) -> None:
        waiter.prefers_cache = False
        self.serve()

    def _expire(self, waiter: Waiter, waited: float) -> None:
        assert waiter.lane is not None
        model, _, only = waiter.lane.line.reach
        now = self._clock.time()
        pause_end = (
            now
            if self.is_paused(model, only)
            else self._placer.backend_set.paused_until(model, only)
        )
        if (
            0 < (grace := pause_end + self._policy.queue_timeout - now) < inf
        ):  # A pause restarts it.
            waiter.deadline = self._clock.call_later(grace, partial(self._expire, waiter, waited))
        elif not self.may_wait_for_backend(model, only):
            self._refuse(waiter, self.refusals.queue_timeout(waited))
        elif waited >= (limit := self._policy.no_backend_wait):
            self._refuse(waiter, self.refusals.no_backend(model, only))
        else:  # The last backend went away while it waited for room.
            expire = partial(self._expire, waiter, limit)
            waiter.deadline = self._clock.call_later(limit - waited, expire)
        self.serve()

    def _refuse(self, waiter: Waiter, reason: ProxyError) -> None:
        self._dequeue(waiter, served=False)
        waiter.deliver(reason)

    def _dequeue(self, waiter: Waiter, *, served: bool) -> None:
        assert waiter.lane is not None
        line = waiter.lane.line
        self.queue.remove(waiter, served=served)
        self._ready.update(line)
        if before := self._kept.pop(waiter, None):
            self._placer.working_set.stop_keeping(before)
        for timer in (waiter.deadline, waiter.cache_timer):
            if timer:
                timer.cancel()
        waiter.deadline = waiter.cache_timer = waiter.is_timed = None

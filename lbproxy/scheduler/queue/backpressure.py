"""Keeps a busy backend's queue in the proxy, where priorities and tenants' shares apply.

vLLM starts requests first come, first served, so whoever sends the most owns its queue. Once a
backend's metrics show a standing queue, it gets a *window*: a limit on the requests that it has
been sent and has not begun to answer. The window is as many as it has started, and a few more.

A request beyond the window has its backend and its reservation already, so placement is the same
as without a window. It only waits here and not inside vLLM, and like that wait this one has no
timeout and ends in no refusal.
"""

from collections.abc import Callable, Iterator, Mapping
from math import ceil, inf
from typing import NamedTuple

from lbproxy.scheduler.backend import Backend, Group
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.placer import Placer
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.queue.fair_queue import Queue, Reach, Waiter
from lbproxy.scheduler.queue.order import QueueOrder
from lbproxy.scheduler.reservation import Reservation

# The requests that should wait inside vLLM, so that it never lacks one to start: this many, or as
# many as it starts while news of a start reaches us and the next request reaches it.
MIN_SPARE, ROUND_TRIP_SECONDS = 1, 0.05
# A queue is left to vLLM unless it has this many requests, and takes this long to start. Shorter
# ones come of requests that arrive together, or during a step.
MIN_QUEUE, MIN_QUEUE_SECONDS = 2, 0.5


Divert = Callable[[Waiter, Reservation], bool]
"""May release the reservation and find the request another way. Returns whether it did."""


class _Seen(NamedTuple):
    """A backend's counts at one reading of its metrics."""

    at: float
    running: float
    waiting: float
    answered: int
    had_queue: bool

    @property
    def counts(self) -> tuple[float, float, int]:
        return self.running, self.waiting, self.answered


class _Window:
    """One backend's limit, and the requests that wait for it."""

    def __init__(self, backend: Backend) -> None:
        self.reach = Reach(None, frozenset(), (backend,))
        self.limit = self.spare = 0
        self.waiting = 0
        self.was_needed = False  # Somebody has waited since the last reading.
        self.is_sending = False


class Backpressure:
    """The windows of all backends that have a queue of their own."""

    def __init__(
        self,
        policy: Policy,
        placer: Placer,
        clock: Clock,
        order: QueueOrder,
        tenant_weights: Mapping[str, float],
        recall: Divert,
    ) -> None:
        self.queue = Queue(policy.max_queue, policy.max_queue_bytes, tenant_weights)
        """Has a line for each backend, whatever the model. Beyond its limits, requests are sent."""
        self.waiters: dict[Waiter, Reservation] = {}
        self.windows: dict[Backend, _Window] = {}
        self._placer, self._clock, self._order = placer, clock, order
        self._recall = recall  # Is offered each request as its turn comes.
        self._seen: dict[Backend, _Seen] = {}

    def governs(self, group: Group) -> bool:
        return not self.windows.keys().isdisjoint(group.members.keys())

    def waiting_for(self, backend: Backend) -> int:
        return window.waiting if (window := self.windows.get(backend)) else 0

    def read(self, backend: Backend, running: float, waiting: float) -> None:
        """Open, resize or close a backend's window, from the sequences that vLLM counts."""
        now, last, window = self._clock.time(), self._seen.get(backend), self.windows.get(backend)
        if backend.cache.has_foreign_traffic:  # Others would take all that we leave.
            return self.close(backend)
        # vLLM updates its counts after each step, which may take longer than between readings.
        if window and last and running and last.counts == (running, waiting, backend.answered):
            return None
        kept = self.waiting_for(backend)
        sent = backend.inflight - kept
        # Other replicas' requests wait there too, and one of ours may be many sequences.
        ours = min(waiting, sent * waiting / (running + waiting or 1))
        rate = (backend.answered - last.answered) / (now - last.at or inf) if last else 0
        has_queue = ours >= max(MIN_QUEUE, rate * MIN_QUEUE_SECONDS)
        self._seen[backend] = _Seen(now, running, waiting, backend.answered, has_queue)
        if last is None:
            return None
        if window is None:
            if not (last.had_queue and has_queue):  # One reading may be of a passing burst.
                return None
            window = self.windows[backend] = _Window(backend)
        elif not (waiting or window.was_needed):
            return self.close(backend)
        if waiting >= window.spare:
            window.spare //= 2
        elif not (waiting or last.waiting):  # Twice none waited there: it can start more.
            window.spare *= 2
        # Those that vLLM does not have are on their way, which shows a round trip that is slower.
        in_transit = sent - running - waiting
        window.spare = ceil(max(MIN_SPARE, rate * ROUND_TRIP_SECONDS, in_transit, window.spare))
        window.limit = max(0, round(backend.unanswered - kept - ours)) + window.spare
        window.was_needed = kept > 0
        return self.send(backend)

    def add(self, waiter: Waiter, reservation: Reservation, *, ahead: bool) -> None:
        """Deliver a reservation, now or once the backend's window has room."""
        window, prompt = self.windows.get(reservation.backend), waiter.prompt
        if window is None or not self.queue.has_room(prompt):
            return self._deliver(waiter, reservation)
        uncached = max(1, reservation.tokens - reservation.cached_tokens)
        place = self._order.place(prompt, uncached, waiter.asked_at)
        self.queue.add(waiter, window.reach, place, ahead=ahead)
        self.waiters[waiter] = reservation
        window.waiting += 1
        self.send(reservation.backend)
        window.was_needed |= window.waiting > 0
        return None

    def send(self, backend: Backend) -> None:
        """Call when the backend has begun an answer, or lost a request."""
        window = self.windows.get(backend)
        if window is None or window.is_sending:  # `deliver` may call back into the scheduler.
            return
        window.is_sending = True
        try:
            while window.waiting and backend.unanswered - window.waiting < window.limit:
                waiter = self.queue.lines[window.reach].head()
                reservation = self.remove(waiter, served=True)
                if not self._recall(waiter, reservation):
                    self._deliver(waiter, reservation)
        finally:
            window.is_sending = False

    def remove(self, waiter: Waiter, *, served: bool) -> Reservation:
        reservation = self.waiters.pop(waiter)
        self.queue.remove(waiter, served=served)
        self.windows[reservation.backend].waiting -= 1
        return reservation

    def close(self, backend: Backend, move: Divert | None = None) -> None:
        """Drop a backend's window. Its requests are sent, but for those that `move` takes."""
        self._seen.pop(backend, None)
        taken = [(waiter, self.remove(waiter, served=True)) for waiter in self._line(backend)]
        self.windows.pop(backend, None)
        for waiter, reservation in taken:
            if not (move and move(waiter, reservation)):
                self._deliver(waiter, reservation)

    def _line(self, backend: Backend) -> Iterator[Waiter]:
        window = self.windows.get(backend)
        while window and window.waiting:
            yield self.queue.lines[window.reach].head()

    def _deliver(self, waiter: Waiter, reservation: Reservation) -> None:
        self._placer.note_sent(reservation)
        reservation.waited = reservation.granted_at - waiter.since
        waiter.deliver(reservation)

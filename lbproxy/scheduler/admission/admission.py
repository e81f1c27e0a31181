"""Lets conversations take turns in caches that cannot keep them all. See docs/working-set.md.

Nothing here acts until a cache overflows. Then:

- A resident, whose conversation is in a backend's working set, goes there at once. So does a
  short prompt, anywhere, and the retry of a turn that was cut when its backend died.
- Any other request needs room in a working set, and waits for it in the cache queue. Only a
  backend with nothing to do takes it without. A turn that a person typed goes first.
- A resident gives up its place, before a turn, if the cache is overfull or if the place is
  claimed: by a better priority, by a typed turn, or by a request that has waited long enough.
- With an offload tier, those last two just enter. A resident keeps its place until they have
  pushed its blocks out, so the whole tier stays in use.
"""

import heapq
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from math import inf, sqrt
from statistics import fmean
from typing import NamedTuple

from lbproxy.scheduler.admission.cache import FILL
from lbproxy.scheduler.admission.room import Claim, Room, tokens_needed
from lbproxy.scheduler.backend import Backend, Group
from lbproxy.scheduler.clock import Clock, Timer
from lbproxy.scheduler.placement.candidates import Candidates, Choice
from lbproxy.scheduler.placement.index import Residency
from lbproxy.scheduler.placement.placer import Placer
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.fair_queue import ModelQueue, Queue, Reach, Waiter
from lbproxy.scheduler.queue.order import FirstCome, QueueOrder, ShortestFirst

# In times to prefill a whole cache, when as many tokens wait as fit the caches. Swaps then take
# about a fifth of the backends' time.
PATIENCE = 4.5
LONGEST_PATIENCE = 0.75  # Of `MAX_CACHE_WAIT`. The rest is the time that it takes to make room.
# A resident's wait for the GPU counts for this much of the patience at most. Otherwise, once that
# wait is long, each that loses its place would return at once, and every turn would be a miss.
RESIDENT_SHARE = 1 / 3
# How often the queue is looked at. A slower look leaves room unused; a faster one only costs CPU.
LOOKS_PER_PAUSE = 16
MIN_LOOK_SECONDS, MAX_LOOK_SECONDS = 0.01, 1.0
FRONT_PER_BACKEND, MAX_FRONT = 4, 256  # The requests that one look considers; bounds its cost.
MAX_PLACES_KEPT = 10_000  # For clients that hung up and may ask again; bounds memory.


class Demand(NamedTuple):
    """A model's need for its backends' caches, that of other replicas' requests included."""

    working_set: int
    """Tokens of live conversations: resident, or waiting. Models that share backends share it."""
    capacity: int
    waiting: list[Waiter]
    """This replica's requests for the model, the oldest first."""

    @property
    def ratio(self) -> float:
        return self.working_set / (self.capacity or 1)


Send = Callable[[Waiter, Backend | None], None]
"""Takes a request whose wait is over, and the backend that has room for it, if any has."""


class Admission:
    """The cache queue, and the decision of who enters a cache when."""

    def __init__(
        self,
        policy: Policy,
        placer: Placer,
        clock: Clock,
        order: QueueOrder,
        tenant_weights: Mapping[str, float],
        send: Send,
        waiting_for: Callable[[Backend], int],
    ) -> None:
        self.queue = Queue(policy.max_queue, policy.max_cache_wait_bytes, tenant_weights)
        """Has a line for each set of backends, whatever the model."""
        self.waiters: dict[Waiter, int] = {}
        """Each with the tokens that it would add to a working set."""
        self.overflowing: set[Backend] = set()
        self.enabled = policy.max_cache_wait > 0
        """Once it is cleared, all who wait are sent. Working sets are counted either way."""
        self._policy, self._placer, self._clock, self._order = policy, placer, clock, order
        self._working_set, self._send = placer.working_set, send
        self._waiting_for = waiting_for  # The requests that `Backpressure` keeps for a backend.
        self._waiting_tokens: defaultdict[Reach, int] = defaultdict(int)
        self._room = Room(placer.working_set)
        self._first_asked: OrderedDict[tuple[str, int], float] = OrderedDict()
        self._entering: dict[tuple[Reach, int, str], Waiter] = {}
        """Admitted, but still waiting for its backend. The next of its lane waits for that."""
        self._timer: Timer | None = None

    def review(self, backend: Backend) -> None:
        """Call after its cache has had a reading."""
        backend.cache.overflows &= self.enabled
        (self.overflowing.add if backend.cache.overflows else self.overflowing.discard)(backend)

    def is_typed(self, prompt: Prompt) -> bool:
        """Whether it goes ahead of tools' turns. A user's own queue order decides that itself."""
        if not prompt.ends_in_user_text or not isinstance(self._order, FirstCome | ShortestFirst):
            return False
        before = self._working_set.previous(self._placer.index.match(prompt))
        return self._working_set.pauses.is_typed(prompt, before)

    def governs(self, group: Group) -> bool:
        return self.enabled and not group.members.keys().isdisjoint(self.overflowing)

    def why_wait(self, prompt: Prompt, group: Group) -> str | None:
        """Why a new request has to wait, if it has to. Changes nothing."""
        if not self._concerns(prompt, group) or self.was_cut(prompt, group):
            return None
        self._working_set.expire()
        match, is_typed = self._placer.index.match(prompt), self.is_typed(prompt)
        if home := self._room.home(prompt, match, group.members):
            if not home.load or self._waiting_for(home):  # Then `must_leave` decides, later.
                return None
            before, growth = self._working_set.previous(match), tokens_needed(prompt, match, home)
            return self._reason_to_leave(
                prompt, home, growth, before.turns if before else 0, is_typed
            )
        if any(_overlaps(reach, group) for reach in self.queue.lines):
            return "other conversations are waiting for room in a cache"
        backend = self._room.best_place(prompt, match, group.members, is_typed)
        if self._room.fits(prompt, match, backend, is_typed) or not backend.load:
            return None
        return "no cache has room for its conversation"

    def was_cut(self, prompt: Prompt, group: Group) -> bool:
        """Whether its conversation's last answer broke off, on a backend that is now out."""
        before = self._working_set.previous(self._placer.index.match(prompt))
        if before is None or before.ended_in_tool_call is not None:
            return False
        return before.backend not in group.members

    def must_leave(self, waiter: Waiter, residency: Residency) -> bool:
        """Whether a request that is about to be sent, after a wait for its backend, makes room.

        Of all residents it has waited longest, so its blocks are the next that the cache evicts.
        """
        prompt, backend = waiter.prompt, residency.backend
        if waiter.is_admitted or waiter.is_typed or self._working_set.is_short(prompt.tokens):
            return False
        if not (self.enabled and backend in self.overflowing) or backend.load <= 1:
            return False
        self._working_set.expire()
        turns = residency.turns - 1
        if backend.cache.has_tier and residency.lookup.is_mostly_found(inf):
            # An overfull working set is no reason here: a tier shows by itself who has to go.
            is_claimed = self._room.is_claimed(backend, prompt.priority, turns)
            return is_claimed or self._working_set.was_evicted(residency)
        return self._reason_to_leave(prompt, backend, 0, turns, False) is not None

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice | None:
        """Where an admitted request goes. None leaves it to the strategy."""
        if not self._concerns(prompt, candidates.group):
            return None
        match, backends = candidates.match, candidates.backends
        if home := self._room.home(prompt, match, backends):
            return Choice(home, "cache") if candidates.within_bound(home) else None
        return Choice(self._room.best_place(prompt, match, backends, self.is_typed(prompt)), "room")

    def enqueue(self, waiter: Waiter) -> None:
        prompt, working_set = waiter.prompt, self._working_set
        match = self._placer.index.match(prompt)
        if before := working_set.previous(match):
            working_set.note_return(prompt, before)
            working_set.dismiss(before)
        # A client that gave up and asks again goes on from where it was.
        now, limit = waiter.since, self._policy.max_cache_wait
        since = self._first_asked.pop(key := _identity(prompt), now)
        waiter.asked_at = self._first_asked[key] = since if now - since < 2 * limit else now
        if len(self._first_asked) > MAX_PLACES_KEPT + self.queue.count:
            self._first_asked.popitem(last=False)
        lingering = before.own if before and before.node else 0
        need = max(1, prompt.tokens - match.live_tokens() + lingering)
        self.waiters[waiter] = need
        waiter.waited_resident = self._clock.time() - waiter.since
        reach = _reach(self._group_of(waiter))
        place = self._order.place(prompt, need, waiter.asked_at)
        self.queue.add(waiter, reach, place, ahead=waiter.is_typed)
        self._waiting_tokens[reach] += need
        if not waiter.is_remote:
            remaining = max(0.0, waiter.asked_at + limit - self._clock.time())
            waiter.deadline = self._clock.call_later(remaining, partial(self._admit, waiter))
            if self._placer.journal:
                self._placer.journal.began(waiter, prompt, None)
        self._look_soon(at_once=waiter.is_typed)

    def enqueue_remote(self, prompt: Prompt) -> Waiter:
        """Keep a place in the line for another replica's request."""
        waiter = Waiter(prompt, lambda _: None, self._clock.time())
        waiter.is_remote, waiter.is_typed = True, self.is_typed(prompt)
        self.enqueue(waiter)
        return waiter

    def remove(self, waiter: Waiter, *, served: bool) -> None:
        assert waiter.lane is not None
        reach = waiter.lane.line.reach
        self.queue.remove(waiter, served=served)
        self._waiting_tokens[reach] -= self.waiters.pop(waiter)
        if reach not in self.queue.lines:
            del self._waiting_tokens[reach]
        if not self.waiters:
            self._room.claims.clear()
            self._entering.clear()
            self._working_set.pauses.longest_residency = inf
        if served:
            self._first_asked.pop(_identity(waiter.prompt), None)
        if self._placer.journal and not waiter.is_remote:
            self._placer.journal.ended(waiter, served=served)
        if waiter.deadline:
            waiter.deadline.cancel()
            waiter.deadline = None

    def admit_first(self) -> bool:
        """Make room in the queue, if any of this replica's requests waits."""
        if waiter := next((waiter for waiter in self.waiters if not waiter.is_remote), None):
            self._admit(waiter)
        return waiter is not None

    def demand(self, models: Collection[str | None] = (None,)) -> dict[str | None, Demand]:
        """None stands for the whole fleet."""
        self._working_set.expire()
        waiting: defaultdict[str | None, list[Waiter]] = defaultdict(list)
        for waiter in self.waiters:
            if not waiter.is_remote:
                for model in {None, waiter.prompt.model}:
                    waiting[model].append(waiter)
        groups = {model: self._placer.backend_set.group(model) for model in models}
        sums = {group: self._sums(group) for group in set(groups.values())}
        return {model: Demand(*sums[group], waiting[model]) for model, group in groups.items()}

    def _sums(self, group: Group) -> tuple[int, int]:
        tokens = sum(backend.cache.working_set for backend in group.members)
        tokens += sum(n for reach, n in self._waiting_tokens.items() if _overlaps(reach, group))
        return tokens, sum(backend.cache.tokens for backend in group.members)

    def _admit(self, waiter: Waiter, backend: Backend | None = None) -> None:
        self.remove(waiter, served=True)
        self._send(waiter, backend)

    def _group_of(self, waiter: Waiter) -> Group:
        return self._placer.eligible(waiter.prompt.model, waiter.tried, None)

    def _concerns(self, prompt: Prompt, group: Group) -> bool:
        is_long = bool(prompt.blocks) and not self._working_set.is_short(prompt.tokens)
        return is_long and self.governs(group)

    def _reason_to_leave(
        self, prompt: Prompt, home: Backend, growth: int, turns: int, is_typed: bool
    ) -> str | None:
        is_urgent = is_typed or self.queue.has_worse_than(prompt.priority)
        return self._room.reason_to_leave(
            home, growth, prompt.priority, turns, is_typed=is_typed, is_urgent=is_urgent
        )

    def _look_soon(self, *, at_once: bool = False) -> None:
        """The queue is polled: room comes as residencies expire, which is no event."""
        if at_once:
            if self._timer:
                self._timer.cancel()
            self._timer = self._clock.call_later(0, self._look)
        elif self._timer is None and self.waiters:
            seconds = self._working_set.pauses.residency_seconds / LOOKS_PER_PAUSE
            seconds = min(MAX_LOOK_SECONDS, max(MIN_LOOK_SECONDS, seconds))
            self._timer = self._clock.call_later(seconds, self._look)

    def _look(self) -> None:
        self._timer = None
        if self.waiters:
            refills = (b.cache.tokens * b.cache.payoff.token_seconds for b in self.overflowing)
            self._working_set.pauses.longest_residency = max(refills, default=0) or inf
        self._working_set.expire()
        self._room.claims.clear()
        self._entering = {lane: each for lane, each in self._entering.items() if each.lane}
        for line in sorted(self.queue.lines.values(), key=ModelQueue.urgency):
            if not line.lanes:
                continue
            head = line.head()
            if self.governs(group := self._group_of(head)):
                self._serve(line, group)
            elif (
                group.members
                or self._placer.backend_set.paused_until(head.prompt.model, None) < inf
            ):
                # The head's adapter may be gone, while the rest of its line still have to wait.
                for waiter in [each for each in line.waiters() if not each.is_remote]:
                    if waiter in self.waiters and not self.governs(self._group_of(waiter)):
                        self._admit(waiter)
        self._look_soon()

    def _serve(self, line: ModelQueue, group: Group) -> None:
        """Admit those at the front that fit. The others claim the room that they will need."""
        patience = self._patience(line, group)
        for member in group.members:
            member.cache.wanted = True
        idle = [backend for backend in group.members if not backend.load]
        by_room = sorted((-self._room.unclaimed(b), n, b) for n, b in enumerate(group.members))
        length = min(MAX_FRONT, FRONT_PER_BACKEND * len(group.members))
        front, first_blocked = deque(line.front(length)), None
        for _ in range(MAX_FRONT):
            if not front:
                return
            # Sending may have called back into the scheduler, and the fleet may have changed.
            if (waiter := front.popleft()) not in self.waiters or not self._is_for(waiter, group):
                continue
            prompt, (_, number, roomiest) = waiter.prompt, by_room[0]
            if (lane := (line.reach, prompt.priority, prompt.tenant)) in self._entering:
                continue
            match = self._placer.index.match(prompt)
            # A typed turn, or one that typed turns would else keep out for ever.
            is_urgent = not waiter.overtakes_left
            is_overdue = is_urgent or self._has_waited(waiter, patience)
            backend = self._room.former_home(prompt, match, group.members, is_urgent)
            if backend is None and self._room.fits(prompt, match, roomiest, is_urgent):
                backend = roomiest
            if backend is None and is_overdue and self._takes_without_room(roomiest):
                backend = roomiest
            while backend is None and idle:
                backend = None if (last := idle.pop()).load else last
            if backend is None or waiter.is_remote:
                claim = Claim(tokens_needed(prompt, match, roomiest), prompt.priority, is_overdue)
                self._room.claims.setdefault(roomiest, []).append(claim)
                first_blocked = first_blocked or waiter
            else:
                if is_urgent and first_blocked and first_blocked.overtakes_left:
                    first_blocked.overtakes_left -= 1  # It is another tenant's.
                self._admit(waiter, backend)
                if not line.lanes:
                    return
                if waiter.lane:
                    self._entering[lane] = waiter
                if first_blocked is None:  # It may now be another tenant's turn.
                    front = deque(line.front(length))
            heapq.heapreplace(by_room, (-self._room.unclaimed(roomiest), number, roomiest))

    def _has_waited(self, waiter: Waiter, patience: float) -> bool:
        uncounted = max(0, waiter.waited_resident - RESIDENT_SHARE * patience)
        return self._clock.time() - waiter.asked_at - uncounted > patience

    def _takes_without_room(self, backend: Backend) -> bool:
        """True if its residents stand in line, where `must_leave` finds those pushed out."""
        return backend.cache.has_tier and self._waiting_for(backend) > 0

    def _is_for(self, waiter: Waiter, group: Group) -> bool:
        own = self._group_of(waiter)
        return own is group or own.members.keys() == group.members.keys()

    def _patience(self, line: ModelQueue, group: Group) -> float:
        """How long a request waits before it may take an equal's place.

        Each swap costs a prefill, so a longer line must be paid for in longer waits or in lower
        throughput. The square root splits it between the two.
        """
        caches = [backend.cache for backend in group.members]
        # A tier that we have found makes swaps no dearer, so it must not make waits longer.
        sizes = {cache: min(cache.tokens, cache.given or inf) for cache in caches}
        # Newcomers overfill a tier's working set until the residents that they displace are found.
        overfill = sum(c.working_set - FILL * c.tokens for c in caches if c.has_tier)
        excess = max(0, self._waiting_tokens[line.reach] + overfill) / sum(sizes.values())
        refills = [n * seconds for c, n in sizes.items() if (seconds := c.payoff.token_seconds)]
        patience = PATIENCE * fmean(refills or [0]) * sqrt(excess)
        return min(patience, self._policy.max_cache_wait * LONGEST_PATIENCE)


def _reach(group: Group) -> Reach:
    return Reach(None, frozenset(), tuple(group.members))


def _overlaps(reach: Reach, group: Group) -> bool:
    return not group.members.keys().isdisjoint(reach.only or ())


def _identity(prompt: Prompt) -> tuple[str, int]:
    return prompt.tenant, prompt.blocks[-1]

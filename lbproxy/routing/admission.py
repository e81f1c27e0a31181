"""Lets conversations take turns in caches that cannot hold them all. See docs/working-set.md.

Nothing here acts until a cache overflows. Then:

- A resident, whose conversation is in a backend's working set, goes there at once. So does a
  short prompt, anywhere.
- Any other request needs room in a working set, and waits for it in line.
- A resident gives up its place, between two turns, if the cache is overfull or if the place is
  claimed: by a better priority, or by a request that has waited long enough.
"""

import heapq
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from math import sqrt
from typing import NamedTuple

from lbproxy.routing.backend import Backend, Group
from lbproxy.routing.candidates import Candidates, Choice
from lbproxy.routing.clock import Clock, Timer
from lbproxy.routing.index import Match
from lbproxy.routing.order import QueueOrder
from lbproxy.routing.placer import Placer
from lbproxy.routing.policy import Policy
from lbproxy.routing.prompt import Prompt
from lbproxy.routing.queue import Line, Queue, Reach, Waiter

FILL = 0.94  # Of a cache; the rest is for answers, and for the residents to grow into.
IDLE = 0.12  # A backend whose open requests take this little of its cache has time for a prefill.
PATIENCE_TURNS = 32  # How many turns a wait lasts when half of the working set waits.
MIN_TURNS = 4  # That a resident gets for its prefill, before an equal may claim its place.
LOOKS_PER_PAUSE = 16
MIN_LOOK_SECONDS, MAX_LOOK_SECONDS = 0.01, 1.0
FRONT_PER_BACKEND, MAX_FRONT = 4, 512
MAX_PLACES_KEPT = 10_000


class _Claim(NamedTuple):
    tokens: int
    priority: int
    overdue: bool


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


class Admission:
    """`send` takes a request whose wait is over, with the backend that has room for it, if any."""

    def __init__(
        self,
        policy: Policy,
        placer: Placer,
        clock: Clock,
        order: QueueOrder,
        tenant_weights: Mapping[str, float],
        send: Callable[[Waiter, Backend | None], None],
    ) -> None:
        self.queue = Queue(policy.max_queue, policy.max_queue_bytes, tenant_weights)
        """Has a line for each set of backends, whatever the model."""
        self.waiters: dict[Waiter, int] = {}
        """With the tokens that each would add to the working set."""
        self.overflowing: set[Backend] = set()
        self.enabled = policy.max_cache_wait > 0
        """A change takes effect with the backends' next readings."""
        self._policy, self._placer, self._clock, self._order = policy, placer, clock, order
        self._working_set, self._send = placer.working_set, send
        self._waiting_tokens: defaultdict[Reach, int] = defaultdict(int)
        self._claims: dict[Backend, list[_Claim]] = {}
        self._first_asked: OrderedDict[tuple[str, int], float] = OrderedDict()
        self._entering: dict[Reach, Waiter] = {}  # Admitted, but in the queue for a free backend.
        self._timer: Timer | None = None

    def review(self, backend: Backend) -> None:
        backend.cache.overflows &= self.enabled
        (self.overflowing.add if backend.cache.overflows else self.overflowing.discard)(backend)

    def governs(self, group: Group) -> bool:
        return not group.members.keys().isdisjoint(self.overflowing)

    def obstacle(self, prompt: Prompt, group: Group) -> str | None:
        """Why a new request has to wait, if it has to. Changes nothing."""
        if self._working_set.is_short(prompt.tokens) or not (prompt.blocks and self.governs(group)):
            return None
        match = self._placer.index.match(prompt)
        if home := self._home(prompt, match, group.members):
            return None if self._is_idle(home) else self._reason_to_yield(prompt, match, home)
        if _reach(group) in self.queue.lines:
            return "other conversations are waiting for room in a cache"
        backend = self._roomiest(match, group.members)
        if self._fits(prompt, match, backend) or self._is_idle(backend):
            return None
        return "no cache has room for its conversation"

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice | None:
        """Where an admitted request goes. None leaves it to the strategy."""
        if not self.governs(candidates.group) or self._working_set.is_short(prompt.tokens):
            return None
        home = self._home(prompt, candidates.match, candidates.backends)
        if home is None:
            return Choice(self._roomiest(candidates.match, candidates.backends), "room")
        return Choice(home, "cache") if candidates.within_bound(home) else None

    def hold(self, waiter: Waiter, group: Group) -> None:
        prompt, working_set = waiter.prompt, self._working_set
        match = self._placer.index.match(prompt)
        if before := working_set.previous(match):
            working_set.note_return(before)
            working_set.dismiss(before)
        # A client that gave up and asks again goes on from where it was.
        now, limit = waiter.since, self._policy.max_cache_wait
        since = self._first_asked.pop(key := (prompt.tenant, prompt.blocks[-1]), now)
        waiter.asked_at = self._first_asked[key] = since if now - since < 2 * limit else now
        if len(self._first_asked) > MAX_PLACES_KEPT + self.queue.count:
            self._first_asked.popitem(last=False)
        need = max(1, prompt.tokens - match.live_tokens())
        reach = _reach(group)
        self.queue.add(waiter, reach, self._order.place(prompt, need, waiter.asked_at))
        self.waiters[waiter] = need
        self._waiting_tokens[reach] += need
        if not waiter.is_remote:
            remaining = max(0.0, waiter.asked_at + limit - now)
            waiter.deadline = self._clock.call_later(remaining, partial(self.admit, waiter))
            if self._placer.journal:
                self._placer.journal.began(waiter, prompt, None)
        self._look_soon()

    def hold_remote(self, prompt: Prompt) -> Waiter:
        """Keep a place in the line for another replica's request."""
        waiter = Waiter(prompt, lambda _: None, self._clock.time())
        waiter.is_remote = True
        self.hold(waiter, self._placer.eligible(prompt.model, (), None))
        return waiter

    def remove(self, waiter: Waiter, *, served: bool) -> None:
        assert waiter.lane is not None
        reach = waiter.lane.line.reach
        self.queue.remove(waiter, served=served)
        self._waiting_tokens[reach] -= self.waiters.pop(waiter)
        if reach not in self.queue.lines:
            del self._waiting_tokens[reach]
            self._entering.pop(reach, None)
        if served:
            self._first_asked.pop((waiter.prompt.tenant, waiter.prompt.blocks[-1]), None)
        if self._placer.journal and not waiter.is_remote:
            self._placer.journal.ended(waiter, served=served)
        if waiter.deadline:
            waiter.deadline.cancel()
            waiter.deadline = None

    def admit(self, waiter: Waiter, backend: Backend | None = None) -> None:
        self.remove(waiter, served=True)
        self._send(waiter, backend)

    def admit_first(self) -> bool:
        """Make room in the queue, if any of this replica's requests waits."""
        if waiter := next((waiter for waiter in self.waiters if not waiter.is_remote), None):
            self.admit(waiter)
        return waiter is not None

    def demand(self, models: Collection[str | None] = (None,)) -> dict[str | None, Demand]:
        """None stands for the whole fleet."""
        self._working_set.expire()
        waiting: defaultdict[str | None, list[Waiter]] = defaultdict(list)
        for waiter in self.waiters:
            if not waiter.is_remote:
                for model in {None, waiter.prompt.model}:
                    waiting[model].append(waiter)
        groups = {model: self._placer.roster.group(model) for model in models}
        sums = {group: self._sums(group) for group in set(groups.values())}
        return {model: Demand(*sums[group], waiting[model]) for model, group in groups.items()}

    def _sums(self, group: Group) -> tuple[int, int]:
        tokens = sum(backend.cache.working_set for backend in group.members)
        for reach, waiting in self._waiting_tokens.items():
            if not group.members.keys().isdisjoint(reach.only or ()):
                tokens += waiting
        return tokens, sum(backend.cache.tokens for backend in group.members)

    def _home(self, prompt: Prompt, match: Match, among: Collection[Backend]) -> Backend | None:
        """The backend on which the request is resident: most of it is live there."""
        for run, _, tokens in reversed(match.path):
            if 2 * tokens < prompt.tokens:
                break
            if homes := [backend for backend in run.pins if backend in among]:
                return max(homes, key=self._unclaimed)
        if prompt.affinity is not None and not self._working_set.previous(match):
            visit = self._working_set.sessions.get(prompt.affinity)
            if visit and visit.backend in among:  # Its history was summed up or rewritten.
                return visit.backend
        return None

    def _reason_to_yield(self, prompt: Prompt, match: Match, home: Backend) -> str | None:
        staying = home.cache.working_set + _need(prompt, match, home)
        if staying > home.cache.tokens:
            return "its backend's cache is overfull"
        before = self._working_set.previous(match)
        had_turns = before is not None and before.turns >= MIN_TURNS
        claimed = sum(
            tokens
            for tokens, priority, overdue in self._claims.get(home, ())
            if priority < prompt.priority or (priority == prompt.priority and overdue and had_turns)
        )
        if claimed and home.cache.working_set + claimed > FILL * home.cache.tokens:
            return "it is another conversation's turn in the cache"
        return None

    def _look_soon(self) -> None:
        """Room comes as pauses run out, with no event to show it."""
        if self._timer is None and self.waiters:
            seconds = self._working_set.pause_seconds / LOOKS_PER_PAUSE
            seconds = min(MAX_LOOK_SECONDS, max(MIN_LOOK_SECONDS, seconds))
            self._timer = self._clock.call_later(seconds, self._look)

    def _look(self) -> None:
        self._timer = None
        self._working_set.expire()
        self._claims.clear()
        for line in sorted(self.queue.lines.values(), key=Line.urgency):
            entering = self._entering.get(line.reach)
            if line.lanes and not (entering and entering.lane):
                self._serve(line)
        self._look_soon()

    def _serve(self, line: Line) -> None:
        """Admit those at the front that fit. The others claim the room that they will need."""
        group = self._placer.eligible(line.head().prompt.model, (), None)
        now, patience = self._clock.time(), self._patience(line, group)
        idle = list(filter(self._is_idle, group.members))
        by_room = sorted((-self._unclaimed(b), n, b) for n, b in enumerate(group.members))
        for waiter in line.front(min(MAX_FRONT, FRONT_PER_BACKEND * len(line.reach.only or "."))):
            prompt = waiter.prompt
            own_group = self._placer.eligible(prompt.model, (), None)
            # `send` may have called back into the scheduler, and the fleet may have changed.
            if waiter not in self.waiters or not (
                own_group is group or _reach(own_group) == _reach(group)
            ):
                continue
            if not self.governs(group):
                if not waiter.is_remote:
                    self.admit(waiter)
                continue
            match, (_, number, roomiest) = self._placer.index.match(prompt), by_room[0]
            before = self._working_set.previous(match)  # Some of it may still be cached there.
            choices = (
                (before.backend, roomiest)
                if before and before.backend in group.members
                else (roomiest,)
            )
            backend = next((b for b in choices if self._fits(prompt, match, b)), None)
            if backend is None and idle:
                backend = idle.pop()
            if backend is None or waiter.is_remote:
                overdue = now - waiter.asked_at > patience
                claim = _Claim(_need(prompt, match, roomiest), prompt.priority, overdue)
                self._claims.setdefault(roomiest, []).append(claim)
                roomiest.cache.wanted = True
            else:
                self.admit(waiter, backend)
                if waiter.lane and line.lanes:
                    self._entering[line.reach] = waiter
                    return
            heapq.heapreplace(by_room, (-self._unclaimed(roomiest), number, roomiest))

    def _unclaimed(self, backend: Backend) -> float:
        """Its room once those that are leaving have left, and those that wait for it are in."""
        claimed = sum(claim.tokens for claim in self._claims.get(backend, ()))
        return FILL * backend.cache.tokens - backend.cache.working_set - claimed

    def _fits(self, prompt: Prompt, match: Match, backend: Backend) -> bool:
        return _need(prompt, match, backend) <= self._unclaimed(backend) - backend.cache.leaving

    def _roomiest(self, match: Match, backends: Collection[Backend]) -> Backend:
        return max(backends, key=lambda b: self._unclaimed(b) - b.cache.leaving + match.live_on(b))

    def _is_idle(self, backend: Backend) -> bool:
        return backend.load * self._working_set.typical_tokens <= IDLE * backend.cache.tokens

    def _patience(self, line: Line, group: Group) -> float:
        """Each swap costs a prefill. By the root, waits and that cost share a growing line."""
        waiting = self._waiting_tokens[line.reach]
        share = waiting / (waiting + sum(b.cache.working_set for b in group.members) or 1)
        seconds = PATIENCE_TURNS * self._working_set.turn_seconds * sqrt(2 * share)
        return min(seconds, self._policy.max_cache_wait / 2)


def _reach(group: Group) -> Reach:
    return Reach(None, frozenset(), tuple(group.members))


def _need(prompt: Prompt, match: Match, backend: Backend) -> int:
    return prompt.tokens - match.live_on(backend)

"""The fair queue: the data structure in which requests wait, whatever they wait for.

Requests that can go to the same backends share a line, a `ModelQueue`. A request that is tied to a
backend, or barred from some, is in another line, where it cannot block the rest. In a line, each
pair of priority and tenant has a `_Lane`. Lanes are served by priority, then by start-time fair
queueing on tokens. No step copies, sorts or scans the requests.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from itertools import count, islice
from math import inf
from typing import NamedTuple, Self

from sortedcontainers import SortedList

from lbproxy.errors import ProxyError
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.clock import Timer
from lbproxy.scheduler.prompt import DEFAULT_TENANT, Prompt
from lbproxy.scheduler.queue.order import Place
from lbproxy.scheduler.reservation import Reservation

_ASSUMED_OUTPUT_TOKENS = 256  # Of a request without `max_tokens`.
_MAX_OUTPUT_TOKENS = 4096  # Many clients send the model's whole context as their limit.
# So a lane's ordinary requests get one place in nine at the least. With a lower limit, typed turns
# stand behind long prefills whenever a few of them come together.
MAX_OVERTAKES = 8
_START = (-inf, 0)
_MAX_DEBTS = 10_000  # Bounds memory, since clients may choose their tenants' names.


class Reach(NamedTuple):
    """The backends that a request can go to."""

    model: str | None
    tried: frozenset[Backend]
    only: tuple[Backend, ...] | None

    @classmethod
    def of(
        cls, prompt: Prompt, tried: Collection[Backend], only: Collection[Backend] | None
    ) -> Self:
        return cls(prompt.model, frozenset(tried), None if only is None else tuple(only))


class Waiter:
    """A request that waits in the proxy. `deliver` gets its reservation or its refusal."""

    __slots__ = (
        "asked_at", "cache_timer", "deadline", "deliver", "entry", "is_admitted", "is_remote",
        "is_timed", "is_typed", "lane", "only", "overtakes_left", "prefers_cache", "prompt",
        "since", "tried", "waited_resident",
    )  # fmt: skip

    def __init__(
        self,
        prompt: Prompt,
        deliver: Callable[[Reservation | ProxyError], None],
        since: float,
        tried: Collection[Backend] = (),
        only: Collection[Backend] | None = None,
    ) -> None:
        self.prompt, self.deliver, self.since = prompt, deliver, since
        self.tried, self.only = tried, only
        self.is_admitted = False  # It has waited for a cache already, or is a retry.
        self.asked_at = since  # Earlier, if the client has sent the same request before.
        self.waited_resident = 0.0  # Seconds in line for its backend, before it lost its place.
        self.is_remote = False  # Another replica has it, and will send it.
        self.is_typed = False  # A person waits for it, so it goes ahead in its lane.
        self.overtakes_left = 0  # How many more may go ahead of it in its lane.
        self.prefers_cache = True  # It still passes up free backends that lack its prefix.
        self.deadline: Timer | None = None
        self.cache_timer: Timer | None = None
        self.lane: _Lane | None = None
        self.entry: tuple[float, int, Waiter] | None = None
        self.is_timed: Callable[[], bool] | None = None  # Set by a queue that has a timeout.

    @property
    def may_be_refused(self) -> bool:
        """Whether its present wait ends in a refusal if it lasts. The answer may change.

        True under `QUEUE_TIMEOUT` and `NO_BACKEND_WAIT`. False while it waits for a cache, for a
        backend's own queue, or for the end of an admin's pause.
        """
        return self.is_timed is not None and self.is_timed()


class _Lane:
    """The requests of one priority and tenant in one line."""

    __slots__ = (
        "bytes", "cursor", "eviction", "line", "name", "priority", "turn", "waiters", "weight",
    )  # fmt: skip

    def __init__(self, line: "ModelQueue", place: Place, weight: float) -> None:
        self.line, self.priority, self.name, self.weight = line, place.priority, place.lane, weight
        self.waiters: SortedList[tuple[float, int, Waiter]] = SortedList()
        self.bytes = 0
        self.turn: tuple[int, float, int, _Lane] = (place.priority, 0.0, 0, self)
        self.eviction: tuple[int, float, int, _Lane] | None = None
        self.cursor = _START  # The last entry known to be no longer open to overtaking.

    def rank_ahead(self) -> float:
        """A rank just before the first request that may still be overtaken, which counts it."""
        start = self.waiters.bisect_left(self.cursor)  # type: ignore[arg-type]
        for rank, number, waiter in self.waiters.islice(start):
            if waiter.overtakes_left:
                waiter.overtakes_left -= 1
                break
            self.cursor = (rank, number)
        return self.cursor[0]


class ModelQueue:
    """A line: the requests that wait for the same backends."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.lanes: dict[tuple[int, str], _Lane] = {}
        self.turns: SortedList[tuple[int, float, int, _Lane]] = SortedList()
        self.virtual_time: dict[int, float] = {}
        # Where emptied lanes had got to: sending one request at a time must not clear a debt.
        self.debts: OrderedDict[tuple[int, str], float] = OrderedDict()

    def head(self) -> Waiter:
        return self.turns[0][3].waiters[0][2]

    def urgency(self) -> tuple[int, float]:
        return self.turns[0][0], self.head().since

    def waiters(self) -> list[Waiter]:
        return [waiter for *_, lane in self.turns for *_, waiter in lane.waiters]

    def front(self, limit: int) -> list[Waiter]:
        """Up to `limit` requests of the best priority, the next in turn first."""
        best = self.turns[0][0]
        lanes = [turn[3] for turn in islice(self.turns, limit) if turn[0] == best]
        return [entry[2] for lane in lanes for entry in islice(lane.waiters, limit // len(lanes))]


class Queue:
    """All lines, under one limit on requests and on their bodies' bytes."""

    def __init__(self, max_count: int, max_bytes: int, weights: Mapping[str, float]) -> None:
        self.lines: dict[Reach, ModelQueue] = {}
        self.count = self.bytes = 0
        self._max_count, self._max_bytes, self._weights = max_count, max_bytes, weights
        self._evictions: SortedList[tuple[int, float, int, _Lane]] = SortedList()
        self._sequence = count()

    def depths(self) -> list[tuple[str | None, str, int]]:
        """The model, tenant and length of each lane."""
        return [
            (lane.line.reach.model, lane.name, len(lane.waiters)) for *_, lane in self._evictions
        ]

    def reweigh(self) -> None:
        """Call after changing the weights."""
        for *_, lane in list(self._evictions):
            lane.weight = self._weight(lane.name)
            self._resize(lane, 0, 0)

    def waiters(self) -> list[Waiter]:
        return [waiter for *_, lane in self._evictions for *_, waiter in lane.waiters]

    def has_room(self, prompt: Prompt, beside: "Queue | None" = None) -> bool:
        waiters, size = (beside.count, beside.bytes) if beside else (0, 0)
        size += self.bytes + prompt.body_bytes
        return self.count + waiters < self._max_count and size <= self._max_bytes

    def oldest(self) -> float | None:
        """When the first request arrived of the lane that is refused first."""
        return self._evictions[-1][3].waiters[0][2].since if self._evictions else None

    def has_worse_than(self, priority: int) -> bool:
        return bool(self._evictions) and self._evictions[-1][0] > priority

    def victim(self, prompt: Prompt, reach: Reach, place: Place) -> Waiter | None:
        """Who is refused to make room for this one: the last of the worst, largest lane."""
        if not self._evictions or prompt.body_bytes > self._max_bytes:
            return None
        line = self.lines.get(reach)
        own = line.lanes.get((place.priority, place.lane)) if line else None
        waiters, size = (len(own.waiters), own.bytes) if own else (0, 0)
        share = self._share(waiters + 1, size + prompt.body_bytes, self._weight(place.lane))
        priority, largest, _, lane = self._evictions[-1]
        return lane.waiters[-1][2] if (place.priority, share) < (priority, largest) else None

    def add(self, waiter: Waiter, reach: Reach, place: Place, *, ahead: bool) -> ModelQueue:
        """With `ahead`, it overtakes the ordinary requests of its own lane."""
        key = (place.priority, place.lane)
        if (line := self.lines.get(reach)) is None:
            line = self.lines[reach] = ModelQueue(reach)
        if (lane := line.lanes.get(key)) is None:
            lane = line.lanes[key] = _Lane(line, place, self._weight(place.lane))
            now = line.virtual_time.setdefault(place.priority, 0.0)
            self._give_turn(lane, max(now, line.debts.pop(key, now)))
        rank = lane.rank_ahead() if ahead else place.rank
        waiter.lane, waiter.entry = lane, (rank, next(self._sequence), waiter)
        waiter.overtakes_left = 0 if ahead else MAX_OVERTAKES
        lane.waiters.add(waiter.entry)
        self._resize(lane, 1, waiter.prompt.body_bytes)
        return line

    def remove(self, waiter: Waiter, *, served: bool) -> None:
        lane, entry = waiter.lane, waiter.entry
        assert lane is not None and entry is not None
        waiter.lane = waiter.entry = None
        lane.waiters.remove(entry)
        if lane.waiters and lane.waiters[0][:2] > lane.cursor:
            lane.cursor = _START
        self._resize(lane, -1, -waiter.prompt.body_bytes)
        if lane.waiters and not served:
            return
        line, start = lane.line, lane.turn[1]
        if served:
            if lane.turn is line.turns[0]:
                line.virtual_time[lane.priority] = start
            start += expected_tokens(waiter.prompt) / lane.weight
        line.turns.remove(lane.turn)
        if lane.waiters:
            self._give_turn(lane, start)
        else:
            self._close(lane, start)

    def _close(self, lane: _Lane, debt: float) -> None:
        line, key = lane.line, (lane.priority, lane.name)
        del line.lanes[key], lane.turn  # The turn refers back to the lane.
        if not line.lanes:
            del self.lines[line.reach]
            return
        line.debts[key] = debt
        if len(line.debts) > _MAX_DEBTS:
            line.debts.popitem(last=False)
        if len(line.virtual_time) > _MAX_DEBTS + len(line.lanes):  # Clients choose priorities.
            line.virtual_time.clear()

    def _give_turn(self, lane: _Lane, start: float) -> None:
        lane.turn = (lane.priority, start, next(self._sequence), lane)
        lane.line.turns.add(lane.turn)

    def _resize(self, lane: _Lane, waiters: int, size: int) -> None:
        self.count += waiters
        self.bytes += size
        lane.bytes += size
        if lane.eviction:
            self._evictions.remove(lane.eviction)
            lane.eviction = None
        if lane.waiters:
            share = self._share(len(lane.waiters), lane.bytes, lane.weight)
            lane.eviction = (lane.priority, share, next(self._sequence), lane)
            self._evictions.add(lane.eviction)

    def _share(self, waiters: int, size: int, weight: float) -> float:
        return max(waiters / (self._max_count or 1), size / self._max_bytes) / weight

    def _weight(self, tenant: str) -> float:
        return self._weights.get(tenant) or self._weights.get(DEFAULT_TENANT, 1.0)


def expected_tokens(prompt: Prompt) -> int:
    return prompt.tokens + min(prompt.max_tokens or _ASSUMED_OUTPUT_TOKENS, _MAX_OUTPUT_TOKENS)

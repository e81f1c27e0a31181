"""The working set against the caches, for each model and backend, and its last minutes."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from lbproxy.admin.status.history import STEPS
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.fleet.sources.addresses import PREFILL
from lbproxy.scheduler.backend import Group

MAX_POOLS = 50  # In the status, where each has five minutes of history.

_History = deque[tuple[int, int, int]]


class _Pool(NamedTuple):
    """Models that have the same backends, and so share their caches."""

    role: str | None
    models: list[str]
    backends: int
    working_set: int
    capacity: int
    waiting_since: list[float]


class Caches:
    """Samples each cache's working set at the end of every step."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._pools: dict[tuple[str | None, str], _History] = {}  # By role and each model.
        self._backends: dict[str, deque[float]] = {}

    def end_step(self) -> None:
        pools: dict[tuple[str | None, str], _History] = {}
        for pool in self._present_pools():
            history = self._history(pool).copy()
            history.append((pool.working_set, pool.capacity, len(pool.waiting_since)))
            pools |= {(pool.role, model): history for model in pool.models}
        before, self._backends, self._pools = self._backends, {}, pools
        for member in self._fleet.members.values():
            cache = member.backend.cache
            ratios = before.get(member.name) or deque(maxlen=STEPS)
            ratios.append(round(cache.working_set / cache.tokens, 3))
            self._backends[member.name] = ratios

    def summary(self, now: float) -> dict[str, Any]:
        """The fullest pools come first."""
        pools = sorted(self._present_pools(), key=lambda p: -p.working_set / (p.capacity or 1))
        described = [
            {
                "role": pool.role,
                "models": pool.models,
                "backends": pool.backends,
                "working_set": pool.working_set,
                "capacity": pool.capacity,
                "waiting": len(pool.waiting_since),
                "longest_wait": now - min(pool.waiting_since, default=now),
                "history": list(self._history(pool)),
            }
            for pool in pools[:MAX_POOLS]
        ]
        return {"caches": described, "more_caches": len(pools) - len(described)}

    def of_backend(self, member: Member) -> dict[str, Any]:
        cache = member.backend.cache
        return {
            "working_set": cache.working_set,
            "capacity": cache.tokens,
            "given": cache.given,
            "history": list(self._backends.get(member.name, ())),
        }

    def _present_pools(self) -> Iterator[_Pool]:
        named, splitter = sorted(self._fleet.catalog.named), self._fleet.splitter
        for role, scheduler in ((None, splitter.decoders), (PREFILL, splitter.prefillers)):
            listed = list(filter(scheduler.backend_set.is_listed, named))
            groups: dict[Group, list[str]] = {}
            for model in listed:
                groups.setdefault(scheduler.backend_set.group(model), []).append(model)
            demands = scheduler.admission.demand(listed)
            for group, models in groups.items():
                since = [waiter.since for model in models for waiter in demands[model].waiting]
                demand, size = demands[models[0]], len(group.members)
                yield _Pool(role, models, size, demand.working_set, demand.capacity, since)

    def _history(self, pool: _Pool) -> _History:
        """Adapters come and go, so a pool keeps the longest history of any of its models."""
        known = (self._pools.get((pool.role, model)) for model in pool.models)
        return max(filter(None, known), key=len, default=deque(maxlen=STEPS))

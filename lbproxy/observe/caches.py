"""The working set against the caches, for each model and backend, and its last minutes."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.routing.admission import Demand
from lbproxy.routing.backend import Group

MAX_POOLS = 50


class Caches:
    """Models that have the same backends share their caches, and are shown as one *pool*."""

    def __init__(self, fleet: Fleet, steps: int) -> None:
        self._fleet, self._steps = fleet, steps
        self._pools: dict[str, deque[tuple[int, int, int]]] = {}  # By each of their models.
        self._backends: dict[str, deque[float]] = {}

    def end_step(self) -> None:
        earlier, self._pools = self._pools, {}
        for models, demand in self._demands():
            history = deque(self._history(models, earlier), self._steps)
            history.append((demand.working_set, demand.capacity, len(demand.waiting)))
            self._pools |= dict.fromkeys(models, history)
        before, self._backends = self._backends, {}
        for member in self._fleet.members.values():
            cache = member.backend.cache
            ratios = before.get(member.name) or deque(maxlen=self._steps)
            ratios.append(round(cache.working_set / cache.tokens, 3))
            self._backends[member.name] = ratios

    def pools(self, now: float) -> list[dict[str, Any]]:
        """The fullest first."""
        demands = sorted(self._demands(), key=lambda each: (-each[1].ratio, each[0]))[:MAX_POOLS]
        return [
            {
                "models": models,
                "working_set": demand.working_set,
                "capacity": demand.capacity,
                "waiting": len(demand.waiting),
                "longest_wait": now - min((w.since for w in demand.waiting), default=now),
                "history": list(self._history(models, self._pools)),
            }
            for models, demand in demands
        ]

    def of_backend(self, member: Member) -> dict[str, Any]:
        cache = member.backend.cache
        return {
            "working_set": cache.working_set,
            "capacity": cache.tokens,
            "given": cache.given,
            "overflows": cache.overflows,
            "history": list(self._backends.get(member.name, ())),
        }

    def _demands(self) -> list[tuple[list[str], Demand]]:
        scheduler, named = self._fleet.scheduler, sorted(self._fleet.catalog.named)
        pools: dict[Group, list[str]] = {}
        for model in filter(scheduler.roster.is_listed, named):
            pools.setdefault(scheduler.roster.group(model), []).append(model)
        demands = scheduler.admission.demand(named)
        return [
            (
                models,
                demands[models[0]]._replace(
                    waiting=[w for m in models for w in demands[m].waiting]
                ),
            )
            for models in pools.values()
        ]

    @staticmethod
    def _history(
        models: list[str], histories: dict[str, deque[tuple[int, int, int]]]
    ) -> Iterable[tuple[int, int, int]]:
        """Adapters come and go, so the pool goes on from its oldest model."""
        return max((histories.get(model, ()) for model in models), key=len)

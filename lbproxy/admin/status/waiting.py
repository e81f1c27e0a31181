"""Who waits, for a backend or for room in a cache, and why."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from typing import Any

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.queue.fair_queue import Waiter
from lbproxy.scheduler.scheduler import Scheduler

MAX_LANES = 100  # In the status. Clients can make up tenants without end.
_LIMITS = {
    "max_backend_inflight": "backends are at their cap (MAX_BACKEND_INFLIGHT={})",
    "prefill_budget": "backends have used their prefill budget (PREFILL_BUDGET={})",
    "prefill_delay_factor": "backends rest between prefills (PREFILL_DELAY_FACTOR={})",
}
BACKEND_HAS_QUEUE = "its backend has a queue of its own"
_NO_ROOM = "the caches have no room for more conversations"


def limits_of(scheduler: Scheduler) -> dict[str, float]:
    """The settings that make requests wait for a backend, as far as they are set."""
    return {name: value for name in _LIMITS if (value := getattr(scheduler.policy, name))}


def is_paused(scheduler: Scheduler, model: str | None) -> bool:
    return scheduler.backend_set.paused_until(model, None) == inf


def why_queued(scheduler: Scheduler, model: str | None) -> str:
    backends, limits = scheduler.placer.eligible(model, (), None).members, limits_of(scheduler)
    if not backends:
        return "the fleet is paused" if is_paused(scheduler, model) else "no backend takes requests"
    if cap := limits.get(name := "max_backend_inflight"):
        full = [backend.inflight >= cap for backend in backends]
        if all(full):
            limits = {name: cap}
        elif not any(full):
            del limits[name]
        elif len(limits) == 1:
            return f"the backend that it needs is at its cap (MAX_BACKEND_INFLIGHT={cap})"
    return ", or ".join(_LIMITS[name].format(value) for name, value in limits.items())


def depth(splitter: Splitter) -> int:
    """The requests that wait for a backend. The prefill pool has some while no decoder is up."""
    pools = (splitter.decoders, splitter.prefillers)
    return sum(pool.queue.count + len(pool.backpressure.waiters) for pool in pools)


def summary(splitter: Splitter, now: float) -> dict[str, Any]:
    decoders, prefillers = splitter.decoders, splitter.prefillers
    return {
        "depth": depth(splitter),
        "in_load": len(decoders.backpressure.waiters) + len(prefillers.backpressure.waiters),
        "cache_waiting": sum(not waiter.is_remote for waiter in decoders.admission.waiters),
        "limit": decoders.policy.max_queue,
        "limits": limits_of(decoders),
        **_lanes(splitter, now),
    }


@dataclass(slots=True)
class _Lane:
    """The waiting requests of one model and tenant."""

    for_backend: list[Waiter] = field(default_factory=list)
    behind_backends_queue: list[Waiter] = field(default_factory=list)
    for_cache: list[Waiter] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.for_backend) + len(self.behind_backends_queue) + len(self.for_cache)

    def describe(self, why_no_backend: str, now: float) -> dict[str, Any]:
        waits = {
            why_no_backend: self.for_backend,
            BACKEND_HAS_QUEUE: self.behind_backends_queue,
            _NO_ROOM: self.for_cache,
        }
        waiters = [*chain(*waits.values())]
        priorities = [waiter.prompt.priority for waiter in waiters]
        typed = [waiter.since for waiter in waiters if waiter.prompt.ends_in_user_text]
        return {
            "depth": len(waiters) - len(self.for_cache),
            "cache_waiting": len(self.for_cache),
            "priorities": [min(priorities), max(priorities)],
            "longest_wait": now - min(waiter.since for waiter in waiters),
            "typed": len(typed),
            "longest_typed_wait": now - min(typed, default=now),
            "why": "; ".join(why for why, those in waits.items() if those and why),
        }


def _lanes(splitter: Splitter, now: float) -> dict[str, Any]:
    """The longest come first."""
    lanes: defaultdict[tuple[str | None, str], _Lane] = defaultdict(_Lane)
    for waiter in splitter.decoders.admission.waiters:
        if not waiter.is_remote:
            lanes[waiter.prompt.model, waiter.prompt.tenant].for_cache.append(waiter)
    for pool in (splitter.decoders, splitter.prefillers):
        for waiter in pool.queue.waiters():
            lanes[waiter.prompt.model, waiter.prompt.tenant].for_backend.append(waiter)
        for waiter in pool.backpressure.waiters:
            lanes[waiter.prompt.model, waiter.prompt.tenant].behind_backends_queue.append(waiter)
    longest = sorted(lanes.items(), key=lambda each: -len(each[1]))[:MAX_LANES]
    models = {model for (model, _), _ in longest}
    why = {model: why_queued(splitter.scheduler_for(model), model) for model in models}
    described = [
        {"model": model, "tenant": tenant} | lane.describe(why[model], now)
        for (model, tenant), lane in longest
    ]
    return {"lanes": described, "more_lanes": len(lanes) - len(described)}

"""Who waits, for a backend or for room in a cache, and why."""

from collections import defaultdict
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
    """The prefill pool's queue is in use while there is no decoder."""
    return splitter.decoders.queue.count + splitter.prefillers.queue.count


def summary(splitter: Splitter, now: float) -> dict[str, Any]:
    decoders = splitter.decoders
    return {
        "depth": depth(splitter),
        "cache_waiting": sum(not waiter.is_remote for waiter in decoders.admission.waiters),
        "limit": decoders.policy.max_queue,
        "holds": limits_of(decoders),
        **_lanes(splitter, now),
    }


def _lanes(splitter: Splitter, now: float) -> dict[str, Any]:
    """A lane for each pair of model and tenant, the longest first."""
    for_cache, pools = splitter.decoders.admission.waiters, (splitter.decoders, splitter.prefillers)
    by_pair: defaultdict[tuple[str | None, str], list[Waiter]] = defaultdict(list)
    for waiter in chain(for_cache, *(pool.queue.waiters() for pool in pools)):
        if not waiter.is_remote:
            by_pair[waiter.prompt.model, waiter.prompt.tenant].append(waiter)
    longest = sorted(by_pair.items(), key=lambda each: -len(each[1]))[:MAX_LANES]
    models = {model for (model, _), _ in longest}
    why = {model: why_queued(splitter.scheduler_for(model), model) for model in models}
    described = []
    for (model, tenant), waiters in longest:
        queued = sum(waiter not in for_cache for waiter in waiters)
        priorities = [waiter.prompt.priority for waiter in waiters]
        causes = (why[model] if queued else "", _NO_ROOM if queued < len(waiters) else "")
        described.append(
            {
                "model": model,
                "tenant": tenant,
                "depth": queued,
                "cache_waiting": len(waiters) - queued,
                "priorities": [min(priorities), max(priorities)],
                "longest_wait": now - min(waiter.since for waiter in waiters),
                "why": "; ".join(filter(None, causes)),
            }
        )
    return {"lanes": described, "more_lanes": len(by_pair) - len(described)}

"""Who waits, for a backend or for room in a cache, and why."""

from collections import defaultdict
from typing import Any

from lbproxy.routing.queue import Waiter
from lbproxy.routing.scheduler import Scheduler

MAX_LANES = 100
_HOLDS = {
    "max_backend_inflight": "backends are at their cap (MAX_BACKEND_INFLIGHT={})",
    "prefill_budget": "backends have used their prefill budget (PREFILL_BUDGET={})",
    "prefill_delay_factor": "backends rest between prefills (PREFILL_DELAY_FACTOR={})",
}
_NO_ROOM = "the caches have no room for more conversations"


def holds(scheduler: Scheduler) -> dict[str, float]:
    """The settings that make requests wait for a backend, as far as they are set."""
    return {name: value for name in _HOLDS if (value := getattr(scheduler.policy, name))}


def why_queued(scheduler: Scheduler, model: str | None) -> str:
    backends, limits = scheduler.placer.eligible(model, (), None).members, holds(scheduler)
    if not backends:
        return "no backend takes requests"
    if cap := limits.get(name := "max_backend_inflight"):
        full = [backend.inflight >= cap for backend in backends]
        if all(full):
            limits = {name: cap}
        elif not any(full):
            del limits[name]
        elif len(limits) == 1:
            return f"the backend that it needs is at its cap (MAX_BACKEND_INFLIGHT={cap})"
    return ", or ".join(_HOLDS[name].format(value) for name, value in limits.items())


def lanes(scheduler: Scheduler, now: float) -> list[dict[str, Any]]:
    """One for each pair of model and tenant, the longest first."""
    for_cache = scheduler.admission.waiters
    by_pair: defaultdict[tuple[str | None, str], list[Waiter]] = defaultdict(list)
    for waiter in (*scheduler.queue.waiters(), *for_cache):
        if not waiter.is_remote:
            by_pair[waiter.prompt.model, waiter.prompt.tenant].append(waiter)
    longest = sorted(by_pair.items(), key=lambda each: -len(each[1]))[:MAX_LANES]
    why = {model: why_queued(scheduler, model) for model in {model for (model, _), _ in longest}}
    described = []
    for (model, tenant), waiters in longest:
        depth = sum(waiter not in for_cache for waiter in waiters)
        priorities = [waiter.prompt.priority for waiter in waiters]
        causes = (why[model] if depth else "", _NO_ROOM if depth < len(waiters) else "")
        described.append(
            {
                "model": model,
                "tenant": tenant,
                "depth": depth,
                "cache_waiting": len(waiters) - depth,
                "priorities": [min(priorities), max(priorities)],
                "longest_wait": now - min(waiter.since for waiter in waiters),
                "why": "; ".join(filter(None, causes)),
            }
        )
    return described

"""What `/admin/status` and `/admin/explain` answer."""

import asyncio
from typing import Any

import msgspec

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.observe.history import STEP_SECONDS, History
from lbproxy.observe.recorder import Recorder
from lbproxy.routing.prompt import Prompt

RING_ARCS = 360
MAX_LANES = 100
_STATUS_BATCH = 100  # Backends encoded between two turns of the event loop.


class Status:
    def __init__(self, fleet: Fleet, recorder: Recorder, history: History, strategy: str) -> None:
        self._fleet, self._recorder, self._history = fleet, recorder, history
        self._strategy = strategy

    async def status(self) -> dict[str, Any]:
        backends = []
        for number, member in enumerate(list(self._fleet.members.values()), 1):
            backends.append(msgspec.Raw(msgspec.json.encode(self.describe(member))))
            if number % _STATUS_BATCH == 0:
                await asyncio.sleep(0)
        scheduler, earlier = self._fleet.scheduler, self._history.decisions[0]
        lanes = sorted(scheduler.queue.depths(), key=lambda lane: -lane[2])[:MAX_LANES]
        return {
            "strategy": self._strategy,
            "backends": backends,
            "ring": [backend.name for backend in scheduler.roster.ring.arcs(RING_ARCS)],
            "queue": {
                "depth": scheduler.queue.count,
                "limit": scheduler.policy.max_queue,
                "history": list(self._history.queue_depths),
                "lanes": [{"model": m, "tenant": t, "depth": depth} for m, t, depth in lanes],
            },
            "reasons": {
                reason: count - earlier.get(reason, 0)
                for reason, count in self._recorder.decisions.items()
            },
            "history": list(self._history.fleet_steps),
            "step_seconds": STEP_SECONDS,
        }

    def explain(self, prompt: Prompt) -> dict[str, Any]:
        explanation: dict[str, Any] = {
            "strategy": self._strategy,
            "model": prompt.model,
            "prompt_tokens": prompt.tokens,
            "choice": None,
            "reason": "no backend can take it now",
            "candidates": [],
        }
        if preview := self._fleet.scheduler.preview(prompt):
            candidates, choice = preview
            scores = candidates.scores or {}
            ranked = sorted(
                candidates.backends,
                key=lambda b: (b is not choice.backend, scores.get(b, float("inf")), b.load),
            )
            explanation["choice"], explanation["reason"] = choice.backend.name, choice.reason
            explanation["candidates"] = [
                {
                    "backend": backend.name,
                    "score": scores.get(backend),
                    "load": backend.load,
                    "pending_tokens": backend.backlog,
                    "cached_tokens": candidates.cached_tokens(backend),
                    "within_bound": candidates.within_bound(backend),
                    "ring_first": backend is candidates.first,
                }
                for backend in ranked
            ]
        return explanation

    def describe(self, member: Member) -> dict[str, Any]:
        backend, stats = member.backend, member.stats
        reports_cache = stats is not None and stats.cache_queries is not None
        return {
            "name": member.name,
            "url": member.endpoint.url,
            "state": member.health.state.value,
            "cause": member.health.cause,
            "up": self._fleet.is_up(member),
            "drained": member.drained,
            "role": member.options.role,
            "leases": member.leases,
            "weight": backend.weight,
            "models": None if backend.models is None else sorted(backend.models),
            "inflight": backend.inflight,
            "load": backend.load,
            "bound": self._fleet.bound(member),
            "pending_tokens": backend.backlog,
            "cache_source": "reported" if reports_cache else "predicted",
            "history": list(self._history.steps.get(member.name, ())),
        }

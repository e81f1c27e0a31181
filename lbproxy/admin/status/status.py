"""What `/admin/status` answers, and the memory that it takes."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from lbproxy.admin.status import waiting
from lbproxy.admin.status.aliases import Aliases
from lbproxy.admin.status.caches import Caches
from lbproxy.admin.status.events import Events
from lbproxy.admin.status.explain import explain
from lbproxy.admin.status.history import History
from lbproxy.admin.status.outcomes import Outcomes
from lbproxy.admin.status.tenants import Tenants
from lbproxy.dispatch.tickets import Dispatcher
from lbproxy.fleet.member import Member
from lbproxy.observe.bills import STEP_SECONDS
from lbproxy.observe.recorder import Recorder
from lbproxy.scheduler.prompt import Prompt
from lbproxy.settings.reload import Reloader
from lbproxy.tenants.limits import Limits

RING_ARCS = 360
_STATUS_BATCH = 100  # Backends encoded between two turns of the event loop.


class Status:
    def __init__(
        self, dispatcher: Dispatcher, recorder: Recorder, limits: Limits, reloader: Reloader
    ) -> None:
        self._fleet, self._recorder, self._reloader = dispatcher.fleet, recorder, reloader
        self._strategy = reloader.settings.strategy
        self.drain_ends_at: float | None = None
        """By the event loop's clock, once the proxy is shutting down."""
        self.extras: dict[str, Callable[[], object]] = {}
        """Further fields of the status, by name."""
        self.events = Events()
        self.history = History(self._fleet, recorder, dispatcher.progress)
        self._tenants, self.aliases = Tenants(recorder, limits), Aliases(self._fleet)
        self._outcomes = Outcomes(dispatcher.progress, self.events, self._tenants, self.aliases)
        self._caches = Caches(self._fleet)
        for part in (self._outcomes, self._caches, self._tenants, self.aliases, recorder.bills):
            self.history.step_listeners.append(part.end_step)
        dispatcher.observers.append(self._outcomes)

    async def status(self) -> dict[str, Any]:
        backends, faults = [], self._outcomes.faults()
        for number, member in enumerate(list(self._fleet.members.values()), 1):
            described = self._describe(member, faults.get(member.name))
            backends.append(msgspec.Raw(msgspec.json.encode(described)))
            if number % _STATUS_BATCH == 0:
                await asyncio.sleep(0)
        splitter, earlier = self._fleet.splitter, self.history.decisions[0]
        now = asyncio.get_running_loop().time()
        return {
            "time": time.time(),
            "strategy": self._strategy,
            "reload_failed": dict(self._reloader.failed),
            "drain_seconds_left": self.drain_ends_at and max(0.0, self.drain_ends_at - now),
            "outcomes": self._outcomes.summary(),
            "events": self.events.latest(),
            "backends": backends,
            "caches": self._caches.pools(now),
            "ring": [
                backend.name for backend in splitter.decoders.backend_set.ring.arcs(RING_ARCS)
            ],
            "queue": waiting.summary(splitter, now) | {"history": list(self.history.queue_depths)},
            "splits": splitter.outcomes - self.history.splits[0] if self._fleet.has_roles else None,
            "reasons": {
                reason: count - earlier.get(reason, 0)
                for reason, count in self._recorder.decisions.items()
            },
            "history": list(self.history.fleet_steps),
            "step_seconds": STEP_SECONDS,
            **await self._tenants.summary(now),
            "aliases": self.aliases.summary(),
            **{name: describe() for name, describe in self.extras.items()},
        }

    def explain(self, prompt: Prompt) -> dict[str, Any]:
        return explain(self._fleet, prompt, self._strategy)

    def describe(self, members: list[Member]) -> list[dict[str, Any]]:
        faults = self._outcomes.faults()
        return [self._describe(member, faults.get(member.name)) for member in members]

    def _describe(self, member: Member, faults: Counter[str] | None) -> dict[str, Any]:
        backend, stats = member.backend, member.stats
        history = self.history.backends.get(member.name)
        reports_cache = stats is not None and stats.cache_queries is not None
        return {
            "name": member.name,
            "url": member.endpoint.url,
            "state": member.health.state.value,
            "cause": member.health.cause,
            "standing": member.health.standing.value,
            "faults": faults or {},
            "failing": bool(faults) and self._outcomes.is_failing(member.name),
            "up": self._fleet.is_up(member),
            "drained": member.drained,
            "role": member.options.role,
            "leases": member.leases,
            "leaving": member.leaving,
            "on_hold": member.admin_paused,
            "lacks_engine": member.lacks_engine,
            "weight": backend.weight,
            "models": None if backend.models is None else sorted(backend.models),
            "inflight": backend.inflight,
            "load": backend.load,
            "bound": self._fleet.bound(member),
            "pending_tokens": backend.backlog,
            "cache": self._caches.of_backend(member),
            "cache_source": "reported" if reports_cache else "predicted",
            "history": list(history.steps) if history else [],
        }

"""Builds the answer of `/admin/status`. Each file beside this one provides a part of it."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec

from lbproxy.admin.status import waiting
from lbproxy.admin.status.aliases import Aliases
from lbproxy.admin.status.backends import Backends
from lbproxy.admin.status.caches import Caches
from lbproxy.admin.status.events import Events
from lbproxy.admin.status.explain import explain
from lbproxy.admin.status.history import History
from lbproxy.admin.status.liveness import Liveness
from lbproxy.admin.status.outcomes import Outcomes
from lbproxy.admin.status.prefill import prefill_summary
from lbproxy.admin.status.tenants import Tenants
from lbproxy.dispatch.tickets import Dispatcher
from lbproxy.fleet.member import Member
from lbproxy.observe.bills import STEP_SECONDS
from lbproxy.observe.recorder import Recorder
from lbproxy.observe.slices import in_slices
from lbproxy.scheduler.prompt import Prompt
from lbproxy.settings import Settings
from lbproxy.settings.reload import Reloader
from lbproxy.tenants.limits import Limits
from lbproxy.vllm.decode import decode_object

RING_ARCS = 360  # One for each degree of the picture.


class Status:
    """Gathers the status from its parts, and ends their steps together."""

    def __init__(
        self, dispatcher: Dispatcher, recorder: Recorder, limits: Limits, reloader: Reloader
    ) -> None:
        self._fleet = fleet = dispatcher.fleet
        self._recorder, self._reloader = recorder, reloader
        self.drain_ends_at: float | None = None
        """By the event loop's clock, once the proxy is shutting down."""
        self.extras: dict[str, Callable[[], object]] = {}
        """Further fields of the status, by name."""
        self.events, self.history = Events(), History(fleet, recorder, dispatcher.progress)
        self._tenants, self.aliases = Tenants(recorder, limits), Aliases()
        self._outcomes = Outcomes(dispatcher.progress, self.events, self._tenants, self.aliases)
        self._liveness, self._caches = Liveness(fleet, self._outcomes.served_in_all), Caches(fleet)
        self._backends = Backends(fleet, self.history, self._outcomes, self._caches, self._liveness)
        self.history.step_listeners += [
            lambda: self._outcomes.end_step(self._liveness.streaming()),
            *(part.end_step for part in (self._liveness, self._backends, self._caches)),
            *(part.end_step for part in (self._tenants, self.aliases, recorder.bills)),
        ]
        dispatcher.observers.append(self._outcomes)
        dispatcher.report_listeners.append(self._liveness.report)
        self._configure(reloader.settings)
        reloader.listeners.append(self._configure)

    def _configure(self, settings: Settings) -> None:
        self._outcomes.sends_own_key = bool(settings.backend_api_key or settings.api_keys)

    async def status(self) -> dict[str, Any]:
        backends, describe = list[msgspec.Raw](), self._backends.describer()
        async for members in in_slices(self._fleet.members.values()):
            backends += (msgspec.Raw(msgspec.json.encode(describe(each))) for each in members)
        prefill = await prefill_summary(self._recorder.bills)
        now = asyncio.get_running_loop().time()
        tenants = await self._tenants.summary(now)
        splitter, earlier = self._fleet.splitter, self.history.decisions[0]
        return {
            "time": time.time(),
            "strategy": self._reloader.settings.strategy,
            "reload_failed": dict(self._reloader.failed),
            "settings_warnings": list(self._reloader.warnings),
            "drain_seconds_left": self.drain_ends_at and max(0.0, self.drain_ends_at - now),
            "outcomes": self._outcomes.summary(self._liveness.streaming()),
            "open": self._liveness.summary(),
            "events": self.events.latest(),
            "backends": backends,
            **self._caches.summary(now),
            "prefill": prefill,
            "ring": [each.name for each in splitter.decoders.backend_set.ring.arcs(RING_ARCS)],
            "queue": waiting.summary(splitter, now) | {"history": list(self.history.queue_depths)},
            "splits": splitter.outcomes - self.history.splits[0] if self._fleet.has_roles else None,
            "reasons": {
                reason: count - earlier.get(reason, 0)
                for reason, count in self._recorder.decisions.items()
            },
            "history": list(self.history.fleet_steps),
            "typed_ttft": self.history.typed_ttft(),
            "step_seconds": STEP_SECONDS,
            **tenants,
            "aliases": self.aliases.summary(),
            **{name: describe() for name, describe in self.extras.items()},
        }

    async def explain(self, prompt: Prompt, body: bytes) -> dict[str, Any]:
        fields = await decode_object(body) if body else None
        return explain(self._fleet, prompt, fields, self._reloader.settings.strategy)

    def describe(self, members: list[Member]) -> list[dict[str, Any]]:
        return [*map(self._backends.describer(), members)]

"""What the dashboard may do to the demo, through `/admin/demo`."""

import asyncio
import logging
from typing import Annotated

import msgspec

from lbproxy.errors import ProxyError
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.tools.demo.clients import Clients
from lbproxy.tools.simulate.server import Condition, SimulatedServer

log = logging.getLogger(__name__)

AGENT_CHOICES = (0, 16, 48, 80)  # None; they fit the caches; they just outgrow them; far past.


class _Change(msgspec.Struct, forbid_unknown_fields=True):
    """The body of a call. What it leaves out stays as it is."""

    backends: dict[str, Condition] = {}
    agents: Annotated[int, msgspec.Meta(ge=0, le=max(AGENT_CHOICES))] | None = None
    admission: bool | None = None
    clock: bool | None = None


class Controls:
    """Describes the demo's state for the status, and changes it."""

    def __init__(
        self, servers: list[SimulatedServer], clients: Clients, scheduler: Scheduler
    ) -> None:
        self._servers = {f"http://127.0.0.1:{server.port}": server for server in servers}
        self._clients, self._admission = clients, scheduler.admission
        self._has_admission = scheduler.policy.max_cache_wait > 0
        self._changing = asyncio.Lock()

    def describe(self) -> dict[str, object]:
        clients = self._clients
        return {
            "backends": {url: server.condition for url, server in self._servers.items()},
            "answers": {"whole": clients.whole, "broken": clients.broken},
            "tokens_per_second": clients.tokens_per_second(),
            "agents": clients.agents,
            "clock": clients.has_clock,
            "agent_choices": AGENT_CHOICES,
            "admission": self._admission.enabled if self._has_admission else None,
        }

    async def change(self, body: bytes) -> dict[str, object]:
        try:
            change = msgspec.json.decode(body, type=_Change)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ProxyError(400, "bad_body", f"Bad change: {error}") from None
        if change.backends.keys() - self._servers.keys():
            raise ProxyError(404, "not_found", "That is not one of the demo's backends.")
        if change.admission is not None and not self._has_admission:
            raise ProxyError(400, "bad_body", "The settings have turned admission off.")
        await asyncio.shield(self._apply(change))  # A closed tab must not leave half a kill.
        return self.describe()

    async def _apply(self, change: _Change) -> None:
        async with self._changing:
            for url, condition in change.backends.items():
                log.info("Demo: %s is now %s", url, condition)
                await self._servers[url].become(condition)
        if change.agents is not None:
            log.info("Demo: %d agents", change.agents)
            self._clients.set_agents(change.agents)
        if change.clock is not None:
            log.info("Demo: the agents' clock is %s", "on" if change.clock else "off")
            self._clients.has_clock = change.clock
            if change.clock and not self._clients.agents:  # Or the switch would show nothing.
                self._clients.set_agents(AGENT_CHOICES[1])
        if change.admission is not None:
            log.info("Demo: admission is %s", "on" if change.admission else "off")
            self._admission.enabled = change.admission

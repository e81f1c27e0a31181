"""Builds the core: the state that all requests share. It exists once, however many workers run."""

import asyncio
import logging

from lbproxy.admin.fleet_controller import FleetController
from lbproxy.admin.pages import Site
from lbproxy.admin.status.status import Status
from lbproxy.background import keep_running
from lbproxy.disagg.ticket import TicketFactory
from lbproxy.dispatch.tickets import Dispatcher
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.sources.discovery import Discovery
from lbproxy.observe.logs import RequestLog
from lbproxy.observe.metrics import Metrics
from lbproxy.observe.recorder import Recorder
from lbproxy.observe.trace import TraceLog
from lbproxy.proxy.routes import Routes
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.scheduler.queue.order import make_order
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings, SettingsError
from lbproxy.settings.reload import Reloader
from lbproxy.tenants.access import bearer_line
from lbproxy.tenants.accounts import Accounts
from lbproxy.tenants.limits import Limits, Rates
from lbproxy.upstream.pool import Pool

log = logging.getLogger(__name__)


class LocalCore:
    """The `Core` in this process: the fleet, the scheduler, tenants' limits and the metrics."""

    responsive = True

    def __init__(self, settings: Settings) -> None:
        self.reloader = Reloader(settings)
        self._weights = {DEFAULT_TENANT: 1.0}
        scheduler = Scheduler(
            settings.policy(),
            make_strategy(settings.strategy),
            asyncio.get_running_loop(),
            make_order(settings.queue_order),
            self._weights,
        )
        pool = Pool(settings.connect_timeout)
        self.fleet = fleet = Fleet(scheduler, pool, b"", settings.health_interval)
        self.limits = Limits(asyncio.get_running_loop().time)
        self.dispatcher = Dispatcher(fleet, self.limits, settings.stall_timeout)
        self._control = FleetController(fleet, settings.health_interval)
        self._discovery = Discovery(fleet, settings.backends, settings.health_interval)
        self._recorder = recorder = Recorder(
            fleet,
            RequestLog(settings.log_format) if settings.log_level in ("debug", "info") else None,
            _open_trace(settings),
        )
        self._accounts = Accounts(self.limits, fleet, self.dispatcher.stored, recorder.finished)
        self.dispatcher.observers += (self._accounts, recorder)
        self.status = Status(self.dispatcher, recorder, self.limits, self.reloader)
        self.metrics = Metrics(fleet, recorder, self.reloader)
        self.site = Site(fleet, self.metrics, self.status, self.reloader, self._control)
        self._history, self.page = self.status.history, self.site.page
        self._tickets = TicketFactory(self.dispatcher, settings.stall_timeout)
        self.ticket, self.report = self._tickets.ticket, self.dispatcher.report
        self._tasks: list[asyncio.Task[None]] = []
        self._configure(settings)
        self.reloader.listeners.append(self._configure)

    def _configure(self, settings: Settings) -> None:
        """Take over all that a reload may change."""
        tenants, prober = settings.tenants_file or {}, self.fleet.prober
        self._weights.clear()
        self._weights |= {name: tenant.weight for name, tenant in tenants.items()}
        self.fleet.scheduler.reweigh()
        self.fleet.splitter.prefillers.reweigh()
        terms = {n: settings.tenant(n) for n in (*tenants, *settings.api_keys.values()) if n}
        self._recorder.tenants.update(terms)
        self.limits.configure(
            {
                name: Rates(t.requests_per_minute, t.tokens_per_minute, t.max_open_requests)
                for name, t in terms.items()
            }
        )
        self.status.aliases.shares = settings.models_file or {}
        prober.credentials = bearer_line(settings.backend_api_key)
        prober.pool.trust(settings.backend_ca_file)

    async def models_of_response(
        self, stored_id: str, tenant: str, credentials: bytes
    ) -> list[list[str]]:
        return await self.dispatcher.stored.models(stored_id, tenant, credentials)

    async def has_model(self, model: str) -> bool:
        return model in self.fleet.catalog.named

    async def seconds_paused(self, model: str | None, of_last: float) -> float:
        return self._control.commands.seconds_paused(model, of_last)

    async def start(self) -> None:
        self.status.events.start()
        if warning := Routes(self.reloader.settings.extra_routes).warning():
            log.warning(warning)
        await self._discovery.start()
        self._tasks += map(keep_running, (self._history.run, self.reloader.run, self._control.run))
        if url := self.reloader.settings.redis_url:
            from lbproxy.replicas import Replicas  # The redis package is optional.

            replicas = Replicas(url, self.fleet, self.limits, self._control)
            self._tasks.append(keep_running(replicas.run))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._tickets.pinned_blocks.close()
        self._accounts.background.close()
        await self._discovery.close()
        await self.fleet.close()
        self._recorder.close()
        self.status.events.close()


def _open_trace(settings: Settings) -> TraceLog | None:
    try:
        return TraceLog(settings.trace_file) if settings.trace_file else None
    except OSError as error:
        raise SettingsError([f"LBPROXY_TRACE_FILE: cannot be opened: {error}"]) from None

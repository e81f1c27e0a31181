"""Wires the parts together from the settings.

The *core* holds all shared state and exists once. A *relay* serves clients: there is one beside
the core, or one in each worker process.
"""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import socket
import sys
from typing import Any

from lbproxy.background import keep_running
from lbproxy.core.accounts import Accounts
from lbproxy.core.contract import Admit, Core, ModelsOfResponse, Question, SecondsOnHold
from lbproxy.core.control import Control
from lbproxy.core.limits import Limits, Rates
from lbproxy.core.split import Splits
from lbproxy.core.tickets import Dispatcher
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.sources.discovery import Discovery
from lbproxy.observe.logs import RequestLog, configure_logging
from lbproxy.observe.recorder import Recorder
from lbproxy.observe.status import Status
from lbproxy.observe.trace import TraceLog
from lbproxy.proxy.access import bearer_line
from lbproxy.proxy.attempt import Forwarder
from lbproxy.proxy.body import Buffer
from lbproxy.proxy.config import Config
from lbproxy.proxy.handler import Handler
from lbproxy.proxy.routes import Routes
from lbproxy.proxy.watch import Watch
from lbproxy.routing.order import make_order
from lbproxy.routing.prompt import DEFAULT_TENANT
from lbproxy.routing.scheduler import Scheduler
from lbproxy.routing.strategies import make_strategy
from lbproxy.settings import Settings, SettingsError
from lbproxy.settings.reload import Reloader
from lbproxy.site import Site
from lbproxy.upstream.pool import Pool

log = logging.getLogger(__name__)

_MAX_OPEN_FILES = 1 << 20


def prepare_process(settings: Settings) -> None:
    configure_logging(settings.log_level, settings.log_format)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_MAX_OPEN_FILES, 10_240):  # macOS refuses more, whatever its hard limit.
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            break
        except (ValueError, OSError):
            continue
    sys.set_int_max_str_digits(640)  # Longer numbers in a body take quadratic time to read.
    # The event loop waits this long for a thread, several times a turn.
    sys.setswitchinterval(0.001)
    # Requests leave little cyclic garbage, and every collection pauses every stream.
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


class LocalCore:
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
        self.dispatcher = Dispatcher(fleet, settings.stall_timeout)
        self._control = Control(fleet, settings.health_interval)
        self._discovery = Discovery(fleet, settings.backends, settings.health_interval)
        self._recorder = recorder = Recorder(
            fleet,
            RequestLog(settings.log_format) if settings.log_level in ("debug", "info") else None,
            _open_trace(settings),
        )
        self.limits = Limits(asyncio.get_running_loop().time)
        self.dispatcher.observers += (Accounts(self.limits), recorder)
        self.status = Status(self.dispatcher, recorder, self.limits, settings.strategy)
        self.site = Site(fleet, recorder, self.status, self.reloader, self._control)
        self._history, self.page = self.status.history, self.site.page
        self._splits = Splits(self.dispatcher, settings.stall_timeout)
        self.ticket, self.report = self._splits.ticket, self.dispatcher.report
        self._tasks: list[asyncio.Task[None]] = []
        self._configure(settings)
        self.reloader.listeners.append(self._configure)

    def _configure(self, settings: Settings) -> None:
        """Take over all that a reload may change."""
        tenants, prober = settings.tenants_file or {}, self.fleet.prober
        self._weights.clear()
        self._weights |= {name: tenant.weight for name, tenant in tenants.items()}
        for queue in (self.fleet.scheduler.queue, self.fleet.scheduler.admission.queue):
            queue.reweigh()
        self.fleet.splitter.prefillers.queue.reweigh()
        terms = {n: settings.tenant(n) for n in (*tenants, *settings.api_keys.values()) if n}
        self._recorder.tenants.update(terms)
        self.limits.configure(
            {name: Rates(t.requests_per_minute, t.tokens_per_minute) for name, t in terms.items()}
        )
        self.status.terms.aliases = settings.models_file or {}
        prober.credentials = bearer_line(settings.backend_api_key)
        prober.pool.trust(settings.backend_ca_file)

    async def ask(self, question: Question) -> Any:
        match question:
            case Admit(tenant, tokens):
                return self.limits.admit(tenant, tokens)
            case ModelsOfResponse(stored_id, tenant, credentials):
                return await self.dispatcher.stored.models(stored_id, tenant, credentials)
            case SecondsOnHold(model, of_last):
                return self._control.orders.seconds_on_hold(model, of_last)

    async def start(self) -> None:
        self.status.events.start()
        if warning := Routes(self.reloader.settings.extra_routes).warning():
            log.warning(warning)
        await self._discovery.start()
        self._tasks += map(keep_running, (self._history.run, self.reloader.run, self._control.run))
        if url := self.reloader.settings.redis_url:
            from lbproxy.core.replicas import Replicas  # The redis package is optional.

            replicas = Replicas(url, self.fleet, self.limits, self._control)
            self._tasks.append(keep_running(replicas.run))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._splits.leases.close()
        await self._discovery.close()
        await self.fleet.close()
        self._recorder.close()
        self.status.events.close()


def _open_trace(settings: Settings) -> TraceLog | None:
    try:
        return TraceLog(settings.trace_file) if settings.trace_file else None
    except OSError as error:
        raise SettingsError([f"LBPROXY_TRACE_FILE: cannot be opened: {error}"]) from None


class Relay:
    def __init__(self, settings: Settings, listener: socket.socket, core: Core) -> None:
        self._settings, self._listener = settings, listener
        self._pool = Pool(settings.connect_timeout, settings.backend_ca_file)
        self._watch = Watch(core, settings.stall_timeout)
        size = max(settings.max_body_size, settings.max_buffer_size // settings.workers)
        buffer = Buffer(size, settings.max_body_size, settings.client_timeout)
        self.handler = Handler(
            Config.of(settings), core, Forwarder(self._pool, self._watch), buffer
        )
        self._pool.make_way = self.handler.server.make_way
        self._closing = contextlib.ExitStack()
        if _wants_traces():
            self._start_tracing()
        self.abandon, self.drain = self._watch.abandon, self.handler.drain

    def _start_tracing(self) -> None:
        try:
            from lbproxy.proxy.tracing import Tracing

            self.handler.follow = self._closing.enter_context(contextlib.closing(Tracing())).follow
        except ImportError:  # A platform may set the variables for every pod.
            log.warning("OTEL_* variables ask for traces, which need the extra lbproxy[otel]")
        except Exception as error:  # The SDK has no one class for a value that it refuses.
            log.warning("Tracing is off, as an OTEL_* variable is bad: %s", error)

    def configure(self, settings: Settings) -> None:
        """Open requests keep the snapshot that they began with."""
        self.handler.config, self.handler.server.tls = Config.of(settings), settings.server_tls()
        self._pool.trust(settings.backend_ca_file)
        self._settings = settings

    async def start(self) -> None:
        self._watching = keep_running(self._watch.run)
        await self.handler.server.start(self._listener, self._settings.server_tls())

    async def close(self) -> None:
        await self.handler.server.close()
        self._watching.cancel()
        self._pool.close()
        self._closing.close()


def _wants_traces() -> bool:
    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    if variable("SDK_DISABLED") == "true":
        return False
    if exporters := variable("TRACES_EXPORTER"):
        return "otlp" in exporters or "console" in exporters
    return bool(variable("EXPORTER_OTLP_ENDPOINT") or variable("EXPORTER_OTLP_TRACES_ENDPOINT"))

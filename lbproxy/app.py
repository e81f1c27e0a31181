"""Sets up a process, and builds the part of it that serves clients.

The *core* holds all shared state and exists once. A *relay* serves clients: there is one beside
the core, or one in each worker process.
"""

import contextlib
import gc
import logging
import os
import resource
import socket
import sys

from lbproxy.background import keep_running
from lbproxy.dispatch.contract import Core
from lbproxy.observe.logs import configure_logging
from lbproxy.proxy.backends import Backends
from lbproxy.proxy.body import Buffer
from lbproxy.proxy.config import Config
from lbproxy.proxy.exchange import Services
from lbproxy.proxy.handler import Handler
from lbproxy.proxy.keep_alives import KeepAlives
from lbproxy.proxy.stall_monitor import StallMonitor
from lbproxy.settings import Settings
from lbproxy.tenants.access import bearer_line
from lbproxy.tenants.prompt_count import PromptCounter
from lbproxy.upstream.pool import Pool
from lbproxy.workers.buffer_ledger import BufferLedger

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


class Relay:
    """Serves clients on one listener, and relays their requests to the backends."""

    def __init__(
        self,
        settings: Settings,
        listener: socket.socket,
        core: Core,
        ledger: BufferLedger | None = None,
    ) -> None:
        self._settings, self._listener = settings, listener
        self._pool = Pool(settings.connect_timeout, settings.backend_ca_file)
        self._monitor = StallMonitor(core, settings.stall_timeout)
        sizes = settings.max_buffer_size, settings.max_body_size
        self._services = Services(
            core,
            Backends(self._pool, self._monitor),
            Buffer(*sizes, settings.client_timeout, ledger),
            KeepAlives(settings.stream_keepalive),
            PromptCounter(self._pool),
        )
        self._services.backends.credentials = bearer_line(settings.backend_api_key)
        self.handler = Handler(Config.of(settings), self._services)
        self._pool.make_way = self.handler.server.make_way
        self._closing = contextlib.ExitStack()
        if _wants_traces():
            self._start_tracing()
        self.abandon, self.drain = self._monitor.abandon, self.handler.drain

    def _start_tracing(self) -> None:
        try:
            from lbproxy.observe.tracing import Tracing

            self.handler.trace = self._closing.enter_context(contextlib.closing(Tracing())).wrap
        except ImportError:  # A platform may set the variables for every pod.
            log.warning("OTEL_* variables ask for traces, which need the extra lbproxy[otel]")
        except Exception as error:  # The SDK has no one class for a value that it refuses.
            log.warning("Tracing is off, as an OTEL_* variable is bad: %s", error)

    def configure(self, settings: Settings) -> None:
        """Open requests keep the snapshot that they began with."""
        self.handler.config, self.handler.server.tls = Config.of(settings), settings.server_tls()
        self._pool.trust(settings.backend_ca_file)
        self._services.backends.credentials = bearer_line(settings.backend_api_key)
        self._settings = settings

    async def start(self) -> None:
        self._timers = [*map(keep_running, (self._monitor.run, self._services.keep_alives.run))]
        await self.handler.server.start(self._listener, self._settings.server_tls())

    async def close(self) -> None:
        await self.handler.server.close()
        for timer in self._timers:
            timer.cancel()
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

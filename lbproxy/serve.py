"""Run the proxy."""

import argparse
import asyncio
import logging
import pickle
import signal
import socket
import sys
from collections.abc import Callable

import uvloop

from lbproxy import __version__
from lbproxy.app import Relay
from lbproxy.core import LocalCore
from lbproxy.flags import add_setting_flags, start_with_settings
from lbproxy.observe.metrics_server import serve_metrics
from lbproxy.proxy.server import listen
from lbproxy.settings import Settings, SettingsError
from lbproxy.upstream.endpoint import Endpoint
from lbproxy.workers.supervisor import Workers

log = logging.getLogger(__name__)

NOTICE_SECONDS = 5.0  # A load balancer in front needs this long to see `/ready` fail.
_SOURCES_LOGGED = 20

add_arguments = add_setting_flags


def run(args: argparse.Namespace) -> int:
    uvloop.run(serve(start_with_settings(args)))
    return 0


async def serve(
    settings: Settings,
    on_listening: Callable[[str], None] | None = None,
    notice: float = NOTICE_SECONDS,
    core: LocalCore | None = None,
) -> None:
    """Serve until a signal, then drain."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    listeners, for_metrics = _listen(settings), _listen_for_metrics(settings)
    port = listeners[0].getsockname()[1]
    url = Endpoint(settings.host.strip("[]"), port, settings.tls_cert_file is not None).url
    core = core or LocalCore(settings)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, core.reloader.read_now)
    front = _front(settings, core, listeners)
    core.fleet.abandon_listeners.append(front.abandon)
    await core.start()
    await front.start()
    metrics = await serve_metrics(core.metrics, for_metrics) if for_metrics else None
    sources = [str(source) for source in settings.backends[:_SOURCES_LOGGED]]
    log.info(
        "lbproxy %s is listening on %s with strategy %s and backends %s%s",
        *(__version__, url, settings.strategy, ", ".join(sources) or "(none yet)"),
        ", ..." if len(settings.backends) > len(sources) else "",
    )
    if on_listening:
        on_listening(url)

    notice = notice if await signals.get() == signal.SIGTERM else 0
    log.info("Draining for up to %g s; a second signal stops at once", settings.drain_timeout)
    core.status.drain_ends_at = asyncio.get_running_loop().time() + settings.drain_timeout
    core.fleet.scheduler.admission.enabled = False  # A wait for a cache may outlast the drain.
    drained = asyncio.create_task(front.drain(notice, settings.drain_timeout))
    second_signal = asyncio.create_task(signals.get())
    await asyncio.wait([drained, second_signal], return_when=asyncio.FIRST_COMPLETED)
    await front.drain(0, 0)
    await front.close()
    if metrics:
        await metrics.cleanup()
    await core.close()


def _listen(settings: Settings) -> list[socket.socket]:
    host, timeout = settings.host, settings.client_timeout
    try:
        # Unshared first, or a second lbproxy would silently take half of the first one's clients.
        listener = listen(host, settings.port, timeout)
        if settings.workers == 1:
            return [listener]
        with listener:
            port = listener.getsockname()[1]
        return [listen(host, port, timeout, shared=True) for _ in range(settings.workers)]
    except OSError as error:
        fault = f"LBPROXY_HOST, LBPROXY_PORT: cannot listen on {host}:{settings.port}: {error}"
        raise SettingsError([fault]) from None


def _listen_for_metrics(settings: Settings) -> socket.socket | None:
    if (port := settings.metrics_port) is None:
        return None
    try:
        listener = listen(settings.host, port, settings.client_timeout)
    except OSError as error:
        fault = f"LBPROXY_METRICS_PORT: cannot listen on {settings.host}:{port}: {error}"
        raise SettingsError([fault]) from None
    log.info("Metrics are on port %d, without a key", listener.getsockname()[1])
    return listener


def _front(settings: Settings, core: LocalCore, listeners: list[socket.socket]) -> Relay | Workers:
    if settings.workers == 1:
        relay = Relay(settings, listeners[0], core)
        core.reloader.listeners.append(relay.configure)
        return relay
    command = [sys.executable, "-P", "-m", "lbproxy.workers.worker"]
    workers = Workers(command, pickle.dumps(settings), listeners, core)
    core.reloader.listeners.append(lambda fresh: workers.configure(pickle.dumps(fresh)))
    return workers

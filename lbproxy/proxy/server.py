"""The listening socket and aiohttp's server on it."""

import logging
import socket
import ssl

from aiohttp import web
from aiohttp.http import HttpProcessingError

from lbproxy.proxy.frontend import Frontend

BACKLOG = 8192


def listen(host: str, port: int, client_timeout: float, *, shared: bool = False) -> socket.socket:
    """`shared` lets several sockets take the port, and the kernel spread connections over them."""
    host = host.strip("[]")
    listener = socket.create_server(
        (host, port),
        family=socket.AF_INET6 if ":" in host else socket.AF_INET,
        backlog=BACKLOG,
        reuse_port=shared,
        dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
    )
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Linux then drops a client that takes no data for this long. Only the kernel can tell
        # that from a slow one, as megabytes sit in its buffers.
        milliseconds = min(2**31 - 1, int(client_timeout * 1000))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


async def start_server(
    frontend: Frontend, listener: socket.socket, tls: ssl.SSLContext | None, idle_timeout: float
) -> web.ServerRunner:
    logging.getLogger("aiohttp.server").addFilter(_without_request_text)
    server = web.Server(
        frontend.handle,
        handler_cancellation=True,
        auto_decompress=False,
        access_log=None,
        keepalive_timeout=idle_timeout,
        lingering_time=2,  # Long enough for a client that is still sending to read its refusal.
    )
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls, backlog=BACKLOG).start()
    return runner


def _without_request_text(record: logging.LogRecord) -> bool:
    """aiohttp's parser errors quote the offending header, which may hold a key."""
    if record.exc_info and isinstance(error := record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "Refused a malformed request (%s)", (type(error).__name__,)
        record.exc_info, record.levelname = None, "WARNING"
    return True

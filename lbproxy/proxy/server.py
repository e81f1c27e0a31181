"""aiohttp's server, with the limits that it lacks and the proxy's own errors."""

import asyncio
import resource
import select
import socket
import ssl
from collections.abc import Awaitable, Callable
from itertools import islice

from aiohttp import web

from lbproxy.background import keep_running
from lbproxy.errors import ProxyError
from lbproxy.proxy.client_connection import ClientConnection

BACKLOG = 8192
_SPARE_DESCRIPTORS = 64
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)
_LAST_FLUSH_SECONDS = 0.5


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


class Server(web.Server):
    """Accepts clients, and closes idle ones when file descriptors run out."""

    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        on_malformed: Callable[[ProxyError], None],
        idle_timeout: float,
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.on_malformed, self.idle_timeout = on_malformed, idle_timeout
        self.is_draining = False
        self._loop = asyncio.get_running_loop()
        self._transports: dict[web.RequestHandler, asyncio.Transport] = {}
        self.idle: dict[web.RequestHandler, None] = {}
        """Connections without a request in hand, the longest idle first."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._last_descriptor = limit - min(_SPARE_DESCRIPTORS, limit // 8)

    def __call__(self) -> web.RequestHandler:
        return ClientConnection(self)

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self.tls = tls
        """For the next connection. A listener cannot change its own, but a handshake can."""
        if tls:
            tls.sni_callback = lambda connection, *_: setattr(connection, "context", self.tls)
        self._listening = await self._loop.create_server(
            self,
            sock=listener,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self.idle_timeout if tls else None,
        )
        self._sweeper = keep_running(self._notice_departures)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._transports[handler] = transport
        # A socket gets the lowest free number, so a high one means that few are left.
        if transport.get_extra_info("socket").fileno() >= self._last_descriptor:
            self.make_way()
        self.idle[handler] = None

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self.idle.pop(handler, None)
        self._transports.pop(handler, None)

    def make_way(self) -> bool:
        """Close the longest idle connections, for their descriptors. Return whether any were."""
        oldest = [*islice(self.idle, min(_SPARE_DESCRIPTORS, len(self.idle) // 2))]
        for connection in oldest:
            del self.idle[connection]
            connection.force_close()
        return bool(oldest)

    async def flush(self, deadline: float) -> None:
        """Wait for clients to take the ends of their answers."""
        while self._loop.time() < deadline:
            await asyncio.sleep(0.01)  # No event says "empty".
            if not any(each.get_write_buffer_size() for each in self._transports.values()):
                return

    async def close(self) -> None:
        self._listening.close()
        self._sweeper.cancel()
        transports = [*self._transports.values()]
        for transport in transports:
            transport.close()
        await self.flush(self._loop.time() + _LAST_FLUSH_SECONDS)
        for transport in transports:
            transport.abort()

    async def _notice_departures(self) -> None:
        """Behind pipelined requests a connection is not read, so its end would go unseen."""
        while True:
            await asyncio.sleep(0.5)
            for transport in self._transports.values():
                if not (transport.is_reading() or transport.is_closing()):
                    poll = select.poll()
                    poll.register(transport.get_extra_info("socket").fileno(), _HUNG_UP)
                    if poll.poll(0):
                        transport.abort()

"""The listening socket, and the connections that it has accepted."""

import asyncio
import socket
import ssl

from lbproxy.background import keep_running
from lbproxy.proxy.client import ClientConnection, Service

BACKLOG = 8192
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
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Linux then drops a client that takes no data for this long. Only the kernel can tell
        # that from a slow one, as megabytes sit in its buffers.
        milliseconds = min(2**31 - 1, int(client_timeout * 1000))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


class Server:
    """Deadlines are swept, because a timer for each would cost on every request."""

    def __init__(self, service: Service, shortest_timeout: float) -> None:
        self._service, self._sweep_interval = service, min(1.0, shortest_timeout / 4)
        self._loop = asyncio.get_running_loop()

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._server = await self._loop.create_server(
            lambda: ClientConnection(self._service),
            sock=listener,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self._service.idle_timeout if tls else None,
        )
        self._sweeper = keep_running(self._sweep)

    async def flush(self, deadline: float) -> None:
        """Wait for clients to take the ends of their answers."""
        while self._loop.time() < deadline and any(  # noqa: ASYNC110 (no event says "empty")
            connection.transport.get_write_buffer_size() for connection in self._service.connections
        ):
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        self._server.close()
        self._sweeper.cancel()
        for connection in list(self._service.connections):
            connection.transport.close()
        await self.flush(self._loop.time() + _LAST_FLUSH_SECONDS)
        for connection in list(self._service.connections):
            connection.transport.abort()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._sweep_interval)
            now = self._loop.time()
            for connection in [each for each in self._service.connections if each.deadline < now]:
                connection.time_out()

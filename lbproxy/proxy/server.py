"""aiohttp's server, with the limits that it lacks and the proxy's own errors."""

import asyncio
import resource
import select
import socket
import ssl
from collections.abc import Awaitable, Callable
from itertools import islice

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from lbproxy.background import keep_running
from lbproxy.errors import ProxyError
from lbproxy.proxy.errors import error_body

BACKLOG = 8192
MAX_HEAD_BYTES = 64 << 10
MAX_FRAMING_BYTES = 640 << 10  # Chunks' size lines and trailers: tiny chunks cost a call each.
_TOO_MANY_CHUNKS = (400, "bad_request", "The body comes in too many chunks.")
_UNREAD_BYTES = 32 << 10  # Reading pauses when twice this much of a body awaits its handler.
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
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        on_malformed: Callable[[ProxyError], None],
        idle_timeout: float,
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self.on_malformed, self.idle_timeout = on_malformed, idle_timeout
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
        # A socket gets the lowest free number, so a high one means that few are left.
        if transport.get_extra_info("socket").fileno() >= self._last_descriptor:
            self.make_way()
        self.idle[handler] = None

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self.idle.pop(handler, None)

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
            if not any(each.get_write_buffer_size() for each in self._connections.values()):
                return

    async def close(self) -> None:
        self._listening.close()
        self._sweeper.cancel()
        transports = [*self._connections.values()]
        for transport in transports:
            transport.close()
        await self.flush(self._loop.time() + _LAST_FLUSH_SECONDS)
        for transport in transports:
            transport.abort()

    async def _notice_departures(self) -> None:
        """Behind pipelined requests a connection is not read, so its end would go unseen."""
        while True:
            await asyncio.sleep(0.5)
            for transport in self._connections.values():
                if not (transport.is_reading() or transport.is_closing()):
                    poll = select.poll()
                    poll.register(transport.get_extra_info("socket").fileno(), _HUNG_UP)
                    if poll.poll(0):
                        transport.abort()


class ClientConnection(web.RequestHandler):
    __slots__ = ("_body", "_on_malformed", "_overhead", "discards")

    def __init__(self, server: Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=server.idle_timeout,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=MAX_HEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            lingering_time=0,  # `Farewell` lingers without parsing what it drops.
            read_bufsize=_UNREAD_BYTES,
            auto_decompress=False,
        )
        # aiohttp would read 32 requests ahead, and their bodies would escape the buffer's limit.
        self._max_msg_queue_size, self._msg_queue_resume_size = 2, 1
        self._body: StreamReader = EMPTY_PAYLOAD  # Of the last request parsed.
        self._overhead = 0  # Bytes read for the head that is under way, or to frame the body.
        self._on_malformed, self.discards = server.on_malformed, False

    def data_received(self, data: bytes) -> None:
        """aiohttp limits each header but not their sum, and tells no body that parsing failed."""
        if self.discards:
            return
        body, parsed = self._body, len(self._messages)
        size, in_head = body.total_bytes, body.is_eof()
        super().data_received(data)
        if len(self._messages) > parsed:
            (message, self._body), self._overhead = self._messages[-1], 0
            if not body.is_eof():
                body.set_exception(self._refusal(getattr(message, "exc", None)))
        elif in_head:
            self._overhead += len(data)
            if self._overhead > MAX_HEAD_BYTES:
                super().data_received(b"\0")  # No head may hold that, so the parser gives up.
                self.discards = True
        elif body.is_eof():
            self._overhead = 0
        else:
            self._overhead += len(data) - (body.total_bytes - size)
            if self._overhead > MAX_FRAMING_BYTES:
                body.set_exception(ProxyError(*_TOO_MANY_CHUNKS))
                self.discards = True

    def connection_lost(self, exc: BaseException | None) -> None:
        self._body = EMPTY_PAYLOAD  # It refers back to us, and would wait for a collection.
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answer what cannot be parsed. aiohttp's own answer and log line would quote keys."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        self._on_malformed(refusal := self._refusal(exc))
        body = error_body(refusal, "")
        return Farewell(status=refusal.status, body=body, content_type="application/json")

    def _refusal(self, error: BaseException | None) -> ProxyError:
        if self.discards or isinstance(error, LineTooLong) or "Too many headers" in str(error):
            return ProxyError(431, "head_too_large", "The request's headers are too large.")
        return ProxyError(400, "bad_request", "The request is not valid HTTP/1.1.")


class Farewell(web.Response):
    """The last answer to a client that may still be sending. A close would reset it, unanswered."""

    async def prepare(self, request: web.BaseRequest) -> None:
        self.force_close()
        await super().prepare(request)
        await self.write_eof()
        connection = request.protocol
        assert isinstance(connection, ClientConnection)
        if transport := connection.transport:
            connection.discards = True
            transport.resume_reading()
            if transport.can_write_eof():
                transport.write_eof()
            await asyncio.sleep(connection.keepalive_timeout)  # Cancelled when the client closes.

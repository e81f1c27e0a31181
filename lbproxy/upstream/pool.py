"""Keeps connections to backends open between requests."""

import asyncio
import errno
import ssl
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from lbproxy.upstream.connection import Connection, Headers
from lbproxy.upstream.endpoint import Endpoint
from lbproxy.upstream.outbox import Outbox

IDLE_SECONDS = 4.0  # vLLM closes an idle connection after 5 s, unannounced.
MAX_FETCH_BYTES = 32 << 20
_LOCAL_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Unreachable(ConnectionError):
    """No connection could be made."""


class Overrun(Unreachable):
    """Connecting timed out, as it does when the server's accept queue is full."""


class Exhausted(OSError):
    """This machine has no descriptor or memory for a connection. The backend is not at fault."""


class Page(NamedTuple):
    """A whole response, from `Pool.fetch`."""

    status: int
    body: bytes


class Origin:
    """One backend's idle connections, and the parts of a request that never change for it."""

    __slots__ = ("_pool", "endpoint", "head_lines", "idle", "loop", "name", "prefix")

    def __init__(self, endpoint: Endpoint, pool: "Pool") -> None:
        self.endpoint, self.name = endpoint, endpoint.name
        self.prefix, self.head_lines = endpoint.prefix.encode(), endpoint.head_lines()
        self.idle: deque[Connection] = deque()
        self._pool, self.loop = pool, asyncio.get_running_loop()

    def head(self, method: bytes, target: bytes, header_lines: bytes) -> bytes:
        parts = (method, self.prefix, target, self.head_lines, header_lines)
        return b"%b %b%b HTTP/1.1\r\n%b%b\r\n" % parts

    def reuse(self) -> Connection | None:
        """The latest idle connection: that lets the older ones expire after a burst."""
        while self.idle:
            connection = self.idle.pop()
            fresh = self.loop.time() - connection.idle_since < IDLE_SECONDS
            if fresh and not connection.transport.is_closing():
                return connection
            connection.abort()
        return None

    async def connect(self) -> Connection:
        endpoint, pool = self.endpoint, self._pool
        try:
            async with asyncio.timeout(pool.connect_timeout):
                _, connection = await self.loop.create_connection(
                    lambda: Connection(self._park, pool.outbox),
                    endpoint.host,
                    endpoint.port,
                    ssl=pool.tls_context() if endpoint.tls else None,
                    server_hostname=endpoint.server_name if endpoint.tls else None,
                )
        except OSError as error:
            if error.errno in _LOCAL_ERRORS or _out_of_descriptors():
                if not pool.make_way():
                    raise Exhausted(str(error)) from error
                await asyncio.sleep(0.01)  # The event loop frees descriptors over a few turns.
                return await self.connect()
            if isinstance(error, TimeoutError):
                raise Overrun("the connection timed out") from error
            raise Unreachable(str(error)) from error
        return connection

    def _park(self, connection: Connection) -> None:
        connection.idle_since = self.loop.time()
        self._pool.origin(self.endpoint).idle.append(
            connection
        )  # The pool may have dropped `self`.


class Pool:
    """An `Origin` for each backend in use, and a timer that closes idle connections."""

    def __init__(self, connect_timeout: float, private_ca: str | None = None) -> None:
        self.connect_timeout, self.outbox = connect_timeout, Outbox()
        self.make_way: Callable[[], bool] = lambda: False
        """Called when file descriptors run out. Returns whether it has freed some."""
        self._private_ca = private_ca
        self._tls: ssl.SSLContext | None = None
        self._origins: dict[Endpoint, Origin] = {}
        self._sweeper: asyncio.TimerHandle | None = None

    def origin(self, endpoint: Endpoint) -> Origin:
        if (origin := self._origins.get(endpoint)) is None:
            origin = self._origins[endpoint] = Origin(endpoint, self)
            if self._sweeper is None:
                self._sweep_later()
        return origin

    def trust(self, private_ca: str | None) -> None:
        """Also accept this CA's certificates, from the next connection on."""
        if private_ca != self._private_ca:
            self._private_ca, self._tls = private_ca, None

    def tls_context(self) -> ssl.SSLContext:
        if self._tls is None:
            self._tls = ssl.create_default_context()
            if self._private_ca:
                self._tls.load_verify_locations(cadata=self._private_ca)
                self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Few private CAs pass it.
        return self._tls

    async def fetch(
        self,
        endpoint: Endpoint,
        path: str,
        header_lines: bytes,
        timeout: float,
        body: bytes | None = None,
        *,
        once: bool = False,
    ) -> Page:
        """GET a page, or POST a JSON body. Raises OSError: TimeoutError if it goes unanswered.

        If a reused connection turns out to be stale, the request is sent again. With `once`, it
        takes a new connection, and so is never repeated.
        """
        origin = self.origin(endpoint)
        if body is not None:
            header_lines += b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
        head = origin.head(b"GET" if body is None else b"POST", path.encode(), header_lines)
        connection = None if once else origin.reuse()
        while True:
            connection, reader = connection or await origin.connect(), _PageReader()
            connection.send(head, body or b"", reader)
            try:
                async with asyncio.timeout(timeout):
                    if page := await reader.page:
                        return page
            finally:
                if not reader.ended:
                    connection.abort()
            connection = None

    def close(self) -> None:
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None
        self._expire(float("inf"))

    def _sweep_later(self) -> None:
        self._sweeper = asyncio.get_running_loop().call_later(1, self._sweep)

    def _sweep(self) -> None:
        self._sweeper = None
        self._expire(asyncio.get_running_loop().time() - IDLE_SECONDS)
        if self._origins:
            self._sweep_later()

    def _expire(self, before: float) -> None:
        for endpoint, origin in list(self._origins.items()):
            while origin.idle and origin.idle[0].idle_since <= before:
                origin.idle.popleft().abort()
            if not origin.idle:
                del self._origins[endpoint]


class _PageReader:
    """A `Listener` that buffers the whole response."""

    def __init__(self) -> None:
        self.page: asyncio.Future[Page | None] = asyncio.get_running_loop().create_future()
        """None if the connection was stale."""
        self.ended = False
        self._status, self._body = 0, bytearray()

    def on_head(self, status: int, headers: Headers, fields: dict[bytes, bytes]) -> None:
        self._status = status

    def on_data(self, data: bytes) -> None:
        self._body += data
        if len(self._body) > MAX_FETCH_BYTES and not self.page.done():
            self.page.set_exception(ConnectionError("the answer is too large"))

    def on_end(self) -> None:
        self.ended = True
        if not self.page.done():
            self.page.set_result(Page(self._status, bytes(self._body)))

    def on_break(self, stale: bool) -> None:
        if self.page.done():
            return
        if stale:
            self.page.set_result(None)
        else:
            self.page.set_exception(ConnectionError("the connection closed without an answer"))


def _out_of_descriptors() -> bool:
    """Try to open a file, since name look-ups hide this cause behind errors of their own."""
    try:
        with open("/dev/null"):
            return False
    except OSError as error:
        return error.errno in _LOCAL_ERRORS

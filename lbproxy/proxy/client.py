"""One client's connection: parses its requests and hands them to the handler, one at a time.

The parsing is llhttp's, through httptools. aiohttp's server does the same job, but its objects and
tasks for each request would add about 30% to the proxy's CPU time.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from math import inf
from typing import cast

import httptools

from lbproxy.proxy.headers import PLAIN_NAMES, origin_form, sort_header, to_lines
from lbproxy.proxy.request import Request
from lbproxy.routing.refusal import Refusal
from lbproxy.upstream.outbox import Outbox

MAX_HEAD_BYTES = 64 << 10
MAX_BODY_PARTS = 1 << 17  # Each costs a call, so one-byte chunks could hold the event loop.
MAX_UNCLAIMED_BYTES = 1 << 20
MAX_PIPELINED = 8
LINGER_SECONDS = 5.0
_SLASH = ord("/")
_HEAD_TOO_LARGE = (431, "head_too_large", "The request's headers are too large.")


@dataclass
class Service:
    """What all connections share."""

    handler: Callable[[Request], Awaitable[None]]
    idle_timeout: float
    connections: set["ClientConnection"] = field(default_factory=set)
    outbox: Outbox = field(default_factory=Outbox)


class ClientConnection(asyncio.Protocol):
    __slots__ = (
        "_change", "_in_head", "_loop", "_overhead", "_parser", "_parsing", "_requests", "_service",
        "_wants_body", "backed_up", "deadline", "outbox", "task", "transport",
    )  # fmt: skip

    def __init__(self, service: Service) -> None:
        self._service, self._loop = service, asyncio.get_running_loop()
        self.outbox = service.outbox
        self.deadline = self._loop.time() + service.idle_timeout
        """For the head or the body that is awaited. The server calls `time_out` after it."""
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._parsing = Request(self)
        self._in_head = False
        self._overhead = 0  # Bytes read since the request began, or since the last of its body.
        self._requests: list[Request] = []  # The first is being handled; others are pipelined.
        self._change: asyncio.Future[None] | None = None
        self.backed_up = self._wants_body = False

    async def more_body(self, deadline: float) -> None:
        self.deadline, self._wants_body = deadline, True
        self.transport.resume_reading()
        try:
            await self._changed()
        finally:
            self.deadline, self._wants_body = inf, False

    async def drain(self) -> None:
        while self.backed_up:
            await self._changed()

    def time_out(self) -> None:
        self.deadline = inf
        if self._wants_body:
            self._requests[0].interrupt(Refusal(408, "body_timeout", "The body stopped arriving."))
        else:
            self.transport.close()

    async def _serve(self) -> None:
        requests, transport = self._requests, self.transport
        try:
            while not transport.is_closing():
                if not requests:
                    self.deadline = self._loop.time() + self._service.idle_timeout
                    while not requests:
                        await self._changed()
                request, self.deadline = requests[0], inf
                request.handling = True
                await self._service.handler(request)
                request.handling = False
                if not (request.complete and request.keep_alive):
                    break
                del requests[0], request
                if requests:
                    await asyncio.sleep(0)  # Lets the outbox send, and other clients have a turn.
                    if len(requests) == 1 and not transport.is_closing():
                        transport.resume_reading()
                if self.backed_up:
                    await self.drain()
        finally:
            self._finish()

    def _finish(self) -> None:
        self._parser = None
        if self.transport.is_closing() or (len(self._requests) == 1 and self._requests[0].complete):
            self.transport.close()
        else:
            # Closing with input unread would reset the connection, and the answer would be lost.
            self.deadline = self._loop.time() + LINGER_SECONDS
            self.transport.resume_reading()
            if self.transport.can_write_eof():
                self.transport.write_eof()
        self._requests.clear()
        del self._parsing  # Like the parser it refers back to us, and would delay our freeing.

    def _changed(self) -> asyncio.Future[None]:
        self._change = self._loop.create_future()
        return self._change

    def _wake(self) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)

    def _reject(self, status: int, code: str, message: str) -> None:
        """End the request that is being parsed, and with it the connection."""
        if self._parser is None:
            return
        if self._in_head or self._parsing.complete or not self._parsing.method:
            self._parsing = Request(self)
            self._requests.append(self._parsing)
        self._parser = None
        self._parsing.interrupt(Refusal(status, code, message))
        self._wake()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 on a POST. llhttp then stops before the body."""
        if self._parser is None:
            return
        request = self._parsing
        framing = [
            b"%b: %b\r\n" % (name, request.noted[name])
            for name in (b"content-length", b"transfer-encoding")
            if name in request.noted
        ]
        request.complete = request.keep_alive = False
        self._parser = httptools.HttpRequestParser(_BodyOnly(self))
        self.data_received(
            b"POST / HTTP/1.1\r\nconnection: close\r\n%b\r\n%b" % (b"".join(framing), rest)
        )

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._service.connections.add(self)
        self.task = self._loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        self._service.connections.discard(self)
        self.task.cancel()

    def pause_writing(self) -> None:
        self.backed_up = True

    def resume_writing(self) -> None:
        self.backed_up = False
        self._wake()

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:  # Its message may quote a key.
            self._reject(400, "bad_request", "The request is not valid HTTP/1.1.")
        if not self._parsing.complete:  # httptools collects a header or a trailer without limit.
            # The first read does not count, since most of it may be a body.
            self._overhead += len(data) if self._overhead else 1
            if self._overhead > MAX_HEAD_BYTES:
                self._reject(*_HEAD_TOO_LARGE)

    # httptools calls these.

    def on_message_begin(self) -> None:
        self._parsing, self._in_head, self._overhead = Request(self), True, 0

    def on_url(self, part: bytes) -> None:
        self._parsing.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if name in PLAIN_NAMES and self._in_head:
            self._parsing.headers.append((name, value))
        elif self._in_head:  # Otherwise it is a trailer.
            sort_header(name, value, self._parsing.headers, self._parsing.noted)

    def on_headers_complete(self) -> None:
        request, parser = self._parsing, self._parser
        if parser is None:
            return
        request.lines = to_lines(request.headers, request.noted.get(b"connection"))
        request.headers.clear()
        if len(request.target) + len(request.lines) > MAX_HEAD_BYTES:
            self._reject(*_HEAD_TOO_LARGE)
            return
        self._in_head = False
        request.method, request.keep_alive = parser.get_method(), parser.should_keep_alive()
        request.http11 = parser.get_http_version() == "1.1"
        if request.target[0] != _SLASH:
            request.target = origin_form(request.target)
        self._requests.append(request)
        if len(self._requests) > MAX_PIPELINED:
            self.transport.pause_reading()
        self._wake()

    def on_body(self, data: bytes) -> None:
        request, self._overhead = self._parsing, 0
        request.body_parts.append(data)
        request.body_size += len(data)
        if len(request.body_parts) > MAX_BODY_PARTS:
            self._reject(400, "bad_request", "The body comes in too many chunks.")
        elif self._wants_body:
            self._wake()
        elif request.body_size > MAX_UNCLAIMED_BYTES:
            self.transport.pause_reading()

    def on_message_complete(self) -> None:
        if self._parser is not None:
            self._parsing.complete = True
            if self._parsing.body_size > MAX_UNCLAIMED_BYTES and len(self._requests) == 1:
                self.transport.resume_reading()  # Or we would not notice the client leaving.
            if self._wants_body:
                self._wake()


class _BodyOnly:
    def __init__(self, connection: ClientConnection) -> None:
        self.on_body, self.on_message_complete = connection.on_body, connection.on_message_complete

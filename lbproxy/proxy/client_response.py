"""The client's side of a request: its answer, its deadline, its errors and its record."""

import asyncio
import logging
import socket
import struct
from collections.abc import Awaitable, Callable
from typing import Self, cast

from aiohttp import HttpVersion11, web

from lbproxy.dispatch.contract import CLIENT_ERRORS, Outcome, RequestRecord
from lbproxy.errors import ProxyError
from lbproxy.proxy import events
from lbproxy.proxy.errors import error_body, error_event, error_headers
from lbproxy.proxy.headers import reply_headers
from lbproxy.proxy.routes import Api
from lbproxy.proxy.server import Farewell
from lbproxy.proxy.upstream_response import Sink, UpstreamResponse, no_answer
from lbproxy.settings import Settings

log = logging.getLogger(__name__)

_SILENCE_CHECKS = 4  # Per keep-alive interval, which spares each event a look at the clock.
_DEADLINE_CHECKS = 50  # At most, in one time limit, while a pause stops the clock.
_EVENT_STREAM = ("Content-Type", "text/event-stream; charset=utf-8")

HeaderList = list[tuple[str, str]]


class ClientResponse(Sink):
    """Whatever ends its `with` block, it leaves a `response` for aiohttp and a complete record."""

    __slots__ = (
        "_answer", "_chunked", "_connection", "_events", "_interruption", "_is_silent", "_loop",
        "_request", "_settings", "_started", "_task", "_timers", "_transport", "begun", "excused",
        "headers", "record", "response",
    )  # fmt: skip
    response: web.StreamResponse

    def __init__(self, request: web.BaseRequest, record: RequestRecord, settings: Settings) -> None:
        self._request, self.record, self._settings = request, record, settings
        self._connection = request.protocol
        self._transport = cast(asyncio.Transport, self._connection.transport)
        self._task = cast(asyncio.Task[None], asyncio.current_task())
        self._loop = self._task.get_loop()
        self._started = self._loop.time()
        self.headers = {"x-request-id": record.request_id}
        """The proxy's own, which go on whatever answer there is."""
        self.begun = False  # A status has been sent, and cannot be taken back.
        self._chunked = self._events = self._is_silent = False
        self.excused: Callable[[float], Awaitable[float]] | None = None
        """Says how much of the last seconds does not count against the deadline."""
        self._answer: UpstreamResponse | None = None
        self._interruption: tuple[int, str, str] | None = None
        self._timers: list[asyncio.Task[None]] = []

    def __enter__(self) -> Self:
        if limit := self._settings.request_timeout:
            self._timers.append(asyncio.create_task(self._enforce(limit)))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        """A cancellation ends here too: in aiohttp's task, its traceback would keep every frame."""
        while self._timers:
            self._timers.pop().cancel()
        record, answer, self._answer = self.record, self._answer, None
        if isinstance(error, ProxyError):
            self._refuse(error)
        elif error and self._interruption:
            self._task.uncancel()
            self._refuse(ProxyError(*self._interruption))
        elif isinstance(error, (asyncio.CancelledError, ConnectionError)):
            record.error, self.response = "client_left", web.Response()
            self._connection.force_close()
        elif error:
            log.error("Request %s failed in the proxy", record.request_id, exc_info=error)
            self._refuse(ProxyError(500, "internal_error", "The proxy failed."))
        if error:
            error.__traceback__ = None
        if answer:
            record.events += answer.pieces + answer.surplus
            record.usage = answer.lease.usage
        record.duration = self._loop.time() - self._started
        return True

    @property
    def chunked(self) -> bool:
        return self._chunked

    def interrupt(self, status: int, code: str, message: str) -> None:
        """End the request with this error, whatever it is waiting for."""
        if self._interruption is None:
            self._interruption = (status, code, message)
            self._task.cancel()

    def keep_alive(self) -> None:
        """From now on, send a comment whenever nothing else has been sent for a while."""
        if silence := self._settings.stream_keepalive:
            self._timers.append(asyncio.create_task(self._fill_silences(silence)))

    def whole(self, status: int, headers: HeaderList, body: bytes) -> None:
        kind = web.Response if self._request.content.is_eof() else Farewell
        self.response = kind(status=status, headers=self._head(status, headers), body=body)

    async def pass_on(self, answer: UpstreamResponse, through: Sink) -> None:
        """Send an answer as far as it is sound. Raises `ProxyError` if none of it can go."""
        record, self._answer = self.record, answer
        if answer.verdict is Outcome.SERVED:
            if answer.streamed:
                record.ttft = self._loop.time() - self._started
            if answer.call.route.api is Api.RESPONSES:
                record.stored_id = events.response_id(b"".join(answer.held))
        if self.begun and not answer.is_events:  # A keep-alive has promised a stream.
            message = events.error_message(b"".join(answer.held))
            status = answer.status if answer.status >= 400 else 502
            raise ProxyError(status, "backend_error", message or "The backend sent no stream.")
        if answer.ended and not answer.is_events:
            self.whole(answer.status, reply_headers(answer.headers), body := await answer.read())
            if answer.verdict is Outcome.ABORTED:  # It has the tokens up to then.
                answer.lease.usage = events.usage(body)
            return
        length = None if answer.is_events else answer.fields.get(b"content-length")
        await self._begin(answer.status, reply_headers(answer.headers), answer.is_events, length)
        await answer.relay(through)

    async def go_on(self, answer: UpstreamResponse, through: Sink) -> None:
        """Send the continuation of the answer that was cut."""
        assert self._answer is not None
        self.record.events += self._answer.pieces + self._answer.surplus
        self._answer = answer
        await answer.relay(through)

    def conclude(self, answer: UpstreamResponse, through: Sink, asked_for: bool = False) -> None:
        """End as the answer did: with its own error or abort, or visibly cut."""
        # On `/v1/messages` an abort's only sign is a null `stop_reason`, which clients overlook.
        is_subtle = answer.flaw is Outcome.ABORTED and answer.call.route.api is Api.MESSAGES
        if is_subtle and not asked_for:
            raise ProxyError(502, "backend_error", "The backend aborted the answer.")
        if answer.flaw:
            self.record.error = None if answer.verdict in CLIENT_ERRORS else "backend_error"
            through.write(b"".join(answer.held))
        if answer.failure:
            raise no_answer(answer.failure)

    async def pass_comments(self, answer: UpstreamResponse, comments: bytes) -> None:
        await self._begin(200, reply_headers(answer.headers), True)
        if self.write(comments):
            await self.drain()

    def write(self, data: bytes) -> bool:
        if not data:
            return False
        return self.write_chunk(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def write_chunk(self, chunk: bytes) -> bool:
        """Straight to the transport, between aiohttp's head and its last chunk."""
        if self._transport.is_closing():
            return False
        self._transport.write(chunk)
        self._is_silent = False
        return self._connection.writing_paused

    async def drain(self) -> None:
        await self._request.writer.drain()

    async def _begin(
        self, status: int, headers: HeaderList, is_events: bool, length: bytes | None = None
    ) -> None:
        if self.begun:
            return
        self._events, self.begun = is_events, True
        self._chunked = length is None and self._request.version == HttpVersion11
        headers.append(
            ("Content-Length", length.decode()) if length else ("x-accel-buffering", "no")
        )
        self.response = web.StreamResponse(status=status, headers=self._head(status, headers))
        if not (length or self._chunked):
            self.response.force_close()  # For HTTP/1.0, the close marks the end.
        await self.response.prepare(self._request)

    def _head(self, status: int, headers: HeaderList) -> HeaderList:
        record = self.record
        record.status = status
        if self._settings.cors_origins:
            headers = [header for header in headers if not header[0].startswith("access-control-")]
        if record.backend and record.reason and not self._settings.hide_placement:
            headers += (("x-lbproxy-backend", record.backend), ("x-lbproxy-reason", record.reason))
            if record.prefill_backend:
                headers.append(("x-lbproxy-prefill-backend", record.prefill_backend))
        return [*headers, *self.headers.items()]

    def _refuse(self, refusal: ProxyError) -> None:
        """Answer with an error, or cut an answer that has begun so that it cannot pass as whole."""
        self.record.error, path = refusal.code, self._request.rel_url.raw_path
        if not self.begun:
            self.headers = error_headers(refusal) | self.headers
            self.whole(refusal.status, [], error_body(refusal, path))
            return
        if self._events:
            self.write(error_event(refusal, path))
        elif self._request.version != HttpVersion11 and not self._transport.is_closing():
            # With no framing and no events, only a reset tells this from the end.
            sock = self._transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._connection.force_close()  # Flushes, and leaves out the last chunk.

    async def _enforce(self, limit: float) -> None:
        left = limit
        while left > 0:
            await asyncio.sleep(max(left, limit / _DEADLINE_CHECKS))
            spent = self._loop.time() - self._started
            left = limit - spent + (await self.excused(spent) if self.excused else 0)
        self.interrupt(504, "request_timeout", "The request took longer than the proxy allows.")

    async def _fill_silences(self, silence: float) -> None:
        quiet_checks = 0
        while self._connection.connected and (self._events or not self.begun):
            if quiet_checks == _SILENCE_CHECKS:
                await self._begin(200, [_EVENT_STREAM], True)
                self.write(b": keep-alive\n\n")
                quiet_checks = 0
            self._is_silent = True
            await asyncio.sleep(silence / _SILENCE_CHECKS)
            quiet_checks = quiet_checks + 1 if self._is_silent else 0

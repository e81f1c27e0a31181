"""Writes the answer to a client."""

import asyncio
import re
import socket
import struct
from email.utils import formatdate
from http import HTTPStatus

from lbproxy.core.contract import Record
from lbproxy.proxy.errors import error_body, error_event, error_headers
from lbproxy.proxy.request import Request
from lbproxy.routing.refusal import Refusal

_SILENCE_CHECKS = 4  # Per keep-alive interval, which spares each event a look at the clock.
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_CORS_LINE = re.compile(rb"(?m)^access-control-.*\n")
_EVENT_STREAM = b"content-type: text/event-stream; charset=utf-8\r\n"


class Reply:
    __slots__ = (
        "_client", "_events", "_is_silent", "_request", "_transport", "begun", "chunked", "cors",
        "placement", "record", "started",
    )  # fmt: skip

    def __init__(self, request: Request, record: Record, now: float) -> None:
        self._request, self._transport, self.record = request, request.client.transport, record
        self._client, self.started, self._is_silent = request.client, now, True
        self.placement = b""
        self.cors = b""  # If set, these lines replace the backend's word on origins.
        self.begun = False  # A status has been sent, and cannot be taken back.
        self.chunked = self._events = False

    def whole(self, status: int, lines: bytes, body: bytes) -> None:
        if status not in (204, 304):
            lines += b"content-length: %d\r\n" % len(body)
        head, body = self._head(status, lines), b"" if self._request.method == b"HEAD" else body
        if self._request.keep_alive:
            self._client.outbox.post(self._transport, head, body)
        else:
            self.send(head + body)

    def own(self, status: int, headers: dict[str, str], body: bytes) -> None:
        """A whole answer that comes from no backend."""
        fields = (*headers.items(), ("date", formatdate(usegmt=True)))
        self.whole(status, "".join(f"{name}: {value}\r\n" for name, value in fields).encode(), body)

    def begin(self, status: int, lines: bytes, length: bytes | None, *, events: bool) -> None:
        if self.begun:
            return
        self._events = events
        if length is not None and not events:  # To events, comments and an error may be added.
            lines += b"content-length: %b\r\n" % length
        elif self._request.http11:
            self.chunked = True
            lines += b"x-accel-buffering: no\r\ntransfer-encoding: chunked\r\n"
        else:
            self._request.keep_alive = False  # For HTTP/1.0, the close marks the end.
            lines += b"x-accel-buffering: no\r\n"
        self.send(self._head(status, lines))

    def write(self, data: bytes) -> bool:
        return self.send(b"%x\r\n%b\r\n" % (len(data), data) if self.chunked else data)

    def send(self, framed: bytes) -> bool:
        """Return True if the client has fallen behind, and should be waited for."""
        if self._transport.is_closing():
            return False
        self._transport.write(framed)
        self._is_silent = False
        return self._client.backed_up

    async def drain(self) -> None:
        await self._client.drain()

    def end(self) -> None:
        if self.chunked:
            self.send(b"0\r\n\r\n")

    async def keep_alive(self, silence: float) -> None:
        """Until cancelled, send a comment whenever nothing has been sent for that long."""
        quiet_checks = 0
        while self._events or not self.begun:
            if quiet_checks == _SILENCE_CHECKS:
                self.begin(200, _EVENT_STREAM, None, events=True)
                self.write(b": keep-alive\n\n")
                quiet_checks = 0
            self._is_silent = True
            await asyncio.sleep(silence / _SILENCE_CHECKS)
            quiet_checks = quiet_checks + 1 if self._is_silent else 0

    def refuse(self, refusal: Refusal) -> None:
        """Answer with an error, or cut an answer that has begun so that it cannot pass as whole."""
        self.record.error, path = refusal.code, self._request.path
        if not self.begun:
            self.own(refusal.status, error_headers(refusal), error_body(refusal, path))
            return
        if self._events:
            self.write(error_event(refusal, path))
        elif not (self._request.http11 or self._transport.is_closing()):
            # With no framing and no events, only a reset tells this from the end.
            sock = self._transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._transport.close()  # Flushes, and leaves out the last chunk.

    def _head(self, status: int, lines: bytes) -> bytes:
        request, record = self._request, self.record
        self.begun, record.status = True, status
        if self.cors:
            lines = _CORS_LINE.sub(b"", lines)
        if not (request.keep_alive and request.complete):
            request.keep_alive = False
            lines += b"connection: close\r\n"
        elif not request.http11:
            lines += b"connection: keep-alive\r\n"
        return b"HTTP/1.%d %d %b\r\n%b%b%bx-request-id: %b\r\n\r\n" % (
            request.http11,
            status,
            _PHRASES.get(status, b""),
            lines,
            self.cors,
            self.placement,
            record.request_id.encode(),
        )

"""One connection to a backend.

After `send`, the listener hears `on_head`, any number of `on_data`, then `on_end`; or, at any
point, `on_break`. It hears nothing after either of those two, or after `abort`.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from lbproxy.upstream.outbox import Outbox

MAX_HEAD_BYTES = 64 << 10

_MAX_SHORTCUT_BYTES = 4096  # Bounds the table below. A token's event is a few hundred bytes.
# A chunk's size line, by the length of the whole chunk.
_SIZE_LINES = {len(b"%x" % n) + n + 4: b"%x\r\n" % n for n in range(1, _MAX_SHORTCUT_BYTES)}

Headers = list[tuple[bytes, bytes]]


class Listener(Protocol):
    """Receives one response."""

    def on_head(self, status: int, headers: Headers, fields: dict[bytes, bytes]) -> None:
        """Names are in lower case. `fields` has each name's last value."""

    def on_data(self, data: bytes) -> None: ...

    def on_end(self) -> None: ...

    def on_break(self, stale: bool) -> None:
        """`stale`: a reused connection closed unanswered, so the server may have timed it out."""


class Connection(asyncio.Protocol):
    """Sends one request at a time, and calls `on_idle` when it can take the next."""

    __slots__ = (
        "_answered", "_between_chunks", "_bodiless", "_framed", "_head_bytes", "_headers",
        "_listener", "_on_idle", "_outbox", "_parser", "_reused", "idle_since", "shortcut",
        "transport",
    )  # fmt: skip

    def __init__(self, on_idle: Callable[["Connection"], None], outbox: Outbox) -> None:
        self.idle_since = 0.0
        self._on_idle, self._outbox = on_idle, outbox
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._headers: Headers | None = None  # None outside a head; trailers are dropped.
        self._head_bytes = 0
        self.shortcut: Callable[[bytes], bool] | None = None
        """A fast path, called with each read that is exactly one HTTP chunk, size line included.

        Most reads of a stream are. If it returns True, the parser and `on_data` never see the read.
        """
        self._between_chunks = self._reused = self._answered = self._bodiless = self._framed = False

    @property
    def framed(self) -> bool:
        """False if only the close marks this reply's end, so that a cut looks the same."""
        return self._framed

    def send(self, head: bytes, body: bytes | bytearray, listener: Listener) -> None:
        self._listener, self._answered, self._framed = listener, False, True
        self._bodiless = head.startswith(b"HEAD ")
        self._outbox.post(self.transport, head, body)

    def abort(self) -> None:
        """Close at once; this is what stops vLLM's generation."""
        self._listener = self.shortcut = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._between_chunks and self.shortcut:
            line = _SIZE_LINES.get(len(data))
            if line and data.startswith(line) and self.shortcut(data):
                return
        assert self._parser is not None
        self._between_chunks = False
        try:
            self._parser.feed_data(data)
            self._between_chunks &= data.endswith(b"\r\n")  # Else a size line has begun.
        except httptools.HttpParserCallbackError:
            self._break()
            raise  # Our own fault: let the event loop log it.
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._answered = True
            self._break()
        if self._headers is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._break()

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None  # It refers back to us; without the cycle we are freed at once.
        if self._listener and not self._framed and exc is None:
            listener, self._listener = self._listener, None
            listener.on_end()
        else:
            self._break()

    def _break(self) -> None:
        listener = self._listener
        self.abort()
        if listener:
            listener.on_break(self._reused and not self._answered)

    # httptools calls the methods below.

    def on_message_begin(self) -> None:
        if self._listener is None:
            self.abort()  # A response without a request would pass for the next request's.
        self._answered, self._headers, self._head_bytes = True, [], 0

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._headers is not None:
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None and self._headers is not None
        headers, self._headers = self._headers, None
        status = self._parser.get_status_code()
        if status < 200 or self._listener is None:
            return
        fields = dict(headers)
        self._framed = (
            b"content-length" in fields
            or b"chunked" in fields.get(b"transfer-encoding", b"").lower()
            or status in (204, 304)
        )
        self._listener.on_head(status, headers, fields)
        if self._bodiless and (listener := self._listener):
            self.abort()  # The parser cannot be told that no body follows.
            listener.on_end()

    def on_chunk_header(self) -> None:
        self._between_chunks = False

    def on_chunk_complete(self) -> None:
        self._between_chunks = True

    def on_body(self, data: bytes) -> None:
        if self._listener is not None:
            self._listener.on_data(data)

    def on_message_complete(self) -> None:
        assert self._parser is not None
        listener, self._between_chunks = self._listener, False
        if listener is None or self._parser.get_status_code() < 200:
            return
        # A reply that came before the request was sent whole leaves the connection out of step.
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self._listener, self.shortcut, self._reused = None, None, True
            self.transport.resume_reading()
            self._on_idle(self)
        else:
            self.abort()
        listener.on_end()

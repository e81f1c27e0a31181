"""One attempt on one backend.

The answer is *held* until it is known to be worth passing on: a stream until its first output, a
small body until its end. Up to then the request can still move. After that the answer *flows*:
the connection's callbacks write it to the client, and the handler sleeps unless the client falls
behind. A stream is passed on in whole events, so that an error event can follow at any point.
"""

import asyncio

from lbproxy.core.contract import Outcome
from lbproxy.proxy import events
from lbproxy.proxy.events import Opening
from lbproxy.proxy.headers import reply_lines
from lbproxy.proxy.reply import Reply
from lbproxy.upstream.connection import Connection, Headers
from lbproxy.upstream.pool import Exhausted, Origin, Unreachable

MAX_HELD_BYTES = 1 << 20
MAX_EVENT_BYTES = 64 << 20
_ERROR_TAIL_SECONDS = 0.5  # How long the rest of a stream that opens with an error may take.
_ROLE_SECONDS = 0.05  # How long an empty first chunk waits for the one that tells more.
_COLON = ord(":")


class Exchange:
    __slots__ = (
        "_before", "_change", "_connection", "_failure", "_fields", "_headers", "_held_bytes",
        "_last", "_loop", "_partial", "_reply", "_role_timer", "_stale", "_unhurried", "backend",
        "ended", "flowing", "held", "is_events", "paused", "pieces", "pieces_seen", "since",
        "status", "streamed", "verdict",
    )  # fmt: skip
    _headers: Headers
    _fields: dict[bytes, bytes]

    def __init__(
        self, reply: Reply, backend: str, streamed: bool, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.backend, self.streamed, self.status = backend, streamed, 0
        self.held: list[bytes] = []
        self.verdict: Outcome | None = None
        self.is_events = self.flowing = self.paused = self.ended = False
        self.pieces = self.pieces_seen = 0  # Writes of output; and their count at the last sweep.
        self._reply, self._loop = reply, loop
        self.since = self._loop.time()
        self._connection: Connection | None = None
        self._change: asyncio.Future[None] | None = None
        self._failure: Outcome | None = None
        self._role_timer: asyncio.TimerHandle | None = None
        self._partial: bytearray | None = None
        self._before = self._last = b""
        self._held_bytes = 0
        self._stale = self._unhurried = False

    async def start(self, origin: Origin, head: bytes, body: bytes) -> Outcome:
        """Send the request and judge the start of its answer, which is left in `held`."""
        connection = origin.reuse()
        while True:
            try:
                self._connection = connection or await origin.connect()
            except Unreachable:
                return Outcome.UNREACHABLE
            except Exhausted:
                return Outcome.EXHAUSTED
            self._connection.send(head, body, self)
            while self.verdict is None and self._failure is None:
                await self._changed()
            if not self._stale:
                break
            connection, self._failure, self._stale = None, None, False
        if self.is_events and self.verdict not in (None, Outcome.SERVED, Outcome.PASSED):
            timer = self._loop.call_later(_ERROR_TAIL_SECONDS, self.fail, Outcome.DROPPED)
            while self._connection:
                await self._changed()
            timer.cancel()
        elif self._failure and not self.is_events:
            self.verdict = None  # Nothing has reached the client, and half a body is of no use.
        return self.verdict or self._failure or Outcome.DROPPED

    async def flow(self) -> Outcome | None:
        """Relay the rest of the answer. Return the failure that cut it, if one did."""
        length = self._fields.get(b"content-length")
        self._reply.begin(self.status, self.header_lines(), length, events=self.is_events)
        self.flowing, held, self.held = True, self.held, []
        if held:
            self._write(b"".join(held))
        del held, self._headers, self._fields  # Thousands of open streams would each keep them.
        if self._connection and self.is_events and self._reply.chunked:
            self._connection.shortcut = self._pass_chunk
        while self._connection:
            if not self.paused:
                await self._changed()
                continue
            await self._reply.drain()
            self.paused, self.since = False, self._loop.time()
            if self._connection:
                self._connection.transport.resume_reading()
        return self._failure

    def header_lines(self) -> bytes:
        return reply_lines(self._headers, self._fields.get(b"connection"))

    def tail(self) -> bytes:
        """The last two writes, where the usage or a final error is."""
        return self._before + self._last

    def fail(self, failure: Outcome) -> None:
        if self._connection:
            self.close()
            self._failure = failure
            self._wake()

    def close(self) -> None:
        if self._connection:
            self._connection.abort()
            self._connection = None

    def on_head(self, status: int, headers: Headers, fields: dict[bytes, bytes]) -> None:
        self.status, self._headers, self._fields = status, headers, fields
        kind = fields.get(b"content-type", b"").lower()
        encoded = fields.get(b"content-encoding", b"identity") != b"identity"
        self.is_events = status == 200 and kind.startswith(b"text/event-stream") and not encoded
        self.streamed |= self.is_events
        self._unhurried = (
            status != 200 or b"content-length" in fields or kind.startswith(b"application/json")
        )

    def on_data(self, data: bytes) -> None:
        if self.is_events and (self._partial or not data.endswith(b"\n\n")):
            data = self._whole_events(data)
            if not data:
                return
        if self.flowing:
            self._write(data)
        elif self.is_events and self.verdict is None:
            self._judge_events(data)
        else:
            self.held.append(data)
            self._held_bytes += len(data)
            if self.verdict is None and (self._held_bytes > MAX_HELD_BYTES or not self._unhurried):
                self._decide(Outcome.SERVED if self.status < 300 else Outcome.PASSED)

    def on_end(self) -> None:
        assert self._connection is not None
        framed, self._connection = self._connection.framed, None
        self._accept_role()
        rest, self._partial = bytes(self._partial or b""), None
        if not self.is_events:
            self.ended = True
            self.verdict = self.verdict or events.judge_whole(self.status, b"".join(self.held))
        elif self.verdict is None:
            self._failure = Outcome.DROPPED
        elif framed or events.is_finished(b"".join([self.tail(), *self.held, rest])):
            self.ended = True
            if rest:
                (self._write if self.flowing else self.held.append)(rest)
        else:
            self._failure = Outcome.DROPPED
        self._wake()

    def on_break(self, stale: bool) -> None:
        self._connection, self._failure, self._stale = None, Outcome.DROPPED, stale
        self._accept_role()
        self._wake()

    def _write(self, data: bytes) -> None:
        if data[0] != _COLON or b"\ndata" in data:  # A keep-alive comment is no sign of life.
            self.pieces += 1
            self._before, self._last = self._last, data
        if self._reply.write(data):
            self._pause()

    def _pass_chunk(self, chunk: bytes, start: int) -> bool:
        """`on_data` and `_write` for the usual event, whose framing can stay as it came."""
        if chunk[start] == _COLON or self._partial or not chunk.endswith(b"\n\n\r\n"):
            return False
        self.pieces += 1
        self._before, self._last = self._last, chunk
        if self._reply.send(chunk):
            self._pause()
        return True

    def _pause(self) -> None:
        if self._connection and not self.paused:
            self._connection.transport.pause_reading()
            self.paused = True
            self._wake()

    def _whole_events(self, data: bytes) -> bytes:
        if self._partial is None:
            self._partial = bytearray()
        partial = self._partial
        partial += data
        end = events.last_boundary(partial, len(partial) - len(data))
        whole = bytes(partial[:end])
        del partial[:end]
        if len(partial) > MAX_EVENT_BYTES:
            self.fail(Outcome.DROPPED)
        return whole

    def _judge_events(self, data: bytes) -> None:
        while data:
            event = events.first_event(data)
            kind = events.classify(event)
            if isinstance(kind, Outcome):
                self.held.append(data)
                self._decide(kind)
                return
            data = data[len(event) :]
            if kind is Opening.COMMENT:
                self._reply.begin(200, self.header_lines(), None, events=True)
                self._reply.write(event)
            else:
                self.held.append(event)
                if kind is Opening.ROLE and self._role_timer is None:
                    self._role_timer = self._loop.call_later(_ROLE_SECONDS, self._accept_role)

    def _accept_role(self) -> None:
        if self._role_timer and self.verdict is None:
            self._decide(Outcome.SERVED)

    def _decide(self, verdict: Outcome) -> None:
        self.verdict = verdict
        if self._role_timer:
            self._role_timer.cancel()
            self._role_timer = None
        self._wake()

    def _changed(self) -> asyncio.Future[None]:
        self._change = self._loop.create_future()
        return self._change

    def _wake(self) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)

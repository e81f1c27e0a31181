"""One backend's output. It knows no client.

An answer is *held* until it is known to be worth passing on: a stream until its first output, a
small body until its end. Up to then the request can still move. After that it is read whole, or
it *flows*: the connection's callbacks write it to a sink, and the handler sleeps unless the sink
falls behind. A stream flows in whole events, so that an error event can follow at any point.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Self

from lbproxy.dispatch.contract import Lease, Outcome
from lbproxy.errors import ProxyError
from lbproxy.proxy import events
from lbproxy.proxy.events import Event
from lbproxy.proxy.routes import Api
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.resume.tape import Backlog, Tape
from lbproxy.upstream.connection import Connection, Headers
from lbproxy.upstream.pool import Exhausted, Origin, Overrun, Unreachable

MAX_HELD_BYTES = 1 << 20
_ERROR_TAIL_SECONDS = 0.5  # How long the rest of a stream may take after an error.
_OPENING_SECONDS = 0.05  # How long an empty first chunk waits for the one that tells more.
_STALE_SECONDS = 0.25  # A connection that had idled out closes within a round trip.
_FAILURES = {
    Unreachable: Outcome.UNREACHABLE,
    Overrun: Outcome.OVERRUN,
    Exhausted: Outcome.EXHAUSTED,
    TimeoutError: Outcome.STALLED,
}
_COLON = ord(":")

OnComment = Callable[["UpstreamResponse", bytes], Awaitable[None]]


class Sink(ABC):
    """Both ways of writing return True if the sink has fallen behind, and should be drained."""

    __slots__ = ()

    @property
    def chunked(self) -> bool:
        """Whether it wants `write_chunk`, for data that is framed already."""
        return False

    @abstractmethod
    def write(self, data: bytes) -> bool: ...

    def write_chunk(self, chunk: bytes) -> bool:
        return self.write(chunk[chunk.index(b"\n") + 1 : -2])

    @abstractmethod
    async def drain(self) -> None: ...


class UpstreamResponse:
    """Leaving its `with` block ends the backend's work, and leaves the outcome in the lease."""

    __slots__ = (
        "_backlog", "_before", "_blank", "_change", "_connection", "_framer", "_held_bytes",
        "_last", "_loop", "_open", "_origin", "_sink", "_stale", "_timer", "_unhurried", "_usual",
        "backend", "call", "comments", "ended", "failure", "fields", "finished", "flaw", "headers",
        "held", "is_events", "lease", "paused", "pieces", "pieces_seen", "seen_at", "since",
        "status", "streamed", "surplus", "tape", "verdict",
    )  # fmt: skip
    headers: Headers
    fields: dict[bytes, bytes]
    tape: Tape

    def __init__(
        self,
        lease: Lease,
        call: UpstreamRequest,
        origin: Origin,
        open_answers: set["UpstreamResponse"],
    ) -> None:
        self.lease, self.call, self._origin, self._open = lease, call, origin, open_answers
        self.backend, self._loop = origin.name, origin.loop
        self.status, self.streamed, self.since = 0, call.needs.prompt.stream, self._loop.time()
        self.held: list[bytes] = []
        self.comments: list[bytes] = []
        self.verdict: Outcome | None = None  # On the start of the answer.
        self.failure: Outcome | None = None  # Why it stopped short.
        self.flaw: Outcome | None = None  # An error or an abort that came after output.
        self.is_events = self.paused = self.finished = self.ended = False
        self.pieces = self.pieces_seen = 0  # Writes of output; and their count at the last sweep.
        self.surplus = 0  # Tokens beyond those: they shared a write, or came before a pause.
        self._connection: Connection | None = None
        self._sink: Sink | None = None
        self._backlog: Backlog | None = None
        self._change: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._framer: events.Framer | None = None
        self._before = self._last = b""
        self._held_bytes = 0
        self._blank = -1  # The count of tokens that stands for none, if the role went out alone.
        self._stale = self._unhurried = False

    def __enter__(self) -> Self:
        self._open.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.remove(self)
        self._close()
        if self._backlog:
            self._backlog.flush_soon()
        lease, self._sink = self.lease, None
        if lease.outcome is Outcome.SERVED or lease.outcome is Outcome.PASSED:
            if self.failure or self.flaw in (Outcome.ERROR, Outcome.UNCLEAR, Outcome.BUSY):
                lease.outcome = Outcome.CUT
            elif self.flaw is Outcome.ABORTED:
                lease.outcome = Outcome.HALTED
            elif self.flaw or not self.ended:
                lease.outcome = Outcome.PASSED if self.ended else Outcome.LEFT
            lease.usage = events.usage(self._before + self._last)

    @property
    def flowing(self) -> bool:
        return self._sink is not None

    async def start(self, on_comment: OnComment | None) -> None:
        """Send the call, and judge the start of its answer, which is left in `held`."""
        lease, origin = self.lease, self._origin
        # An idle one may have been closed, and a handle cannot be sent again.
        connection = None if self.call.transfer else origin.reuse()
        while True:
            try:
                self._connection = connection or await origin.connect()
            except (Unreachable, Exhausted) as error:
                lease.outcome = failure_of(error)
                if self._stale and lease.outcome is Outcome.UNREACHABLE:
                    lease.outcome = Outcome.DROPPED  # This very call may have killed the server.
                return
            self._stale = False
            self._connection.send(*self.call.wire(origin), self)
            while self.comments or (self.verdict is None and self.failure is None):
                if not self.comments:
                    await self._changed()
                    continue
                comments, self.comments = b"".join(self.comments), []
                if on_comment:
                    await on_comment(self, comments)
                self._held_bytes -= len(comments)
            if not self._stale:
                break
            connection = self.failure = None
        if self.failure and not self.is_events:
            self.verdict = None  # Nothing has reached the client, and half a body is no use.
        elif self.verdict not in (None, Outcome.SERVED, Outcome.PASSED):
            await self._await_end()
        lease.outcome = self.verdict or self.failure or Outcome.DROPPED
        if self.streamed and lease.outcome is Outcome.SERVED:
            lease.first_token()

    async def read(self) -> bytes:
        """The whole body. Raises `ProxyError` if it is cut, or longer than one event may be."""
        if self._connection:
            self._held_bytes -= events.MAX_EVENT_BYTES
            self._resume()
            while self._connection and not self.paused:
                await self._changed()
        if not self.ended:
            raise no_answer(self.failure or Outcome.DROPPED)
        self._last = b"".join(self.held)
        return self._last

    def record_on(self, tape: Tape) -> None:
        """All that `relay` writes."""
        self.tape, self._backlog = tape, tape.backlog

    async def relay(self, sink: Sink) -> None:
        """Write the answer until it ends or fails. A `flaw` and what follows it stay in `held`."""
        self.since = self.seen_at = self._loop.time()
        self._sink, self._usual = sink, events.USUAL_MARKS[self.call.route.api]
        opening, self.held = b"".join(self.held), []
        self._pass(opening)
        del opening, self.headers, self.fields  # Thousands of open streams would each keep them.
        if self._connection and self.is_events and sink.chunked and not self.flaw:
            self._connection.shortcut = self._pass_chunk
        while self._connection and not self.held:
            if self.paused:
                await sink.drain()
                self._resume()
            else:
                await self._changed()
        await self._await_end()
        if self.is_events and not (self.finished or self.flaw or self.failure):
            self.failure = Outcome.DROPPED

    def fail(self, failure: Outcome) -> None:
        if self._connection:
            self._close()
            self.failure = failure
            self._wake()

    def leave(self) -> None:
        """Stop reading an answer that has done nothing wrong."""
        self._close()
        self.finished = True
        self._wake()

    # The connection calls these four.

    def on_head(self, status: int, headers: Headers, fields: dict[bytes, bytes]) -> None:
        self.status, self.headers, self.fields = status, headers, fields
        kind = fields.get(b"content-type", b"").lower()
        encoded = fields.get(b"content-encoding", b"identity") != b"identity"
        self.is_events = status == 200 and kind.startswith(b"text/event-stream") and not encoded
        self.streamed |= self.is_events
        self._unhurried = (
            status != 200 or b"content-length" in fields or kind.startswith(b"application/json")
        )

    def on_data(self, data: bytes) -> None:
        if self.is_events and (self._framer or not data.endswith(b"\n\n")):
            data = self._whole_events(data)
            if not data:
                return
        if self._sink and not self.held:
            self._pass(data)
            return
        self._held_bytes += len(data)
        if self.is_events and self.verdict is None:
            self._judge_opening(data)
        else:
            self.held.append(data)
        if self._held_bytes > MAX_HELD_BYTES:
            self._pause()
        if self.verdict is None and (self.paused or not (self.is_events or self._unhurried)):
            self._decide(Outcome.SERVED if self.status < 300 else Outcome.PASSED)

    def on_end(self) -> None:
        assert self._connection is not None
        framed, self._connection = self._connection.framed, None
        self.finished |= framed and self.call.route.api is Api.OTHER  # It may have no last event.
        self._accept_opening()
        if not self.is_events:
            self.verdict = self.verdict or events.judge_whole(
                self.status, b"".join(self.held), self.call.route.api
            )
        elif self.verdict is None:
            self.failure = Outcome.DROPPED
        elif self._framer:
            self._take_unterminated(bytes(self._framer))
        self.ended = not self.failure
        self._wake()

    def on_break(self, stale: bool) -> None:
        self._connection, self.failure, self._stale = None, Outcome.DROPPED, stale
        self._stale &= self._loop.time() - self.since < _STALE_SECONDS
        self._accept_opening()
        self._wake()

    def _judge_opening(self, data: bytes) -> None:
        for start, event in events.split(data):
            kind = events.classify(event)
            if kind is Event.COMMENT:
                self.comments.append(event)
                self._wake()
            elif kind is Event.PREAMBLE or kind is Event.OPENING:
                self.held.append(event)
                if kind is Event.OPENING and self._timer is None:
                    self._timer = self._loop.call_later(_OPENING_SECONDS, self._accept_opening)
            else:
                self.held.append(data[start:])
                kind = Outcome.ABORTED if kind is Event.DONE else kind
                self._decide(kind if isinstance(kind, Outcome) else Outcome.SERVED)
                return

    def _take_unterminated(self, rest: bytes) -> None:
        """Half an event would spoil whatever follows it, so it goes on only as a stream's end."""
        if self.finished or events.classify(rest) in (Event.FINISH, Event.DONE):
            (self._pass if self._sink and not self.held else self.held.append)(rest)

    def _pass(self, data: bytes) -> None:
        assert self._sink is not None
        tokens = data.count(self._usual) if self.is_events else 1
        if self.is_events and tokens != data.count(b"data:"):
            data, tokens = self._up_to_flaw(data)
        if not data:
            return
        if data[0] != _COLON or b"\ndata" in data:  # A comment is no sign of life.
            self.pieces += 1
            self.surplus += tokens - 1
            self._before, self._last = self._last, data
        if self._backlog:
            self._backlog.add(self, data)
        if self._sink.write(data):
            self._pause()

    def _pass_chunk(self, chunk: bytes) -> bool:
        """`on_data` and `_pass` for one usual event, whose framing can stay as it came."""
        size = len(chunk)
        # On bytes, `in` first raises and catches an error, which takes longer than the search.
        if chunk.rfind(self._usual) < 0 or chunk.find(b"\n\n") != size - 4 or self._framer:
            return False
        self.pieces += 1
        self._last = chunk
        if (backlog := self._backlog) is not None:  # `Backlog.add` inline, by size alone.
            backlog.sources.append(self)
            backlog.pieces.append(chunk)
            backlog.room -= size
            if backlog.room < 0:
                backlog.flush()
        if self._sink.write_chunk(chunk):  # type: ignore[union-attr]
            self._pause()
        return True

    def _up_to_flaw(self, data: bytes) -> tuple[bytes, int]:
        """Also count the events that stand for a token."""
        tokens, kinds = 0, events.TOKEN_KINDS[self.call.route.api]
        for start, event in events.split(data):
            kind = events.classify(event)
            tokens += self._usual in event or kind in kinds
            if kind is Event.DONE and self.pieces + self.surplus + tokens == self._blank:
                kind = kind if self.finished else Outcome.UNCLEAR  # An abort before any token.
            self.finished |= kind is Event.FINISH or kind is Event.DONE
            if isinstance(kind, Outcome):
                self.flaw = kind
                if self._connection:
                    self._connection.shortcut = None
                if self.call.route.api is not Api.OTHER:  # Elsewhere, an error need not be the end.
                    self.held.append(data[start:])
                    self._wake()
                    return data[:start], tokens
        return data, tokens

    def _whole_events(self, data: bytes) -> bytes:
        if self._framer is None:
            self._framer = events.Framer()
        before = len(self._framer)
        whole = self._framer.feed(data)
        fits = self.call.body.charge(len(self._framer) - before)
        if not fits or len(self._framer) > events.MAX_EVENT_BYTES:
            self.fail(Outcome.DROPPED)
        return whole

    async def _await_end(self) -> None:
        if self._connection:
            self._timer = self._loop.call_later(_ERROR_TAIL_SECONDS, self.fail, Outcome.DROPPED)
        while self._connection:
            await self._changed()

    def _accept_opening(self) -> None:
        if self._timer and self.verdict is None:
            self._blank = b"".join(self.held).count(events.USUAL_MARKS[self.call.route.api])
            self._decide(Outcome.SERVED)

    def _decide(self, verdict: Outcome) -> None:
        self.verdict = verdict
        self._wake()

    def _pause(self) -> None:
        if self._connection and not self.paused:
            self._connection.transport.pause_reading()
            self.paused = True
            self._wake()

    def _resume(self) -> None:
        self.paused, self.since = False, self._loop.time()
        self.surplus, self.pieces = self.surplus + max(0, self.pieces - 1), min(1, self.pieces)
        if self._connection:
            self._connection.transport.resume_reading()

    def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._connection:
            self._connection.abort()
        self._timer = self._connection = None

    def _changed(self) -> asyncio.Future[None]:
        self._change = self._loop.create_future()
        return self._change

    def _wake(self) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)


def failure_of(error: OSError) -> Outcome:
    return _FAILURES.get(type(error), Outcome.DROPPED)


def no_answer(failure: Outcome) -> ProxyError:
    if failure is Outcome.STALLED:
        return ProxyError(504, "backend_stalled", "The backend stopped producing tokens.")
    return ProxyError(502, "backend_lost", "The connection to the backend was lost.")

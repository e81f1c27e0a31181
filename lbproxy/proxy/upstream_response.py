"""Sends one request to one backend, and feeds the answer's bytes to its parser."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol, Self

from lbproxy.dispatch.contract import Lease
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.upstream.connection import Connection, Headers
from lbproxy.upstream.pool import Exhausted, Origin, Overrun, Unreachable
from lbproxy.vllm.api import Event
from lbproxy.vllm.body_parser import BodyParser
from lbproxy.vllm.stream_parser import State, StreamParser

MAX_WAITING_BYTES = 1 << 20  # After this much without a verdict, most answers are passed on.
MAX_WITHHELD_BYTES = 64 << 20  # Of an event that is not yet whole, or after a whole tool call.
_READ_AHEAD_BYTES = 64 << 10
_TAIL_SECONDS = 0.5  # How long a backend may take to end its stream, after an error or the end.
_ROLE_SECONDS = 0.05  # A chat's first token, or its abort, follows its role at once.
_STALE_SECONDS = 0.25  # A connection that had idled out closes within a round trip.
_CONNECT_FAILURES = {
    Unreachable: Outcome.UNREACHABLE,
    Overrun: Outcome.OVERRUN,
    Exhausted: Outcome.EXHAUSTED,
}

OnComments = Callable[["UpstreamResponse", list[Event]], Awaitable[None]]


class DeltaSink(Protocol):
    """Takes the events that only add text, straight from the backend's connection."""

    def write_chunk(self, chunk: bytes) -> bool:
        """Take one HTTP chunk, framing and all. Return True if the client has fallen behind."""

    async def drain(self) -> None: ...


class Pace:
    """When an answer's events came, as far as the stall monitor has noticed."""

    __slots__ = ("events_before", "events_seen", "seen_at", "since")

    def __init__(self, since: float, events_before: int) -> None:
        self.since = self.seen_at = since
        self.events_before = self.events_seen = events_before


class UpstreamResponse:
    """One backend's answer. Leaving its `with` block ends the backend's work on it.

    That also leaves its outcome in the lease.
    """

    __slots__ = (
        "_changed", "_charged", "_connection", "_delta_bytes", "_delta_mark", "_deltas",
        "_is_stale", "_last_delta", "_loop", "_open", "_origin", "_recorder", "_sink", "_timer",
        "_unread", "backend", "fields", "headers", "is_paused", "lease", "pace", "parser",
        "request", "sent_at", "status",
    )  # fmt: skip
    headers: Headers
    fields: dict[bytes, bytes]

    def __init__(
        self,
        lease: Lease,
        request: UpstreamRequest,
        origin: Origin,
        all_open: set["UpstreamResponse"],
    ) -> None:
        self.lease, self.request, self._origin, self._open = lease, request, origin, all_open
        self.backend, self._loop = origin.name, origin.loop
        self.status, self.sent_at = 0, self._loop.time()
        self.parser = self._new_parser(request.needs.prompt.stream)
        self.is_paused = self._is_stale = False
        self.pace: Pace | None = None  # From its first output on.
        self._connection: Connection | None = None
        self._changed: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._unread = self._charged = self._deltas = self._delta_bytes = 0
        self._last_delta = b""

    def __enter__(self) -> Self:
        self._open.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.remove(self)
        self._close()
        self.lease.outcome = outcome = self.parser.outcome()
        if outcome is Outcome.SERVED:
            self.lease.calls_tool = self.parser.reader.calls_tool
        if self._charged:
            self.request.body.charge(-self._charged)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.parser, StreamParser)

    @property
    def events(self) -> int:
        """How often the engine has shown that it works on this request."""
        return self.parser.engine_events + self._deltas

    def estimate_output(self) -> int:
        """The tokens that it has sent so far."""
        if not isinstance(self.parser, StreamParser):
            return 0
        return self.parser.estimate_output(self._deltas, self._delta_bytes, self._last_delta)

    async def start(self, credentials: bytes, on_comments: OnComments | None = None) -> None:
        """Send the request, and wait until its answer has begun or has failed."""
        origin = self._origin
        # An idle connection may have been closed, and a KV transfer cannot be sent again.
        connection = None if self.request.transfer else origin.reuse()
        while True:
            try:
                self._connection = connection or await origin.connect()
            except (Unreachable, Exhausted) as error:
                failure = _CONNECT_FAILURES[type(error)]
                # If the first connection was not stale after all, this request may have killed it.
                may_have_killed = self._is_stale and failure is Outcome.UNREACHABLE
                return self.parser.lose(Outcome.DROPPED if may_have_killed else failure)
            self._is_stale = False
            self._connection.send(*self.request.wire(origin, credentials), self)
            while self._connection and self.parser.state is State.WAITING:
                if not self.parser.released:
                    await self._next_change()
                elif (comments := self._take_released()) and on_comments:
                    await on_comments(self, comments)
            if not self._is_stale:
                break
            connection = None
        if not self.parser.has_begun:
            await self._wait_for_end()
        elif self.status < 300 and (self.is_stream or self.request.needs.prompt.stream):
            self.pace = Pace(self._loop.time(), self.events - 1)
            self.lease.first_token()
        return None

    async def next_events(
        self, sink: DeltaSink | None = None, recorder: Callable[[bytes], None] | None = None
    ) -> list[Event]:
        """Wait for more of the answer. An empty list means that it has ended, or failed.

        Meanwhile, events that only add text go straight to `sink` and `recorder`. That is nearly
        all of a stream, and spares each such event a parse and a switch to the handler's task.
        """
        parser = self.parser
        while not parser.released and self._connection:
            if parser.state is State.COMPLETE or parser.state is State.FAILED:
                await self._wait_for_end()
                break
            if self.is_paused:
                if sink:
                    await sink.drain()
                self._resume_reading()
                continue
            if sink and (mark := parser.bypass_mark):
                self._sink, self._recorder, self._delta_mark = sink, recorder, mark
                self._connection.shortcut = self._relay_delta
            await self._next_change()
        return self._take_released()

    async def read(self) -> bytes:
        """All that there is of an answer that is no stream."""
        body = bytearray()
        while pieces := await self.next_events():
            body += b"".join([piece.raw for piece in pieces])
            if len(body) > MAX_WITHHELD_BYTES:
                self.give_up(Outcome.DROPPED)
        return bytes(body)

    def give_up(self, cause: Outcome) -> None:
        if self._connection:
            self._close()
            self.parser.lose(cause)
            self._wake()

    def error(self) -> ProxyError:
        """What to tell the client of a failure, where the backend's own error cannot be used."""
        failure = self.parser.failure or Outcome.DROPPED
        if self.parser.outcome() is Outcome.ABORTED_BY_ADMIN:
            return ProxyError(503, "aborted", "An administrator aborted the request.")
        if failure.error_code == "no_descriptors":
            return ProxyError(503, failure.error_code, "The proxy is out of connections.")
        if failure.error_code == "backend_stalled":
            return ProxyError(504, failure.error_code, "The backend stopped producing tokens.")
        if failure.error_code == "backend_lost":
            return ProxyError(502, failure.error_code, "The connection to the backend was lost.")
        status = self.status if self.status >= 400 else 502 if failure.error_code else 400
        message = self.parser.failure_message() or "The backend gave up the answer."
        return ProxyError(status, "backend_error", message)

    # The connection calls these five.

    def on_head(self, status: int, headers: Headers, fields: dict[bytes, bytes]) -> None:
        self.status, self.headers, self.fields = status, headers, fields
        is_stream = (
            status == 200
            and fields.get(b"content-type", b"").lower().startswith(b"text/event-stream")
            and fields.get(b"content-encoding", b"identity") == b"identity"
        )
        if is_stream != self.is_stream:
            expected, self.parser = self.parser, self._new_parser(is_stream)
            self.parser.aborted_ids = expected.aborted_ids
        if isinstance(self.parser, BodyParser):
            self.parser.take_head(status, fields)

    def on_data(self, data: bytes) -> None:
        parser = self.parser
        if self._connection:
            self._connection.shortcut = None  # Later events must not overtake these.
        parser.feed(data)
        if parser.state is State.WAITING:
            if parser.withheld_bytes > MAX_WAITING_BYTES and self._may_pass_unjudged():
                parser.begin()
            elif parser.engine_events and self._timer is None:
                self._timer = self._loop.call_later(_ROLE_SECONDS, self._begin_without_output)
        if parser.kept_bytes > _READ_AHEAD_BYTES or self._charged:
            self._charge_buffer(parser.kept_bytes)
        if parser.released:
            self._unread += len(data)
            if self._unread > _READ_AHEAD_BYTES:
                self._pause_reading()
        if parser.released or parser.state is not State.WAITING:
            self._wake()

    def on_end(self) -> None:
        assert self._connection is not None
        is_framed, self._connection = self._connection.framed, None
        self.parser.end(is_framed)
        self._wake()

    def on_break(self, stale: bool) -> None:
        self._connection = None
        self._is_stale = stale and self._loop.time() - self.sent_at < _STALE_SECONDS
        if not self._is_stale:
            self.parser.lose(Outcome.DROPPED)
        self._wake()

    def _relay_delta(self, chunk: bytes) -> bool:
        """Take an HTTP chunk if it is one event that only adds text."""
        size = len(chunk)
        # On bytes, `in` first raises and catches an error, which takes longer than the search.
        if chunk.rfind(self._delta_mark) < 0 or chunk.find(b"\n\n") != size - len(b"\n\n\r\n"):
            return False
        self._deltas += 1
        self._delta_bytes += size
        self._last_delta = chunk
        if self._recorder:
            self._recorder(chunk)
        if self._sink.write_chunk(chunk):
            self._pause_reading()
        return True

    def _new_parser(self, is_stream: bool) -> StreamParser | BodyParser:
        api, needs = self.request.route.api, self.request.needs
        if not is_stream:
            return BodyParser(api)
        parser = StreamParser(api, joins_deltas=not needs.resumes)  # Resuming edits each event.
        if api.generates:
            parser.reader.sequences = needs.prompt.sequences
        return parser

    def _may_pass_unjudged(self) -> bool:
        """On some APIs only the proxy can tell that a body was aborted, and only from all of it."""
        return self.is_stream or self.status >= 300 or self.parser.api.names_aborts

    def _take_released(self) -> list[Event]:
        events, self.parser.released, self._unread = self.parser.released, [], 0
        if self.is_paused and events:
            self._resume_reading()
        return events

    def _begin_without_output(self) -> None:
        """Hidden reasoning can leave a role alone for long, and the prefill is over."""
        self.parser.begin()
        self._wake()

    def _charge_buffer(self, size: int) -> None:
        fits = self.request.body.charge(size - self._charged)
        self._charged = size
        if size > MAX_WITHHELD_BYTES or (not fits and self.is_stream):
            self.give_up(Outcome.DROPPED)

    async def _wait_for_end(self) -> None:
        if self._connection:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(_TAIL_SECONDS, self.give_up, Outcome.DROPPED)
            self._resume_reading()
        while self._connection:
            await self._next_change()

    def _pause_reading(self) -> None:
        if self._connection and not self.is_paused:
            self._connection.transport.pause_reading()
            self.is_paused = True
            self._wake()

    def _resume_reading(self) -> None:
        if self.is_paused:
            self.is_paused = False
            self.pace = Pace(self._loop.time(), self.events - 1)  # The wait was not the backend's.
            if self._connection:
                self._connection.transport.resume_reading()

    def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._connection:
            self._connection.abort()
        self._timer = self._connection = None

    def _next_change(self) -> asyncio.Future[None]:
        self._changed = self._loop.create_future()
        return self._changed

    def _wake(self) -> None:
        if self._changed is not None and not self._changed.done():
            self._changed.set_result(None)

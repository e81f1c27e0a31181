"""Judges a backend's answer as its bytes arrive, and says which may go to the client. No I/O.

Each API's `AnswerReader` says what an event means. This module decides, for all APIs alike, what
is released and whether the answer is whole or was cut.

    WAITING    Nothing has been released, so the request can still move to another backend.
    STREAMING  Output is released as it comes.
    TOOL_CALL  A tool call is whole. Everything is withheld until the last event: a client that
               ran the call and then saw a cut would retry, and run it again.
    COMPLETE   The last event has come, and all is released.
    FAILED     An error, an abort or a lost connection. What was withheld is never released.

    WAITING -> STREAMING -> TOOL_CALL -> COMPLETE, where any step may be skipped, and any state
    but COMPLETE may lead to FAILED.

In every state, an event without output (a role, the end of a block, a finish reason, usage) waits
for the next output or for the last event. So a client never has the ending of an answer that
then fails, and a stream is only ever cut in the middle of its text.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto

from lbproxy.dispatch.outcomes import Blame, Outcome
from lbproxy.vllm.api import Api, Event, EventKind
from lbproxy.vllm.errors import error_message
from lbproxy.vllm.sse import EventSplitter, data_of, name_of
from lbproxy.vllm.usage import estimate_tokens

_BURST_BYTES = 2048  # About ten events. A gateway before the backend may pass many on at once.


class State(Enum):
    """Where an answer stands. The top of this file describes each state."""

    WAITING = auto()
    STREAMING = auto()
    TOOL_CALL = auto()
    COMPLETE = auto()
    FAILED = auto()


class AnswerParser(ABC):
    """What the parser of a stream and the parser of a plain body have in common."""

    __slots__ = (
        "aborted_ids", "api", "engine_events", "failure", "has_begun", "is_lost", "reader",
        "released", "state", "withheld", "withheld_bytes",
    )  # fmt: skip

    def __init__(self, api: Api) -> None:
        self.api, self.reader, self.state = api, api.reader(), State.WAITING
        self.released: list[Event] = []
        """What may go to the client now. The caller takes it away."""
        self.withheld: list[Event] = []
        self.withheld_bytes = 0
        self.has_begun = False
        """Whether the answer has left `WAITING` in good order, so that the request cannot move."""
        self.failure: Outcome | None = None
        """The first thing that went wrong, named as if no output had come before it."""
        self.is_lost = False
        """Whether the connection ended without the backend's last word."""
        self.engine_events = 0
        """The events that show the engine at work, with output or without."""
        self.aborted_ids: tuple[Sequence[str], ...] = ()

    @property
    def kept_bytes(self) -> int:
        return self.withheld_bytes

    @property
    def bypass_mark(self) -> bytes | None:
        """For now, an event with these bytes may go to the client without passing here."""
        return None

    @abstractmethod
    def feed(self, data: bytes) -> None: ...

    @abstractmethod
    def end(self, is_framed: bool) -> None:
        """The body has ended. Without framing, that looks the same as a lost connection."""

    @abstractmethod
    def visible_failure(self) -> list[Event] | None:
        """The backend's own ending of a failed answer, if a client would see the failure in it."""

    @abstractmethod
    def failure_message(self) -> str | None:
        """The backend's own words for its error."""

    def begin(self) -> None:
        """Stop waiting for output: release what there is, and give up the chance to move."""
        if self.state is State.WAITING:
            self.state = State.STREAMING
            self._release()

    def lose(self, cause: Outcome) -> None:
        """The connection has broken, or has been given up."""
        if self.state is not State.COMPLETE:
            self.is_lost = True
            self._fail(cause)

    def expect_abort(self, answer_ids: Sequence[str]) -> None:
        """An admin has told the backend to abort these answers, or all if none is named."""
        self.aborted_ids += (answer_ids,)

    def outcome(self) -> Outcome:
        """How the attempt has ended, if it ends now."""
        failure = self.failure
        if failure is None:
            return Outcome.SERVED if self.state is State.COMPLETE else Outcome.LEFT
        if failure is Outcome.ABORTED and self._was_told_to_abort():
            return Outcome.ABORTED_BY_ADMIN
        if not self.has_begun:
            return failure
        if failure is Outcome.ABORTED:
            return Outcome.ABORTED_MIDWAY
        return Outcome.PASSED if failure.blame is Blame.CALLER else Outcome.CUT

    def _was_told_to_abort(self) -> bool:
        own = self.reader.answer_id
        # The engine's ids, which an admin names, may add "_0" or "-0" to the answer's.
        return any(
            not names or any(own in (name, name[:-2]) for name in names)
            for names in self.aborted_ids
        )

    def _complete(self) -> None:
        if self.aborted_ids and self.api.hides_aborts and self._was_told_to_abort():
            self.reader.failure = Outcome.ABORTED
            self._fail(Outcome.ABORTED)
        else:
            self.state = State.COMPLETE
            self._release()

    def _fail(self, failure: Outcome) -> None:
        self.state, self.failure = State.FAILED, self.failure or failure

    def _withhold(self, event: Event) -> None:
        self.withheld.append(event)
        self.withheld_bytes += len(event.raw)

    def _release(self) -> None:
        self.has_begun = True
        self.released += self.withheld
        self.withheld, self.withheld_bytes = [], 0


class StreamParser(AnswerParser):
    """Parses a stream of server-sent events."""

    __slots__ = ("_joins_deltas", "_mark", "_splitter", "_tail")

    def __init__(self, api: Api, joins_deltas: bool = False) -> None:
        """With `joins_deltas`, a run of events that only add text may be released as one."""
        super().__init__(api)
        self._joins_deltas = joins_deltas
        self._mark: bytes | None = None  # The one of the API's `delta_marks` that this stream has.
        self._splitter = EventSplitter()
        self._tail: list[Event] = []  # The event that failed the stream, and those after it.

    @property
    def kept_bytes(self) -> int:
        return self.withheld_bytes + len(self._splitter.partial)

    @property
    def bypass_mark(self) -> bytes | None:
        return self._mark if self._is_in_text() and not self.released else None

    def feed(self, data: bytes) -> None:
        if self._joins_deltas and len(data) > _BURST_BYTES:
            data = self._take_burst(data)
        for raw in self._splitter.feed(data):
            self._take(raw)

    def end(self, is_framed: bool) -> None:
        rest = bytes(self._splitter.partial)
        # Half an event would spoil whatever follows it, so it goes on only as a stream's end.
        if rest and (self.state is State.COMPLETE or data_of(rest) == b"[DONE]"):
            self._take(rest)
        if self.state in (State.COMPLETE, State.FAILED):
            return
        if is_framed and self.has_begun and not self.api.generates:
            self._complete()
        else:
            self.lose(Outcome.DROPPED)

    def visible_failure(self) -> list[Event] | None:
        return self.reader.visible_failure(self.withheld, self._tail) if self._tail else None

    def failure_message(self) -> str | None:
        return error_message(data_of(self._tail[0].raw)) if self._tail else None

    def estimate_output(self, deltas: int, delta_bytes: int, last_delta: bytes) -> int:
        """The tokens so far, given the events that went past the parser."""
        text_bytes = self.reader.text_bytes
        if deltas:
            text_bytes += self._text_bytes(deltas, delta_bytes, last_delta)
        by_text = estimate_tokens(self.reader.text_events + deltas, text_bytes)
        return by_text if deltas else self.reader.counted_tokens or by_text

    def _text_bytes(self, deltas: int, size: int, sample: bytes) -> int:
        """Deltas differ only in their text, so one of them shows how much of each is not text."""
        reader = self.api.reader()
        reader.read_event("", data_of(sample))
        return size - deltas * (len(sample) - reader.text_bytes)

    def _is_in_text(self) -> bool:
        return self.state is State.STREAMING and not (self.withheld or self._splitter.partial)

    def _take_burst(self, data: bytes) -> bytes:
        """Take the first of many events, and the run of deltas after it. Return what is left."""
        start = data.find(b"\n\n") + 2
        for raw in self._splitter.feed(data[:start]):
            self._take(raw)
        if not (self._mark and self._is_in_text()):
            return data[start:]
        last_mark = data.rfind(self._mark, start - 1, data.rfind(b"\n\n") + 2)
        end = data.find(b"\n\n", last_mark + 1) + 2
        count = data.count(b"\n\n", start, end)
        if last_mark < 0 or count != data.count(self._mark, start - 1, end):
            return data[start:]
        run = data[start:end]
        self.engine_events += count
        self.reader.text_events += count
        self.reader.text_bytes += self._text_bytes(count, len(run), run[: run.find(b"\n\n") + 2])
        self.released.append(Event(EventKind.OUTPUT, run))
        return data[end:]

    def _take(self, raw: bytes) -> None:
        if data := data_of(raw):
            kind = self.reader.read_event(name_of(raw), data)
        else:
            kind = EventKind.COMMENT if raw.lstrip().startswith(b":") else EventKind.PREAMBLE
        if kind is EventKind.OUTPUT and self._mark is None:
            self._mark = next(filter((b"\n" + raw).__contains__, self.api.delta_marks), None)
        event, state = Event(kind, raw), self.state
        self.engine_events += kind is not EventKind.COMMENT and kind is not EventKind.PREAMBLE
        if state is State.COMPLETE or (kind is EventKind.COMMENT and state is not State.FAILED):
            self.released.append(event)
        elif state is State.FAILED:
            self._tail.append(event)
            self.withheld_bytes += len(raw)
        elif kind is EventKind.FAILURE:
            self._take_failure(event)
        else:
            self._withhold(event)
            self._advance(kind)

    def _advance(self, kind: EventKind) -> None:
        if kind is EventKind.OUTPUT and self.state is not State.TOOL_CALL:
            self.state = State.STREAMING
            self._release()
        elif kind is EventKind.TOOL_CALL_END:
            self.state, self.has_begun = State.TOOL_CALL, True
        elif kind is EventKind.LAST:
            self._complete()

    def _take_failure(self, event: Event) -> None:
        assert self.reader.failure is not None
        if self.has_begun and not self.api.generates:  # There, an error need not be the end.
            self.failure = self.reader.failure
            self.released.append(event)
        else:
            self._tail.append(event)
            self._fail(self.reader.failure)

"""Judges an answer that is not streamed. Its states are those in `stream_parser.py`. No I/O."""

import re

from lbproxy.dispatch.outcomes import Outcome
from lbproxy.vllm.api import Api, Event, EventKind
from lbproxy.vllm.errors import error_message, outcome_of_status
from lbproxy.vllm.stream_parser import AnswerParser, State
from lbproxy.vllm.usage import Usage, UsageScanner

_LEADING_ID = re.compile(rb'"id": ?"([!#-\[\]-~]{1,256})"')


class BodyParser(AnswerParser):
    """Parses an answer that is no stream. It is judged whole, unless `begin` is called first."""

    __slots__ = ("_is_judged_whole", "_scanner", "_status", "_usage_in_head")

    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self._status, self._is_judged_whole = 0, True
        self._scanner: UsageScanner | None = None
        self._usage_in_head: Usage | None = None

    @property
    def body(self) -> bytes:
        """All of it, if it was judged whole."""
        return b"".join([piece.raw for piece in self.released or self.withheld])

    def take_head(self, status: int, fields: dict[bytes, bytes]) -> None:
        """Anything but JSON that comes in pieces, such as audio, may be wanted as it comes."""
        self._status = status
        self._is_judged_whole = (
            status != 200
            or b"content-length" in fields
            or fields.get(b"content-type", b"").lower().startswith(b"application/json")
        )
        if b"metadata" in fields:  # Embeddings that come as bytes have their usage there.
            (scanner := UsageScanner()).feed(fields[b"metadata"])
            self._usage_in_head = scanner.usage

    def feed(self, data: bytes) -> None:
        self._withhold(Event(EventKind.OUTPUT, data))
        if not (self._scanner or self._is_judged_whole):
            self.begin()
        elif self._scanner:
            self.engine_events += 1
            self._scanner.feed(data)
            self.reader.usage = self._scanner.usage
            self._release()

    def begin(self) -> None:
        if self.state is State.WAITING:
            self._scanner, start = UsageScanner(), self.body
            self._scanner.feed(start)
            self.reader.usage, self.reader.answer_id = self._scanner.usage, _leading_id(start)
            super().begin()

    def end(self, is_framed: bool) -> None:
        if self._scanner:
            failure = None
        elif self._status < 300:
            self.reader.read_body(self.body)
            failure = self.reader.failure
        else:
            failure = outcome_of_status(self._status, self.body)
        if self._usage_in_head:
            self.reader.usage = self._usage_in_head
        if failure is None or failure is Outcome.PASSED:
            self._complete()
        else:
            self._fail(failure)

    def outcome(self) -> Outcome:
        outcome = super().outcome()
        return Outcome.PASSED if outcome is Outcome.SERVED and self._status >= 300 else outcome

    def visible_failure(self) -> list[Event] | None:
        if self.is_lost or self.has_begun:
            return None
        return self.withheld if self._status >= 300 or self.api.names_aborts else None

    def failure_message(self) -> str | None:
        return error_message(self.body)


def _leading_id(body_start: bytes) -> str | None:
    """vLLM writes an answer's id first."""
    match = _LEADING_ID.search(body_start, 0, 1024)
    return match[1].decode() if match else None

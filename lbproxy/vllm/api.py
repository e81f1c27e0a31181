"""What the proxy needs to know about one of vLLM's APIs.

To add an API, subclass `Api` and `AnswerReader` in a new file, and add a line to `apis.py`.
`messages.py` is a short example. The API then has a route, retries, keep-alives and bills. A cut
stream of it ends in an error: resuming takes a `Transcript` too, in `lbproxy/resume`.
"""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.vllm.sse import Json, encode_event
from lbproxy.vllm.usage import Usage

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_ERROR_PARAMS = {
    "model_not_found": "model",
    "model_required": "model",
    "response_not_found": "response_id",
}

Payload = TypeVar("Payload")


class EventKind(Enum):
    """What an event means for its stream. `stream_parser.py` says how each is treated.

    An event that is several things at once counts as the one that stands last here.
    """

    COMMENT = auto()
    PREAMBLE = auto()  # Sent before the engine has seen the request.
    EMPTY = auto()  # From the engine, but with no text: a role, or the start or end of a block.
    OUTPUT = auto()
    FINISH = auto()  # Gives the reason why the model stopped.
    TOOL_CALL_END = auto()  # With it a tool call is whole, and some clients run it at once.
    USAGE = auto()
    LAST = auto()
    FAILURE = auto()  # An error or an abort. The reader's `failure` says which.


class Event(msgspec.Struct, gc=False):
    """One event of a stream, with the bytes in which it came."""

    kind: EventKind
    raw: bytes


class AnswerReader(ABC, Generic[Payload]):
    """Reads one answer, streamed or whole, and keeps what the proxy wants to know of it."""

    decoder: msgspec.json.Decoder[Payload]
    """Decodes the fields that matter, of an event or of a body, and skips the others."""

    sequences = 1
    """How many answers the request asked for at once."""
    answer_id: str | None = None
    failure: Outcome | None = None
    usage: Usage | None = None
    """Without its `output`, until that count is final."""
    calls_tool = False
    has_output = False
    text_events = text_bytes = 0
    counted_tokens = 0
    """The output so far, if the events give token ids or a running count."""

    def read_event(self, name: str, data: bytes) -> EventKind:
        if data.startswith(b"[DONE]"):
            return self.done()
        try:
            payload = self.decoder.decode(data)
        except (ValueError, RecursionError):
            return self.add_text("")  # Not ours to judge: the client gets it as it came.
        return self.classify(name, payload)

    def read_body(self, body: bytes) -> None:
        try:
            payload = self.decoder.decode(body)
        except (ValueError, RecursionError):
            return
        self.judge_body(payload)

    @abstractmethod
    def classify(self, name: str, event: Payload) -> EventKind:
        """Say what an event is. `name` is from its `event:` line.

        Return `self.add_text(...)` for output and `self.fail(...)` for a failure, and set
        `self.usage` when an event reports it: the bill comes from these.
        """

    @abstractmethod
    def judge_body(self, body: Payload) -> None:
        """Set `usage`, and `failure` if there is one, for an answer that is not streamed."""

    def done(self) -> EventKind:
        """Say what `data: [DONE]` is."""
        return EventKind.LAST

    def visible_failure(self, withheld: list[Event], tail: list[Event]) -> list[Event] | None:
        """The backend's own ending, if a client would see the failure in it.

        `tail` starts at the event that failed. With None, the proxy sends its own error.
        """
        return None

    def fail(self, failure: Outcome) -> EventKind:
        self.failure = failure
        return EventKind.FAILURE

    def add_text(self, text: str) -> EventKind:
        self.has_output = True
        self.text_events += 1
        self.text_bytes += len(text.encode())
        return EventKind.OUTPUT


class StreamEditor:
    """The proxy's changes to one streamed request, and to the events that its client gets."""

    def __init__(self) -> None:
        self.request_changes: Json = {}

    def edit(self, events: list[Event]) -> bytes:
        """Events with one of the API's `delta_marks` may go to the client without passing here."""
        return b"".join([event.raw for event in events])

    def keep_alive(self) -> bytes:
        """What tells a waiting client that its request is alive."""
        return b": keep-alive\n\n"


class Api(ABC):
    """One wire format. The defaults are OpenAI's."""

    path: ClassVar[str]
    generates: ClassVar[bool] = True
    """Whether its streams have a last event, and end at their first error."""
    delta_marks: ClassVar[tuple[bytes, ...]] = ()
    """Each is found only in events that just add text, which are relayed without being parsed.

    A mark may start with the newline before its event. No text from a caller or a model may be
    able to imitate one: it must have a raw newline, or quotes where a JSON string would have
    escaped ones. Without marks, every event is parsed.
    """
    names_aborts: ClassVar[bool] = False
    """Whether an aborted answer says so plainly, and so may go to the client as it is."""
    hides_aborts: ClassVar[bool] = False
    """Whether an aborted answer can look exactly like a finished one."""
    stores_answers: ClassVar[bool] = False
    prefill_only: ClassVar[Json] = {"max_tokens": 1}
    """The changes to a request that make it compute its prompt and little else."""

    @abstractmethod
    def reader(self) -> AnswerReader[Any]: ...

    def editor(self, request: Json, wants_token_ids: bool) -> StreamEditor:
        return StreamEditor()

    def has_one_prompt(self, request: Json) -> bool:
        """Whether the engine computes just one prompt for this request."""
        return True

    def error_body(self, error: ProxyError) -> Json:
        """`code` is the status, as vLLM has it, so that a client sees one convention."""
        param = _ERROR_PARAMS.get(error.code)
        return {"error": error_fields(error) | {"param": param, "code": error.status}}

    def error_event(self, error: ProxyError) -> bytes:
        return encode_event(self.error_body(error))


def error_fields(error: ProxyError) -> Json:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    return {"message": error.message, "type": _ERROR_TYPES.get(error.status, other)}

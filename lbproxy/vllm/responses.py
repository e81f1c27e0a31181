"""`/v1/responses`: OpenAI's Responses API, as vLLM serves it."""

import secrets
import time
from typing import Any, ClassVar

import msgspec

from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.vllm.api import AnswerReader, Api, Event, EventKind, StreamEditor
from lbproxy.vllm.errors import outcome_of_error_event
from lbproxy.vllm.sse import Json, encode_event, name_of
from lbproxy.vllm.usage import read_usage

_TOOL_CALLS = ("function_call", "custom_tool_call")
_PREAMBLES = ("response.created", "response.in_progress", "response.queued", "keepalive")
_ENDS = ("response.completed", "response.incomplete", "response.failed")


class _Item(msgspec.Struct, gc=False):
    """An item of a response's output."""

    type: str = ""


class _Payload(msgspec.Struct, gc=False):
    """An event, or a whole response."""

    type: str = ""
    id: str | None = None
    error: Any = None
    code: Any = None
    delta: Any = None
    item: _Item | None = None
    response: "_Payload | None" = None
    status: str | None = None
    output: list[_Item] | None = None
    max_output_tokens: int | None = None
    usage: msgspec.Raw = msgspec.Raw()


class _ResponseReader(AnswerReader[_Payload]):
    """Reads one response."""

    decoder = msgspec.json.Decoder(_Payload)

    def classify(self, name: str, event: _Payload) -> EventKind:
        name = event.type or name
        if event.error or name == "error":
            return self.fail(outcome_of_error_event(event.error or {"code": event.code}))
        if name in _PREAMBLES:
            self.answer_id = event.response.id if event.response else self.answer_id
            return EventKind.PREAMBLE
        if name in _ENDS:
            self.judge_body(event.response or _Payload())
            return EventKind.FAILURE if self.failure else EventKind.LAST
        if event.item and event.item.type in _TOOL_CALLS:
            return EventKind.OUTPUT if name.endswith(".added") else EventKind.TOOL_CALL_END
        # After an abort vLLM marks the open item as done, even if it is half a tool call.
        if name.endswith((".added", ".done")):
            return EventKind.EMPTY
        return self.add_text(event.delta if isinstance(event.delta, str) else "")

    def judge_body(self, body: _Payload) -> None:
        self.answer_id, self.usage = body.id or self.answer_id, read_usage(body.usage)
        self.calls_tool = any(item.type in _TOOL_CALLS for item in body.output or ())
        tokens = (self.usage and self.usage.output) or 0
        # gpt-oss says `cancelled`, or `incomplete` if it has no output. Others say `completed`.
        if body.status == "cancelled" or (
            body.output == []
            and (
                (body.status == "completed" and not tokens)
                or (body.status == "incomplete" and tokens < (body.max_output_tokens or 1))
            )
        ):
            self.failure = Outcome.ABORTED


class _ResponseEditor(StreamEditor):
    """Keeps a client waiting with events, since Codex takes comments for silence.

    OpenAI's SDK wants `response.created` first, and later events must have the same id. So the
    proxy chooses that id, which vLLM takes from `request_id`.
    """

    def __init__(self, request: Json) -> None:
        chosen = "request_id" in request
        self._id = request["request_id"] if chosen else f"resp_{secrets.token_hex(16)}"
        self.request_changes = {} if chosen else {"request_id": self._id}
        self._model = request.get("model")
        self._has_begun = self._has_sent_created = False

    def edit(self, events: list[Event]) -> bytes:
        if self._has_sent_created:
            events = [event for event in events if name_of(event.raw) != "response.created"]
        self._has_begun |= bool(events)
        return super().edit(events)

    def keep_alive(self) -> bytes:
        if self._has_begun:
            return encode_event({"type": "keepalive"}, "keepalive")
        self._has_begun = self._has_sent_created = True
        response = {"id": self._id, "object": "response", "created_at": int(time.time())}
        response |= {"model": self._model, "status": "in_progress", "output": []}
        created = {"type": "response.created", "sequence_number": 0, "response": response}
        return encode_event(created, "response.created")


class Responses(Api):
    """OpenAI's Responses."""

    path = "/v1/responses"
    delta_marks = (b".delta\ndata: ",)
    hides_aborts = True
    stores_answers = True
    prefill_only: ClassVar[Json] = {"max_output_tokens": 1, "store": False}

    def reader(self) -> _ResponseReader:
        return _ResponseReader()

    def editor(self, request: Json, wants_token_ids: bool) -> StreamEditor:
        return _ResponseEditor(request)

    def has_one_prompt(self, request: Json) -> bool:
        """After running a tool of its own, vLLM generates again. Clients run the other kinds."""
        tools = request.get("tools")
        return not isinstance(tools, list) or all(map(_is_run_by_client, tools))

    def error_event(self, error: ProxyError) -> bytes:
        """The API has the error at the top level, but its SDK raises only if it finds `error`."""
        flat = {"type": "error", "code": error.code, "message": error.message, "param": None}
        return encode_event(flat | self.error_body(error), "error")


def _is_run_by_client(tool: object) -> bool:
    return isinstance(tool, dict) and tool.get("type") in ("function", "custom", "namespace")

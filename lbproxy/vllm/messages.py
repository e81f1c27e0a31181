"""`/v1/messages`: Anthropic's Messages API, as vLLM serves it."""

from typing import Any

import msgspec

from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.vllm.api import AnswerReader, Api, Event, EventKind, StreamEditor, error_fields
from lbproxy.vllm.errors import outcome_of_error_event
from lbproxy.vllm.sse import Json, encode_event, name_of
from lbproxy.vllm.usage import Usage, read_usage


class _Delta(msgspec.Struct, gc=False):
    """What an event adds to a block, or to the message."""

    text: str = ""
    thinking: str = ""
    partial_json: str = ""
    stop_reason: str | None = None


class _Block(msgspec.Struct, gc=False):
    """A block of a message's content."""

    type: str = ""


class _Payload(msgspec.Struct, gc=False):
    """An event, or a whole message."""

    type: str = ""
    id: str | None = None
    error: Any = None
    delta: _Delta | None = None
    content_block: _Block | None = None
    message: "_Payload | None" = None
    stop_reason: str | None = None
    usage: msgspec.Raw = msgspec.Raw()


class _MessageReader(AnswerReader[_Payload]):
    """Reads one message."""

    decoder = msgspec.json.Decoder(_Payload)
    _is_in_tool_call = False

    def classify(self, name: str, event: _Payload) -> EventKind:
        delta = event.delta or _Delta()
        match event.type or name:
            case _ if event.error or "error" in (event.type, name):
                return self.fail(outcome_of_error_event(event.error))
            case "ping":
                return EventKind.PREAMBLE
            case "message_start" if event.message:
                usage = read_usage(event.message.usage) or Usage()
                self.answer_id, self.usage = event.message.id, Usage(usage.prompt, usage.cached)
                return EventKind.EMPTY
            case "content_block_start" if event.content_block == _Block("tool_use"):
                self.calls_tool = self._is_in_tool_call = True
                return EventKind.OUTPUT
            case "content_block_stop" if self._is_in_tool_call:
                self._is_in_tool_call = False
                return EventKind.TOOL_CALL_END
            case "message_start" | "content_block_start" | "content_block_stop":
                return EventKind.EMPTY
            case "message_delta":
                self._note_end(delta.stop_reason, event.usage)
                return EventKind.FAILURE if self.failure else EventKind.FINISH
            case "message_stop":
                return EventKind.LAST
        return self.add_text(delta.text or delta.thinking or delta.partial_json)

    def judge_body(self, body: _Payload) -> None:
        self.answer_id = body.id
        if body.type == "message":
            self._note_end(body.stop_reason, body.usage)
        else:
            self.usage = read_usage(body.usage)

    def visible_failure(self, withheld: list[Event], tail: list[Event]) -> list[Event] | None:
        """Anthropic's SDK raises only for an event that is named `error`."""
        return tail if name_of(tail[0].raw) == "error" else None

    def _note_end(self, stop_reason: str | None, usage_json: msgspec.Raw) -> None:
        if usage := read_usage(usage_json):
            if usage.prompt is None and self.usage:
                usage.prompt, usage.cached = self.usage.prompt, self.usage.cached
            self.usage = usage
        self.calls_tool |= stop_reason == "tool_use"
        # An abort has no stop reason. Before the first token it claims `end_turn`, though a real
        # end takes a token.
        if stop_reason is None or (usage and usage.output == 0):
            self.failure = Outcome.ABORTED


class _MessageEditor(StreamEditor):
    """Keeps a client waiting with the API's own `ping`."""

    def keep_alive(self) -> bytes:
        return encode_event({"type": "ping"}, "ping")


class Messages(Api):
    """Anthropic's Messages."""

    path = "/v1/messages"
    delta_marks = (b"\nevent: content_block_delta\n",)

    def reader(self) -> _MessageReader:
        return _MessageReader()

    def editor(self, request: Json, wants_token_ids: bool) -> StreamEditor:
        return _MessageEditor()

    def error_body(self, error: ProxyError) -> Json:
        return {"type": "error", "error": error_fields(error)}

    def error_event(self, error: ProxyError) -> bytes:
        return encode_event(self.error_body(error), "error")

"""Resuming `/v1/responses`, which reports its prompt's token ids but takes none.

So the rest of a plain text is generated on the chat route, from the ids that this route reported.
"""

import secrets

import msgspec

from lbproxy.resume.backend import LeasedBackend, Unproven, token_ids
from lbproxy.resume.transcript import (
    Choice,
    OriginalPrompt,
    Transcript,
    is_all_text,
    read_as,
    sets_only,
)
from lbproxy.vllm.api import Event, EventKind
from lbproxy.vllm.responses import Responses
from lbproxy.vllm.sse import Json, encode_event

_SAME_IN_CHAT = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos", "priority"),
    *("cache_salt", "chat_template_kwargs", "session_id"),
)
_PLAIN_FIELDS = {
    *_SAME_IN_CHAT,
    *("input", "instructions", "max_output_tokens", "stream", "store", "request_id"),
    *("metadata", "user", "prompt_cache_key"),
}


class _Event(msgspec.Struct):
    """An event of the cut stream."""

    type: str
    sequence_number: int = 0
    response: Json = {}
    item: Json = {}
    delta: str = ""


class _Probe(msgspec.Struct):
    """A response of one token, with the prompt that it had."""

    input_messages: list[Json]
    output: list[Json]
    usage: Json


class ResponseTranscript(Transcript):
    """A cut response."""

    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._response: Json = {}
        self._message: Json = {}
        self._usage: Json = {}
        self._sequence = 0

    def take(self, event: Json) -> None:
        read: _Event = read_as(_Event, event)
        self._sequence = read.sequence_number
        if read.type in ("response.created", "response.in_progress"):
            self._response = read.response
        elif read.item.get("type") == "message" and "id" in read.item and not self._message:
            self._message = read.item
        elif read.type == "response.output_text.delta":
            self.output.add(Choice({"content": read.delta}))
        elif read.type != "response.content_part.added":
            raise Unproven("it has more than one open message")

    def check(self) -> None:
        if not sets_only(self.request, _PLAIN_FIELDS):
            raise Unproven("its request has more than plain text")
        items = self.request.get("input")
        kinds = [isinstance(i, dict) and i.get("type", "message") for i in items or ()]
        if isinstance(items, list) and not (
            is_all_text(items) and kinds == ["message"] * len(items)
        ):
            raise Unproven("its input has more than plain text")
        if self.output.is_empty or not (self._message and self._response):
            raise Unproven("its message has not begun")

    def generation_request(self) -> Json:
        """The ids take the place of these messages, and the proof fails if they do not."""
        same = {name: self.request[name] for name in _SAME_IN_CHAT if name in self.request}
        messages = [{"role": "user", "content": ""}]
        return same | {"messages": messages, "max_tokens": self.request.get("max_output_tokens")}

    async def find_prompt(self, backend: LeasedBackend) -> OriginalPrompt:
        probe_id = f"resp_{secrets.token_hex(16)}"
        request = self.request | {"request_id": probe_id, "enable_response_messages": True}
        request |= {"stream": False, "max_output_tokens": 1, "stop": []}
        probe: _Probe = read_as(_Probe, await backend.post(Responses.path, request))
        if await backend.status_of(f"{Responses.path}/{probe_id}") != 404:
            raise Unproven("the next turn would not find it among the stored responses")
        ids = token_ids(probe.input_messages[0].get("tokens") if probe.input_messages else None)
        self._usage = probe.usage
        has_text = any(item.get("type") == "message" for item in probe.output)
        details = probe.usage.get("input_tokens_details")
        return OriginalPrompt(ids, {"prompt_tokens_details": details}, has_text)

    def events_for(self, chunk: Json, choice: Choice) -> list[Event]:
        if choice.reasoning or choice.calls_tool:
            raise Unproven("its rest is more than text")
        if not choice.content:
            return []
        return [self._event("output_text.delta", self._place(), delta=choice.content, logprobs=[])]

    def ending(self, last: Choice, usage: Json) -> list[Event]:
        text = "".join(self.output.text)
        part: Json = {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
        message = self._message | {"status": "completed", "content": [part]}
        counts = {
            "output_tokens": usage["completion_tokens"],
            "total_tokens": usage["total_tokens"],
        }
        response = self._response | {"output": [message], "usage": self._usage | counts}
        response["status"] = "incomplete" if last.finish_reason == "length" else "completed"
        if last.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [
            self._event("output_text.done", self._place(), text=text, logprobs=[]),
            self._event("content_part.done", self._place(), part=part),
            self._event("output_item.done", {"output_index": 0}, item=message),
            self._event("completed", {}, response=response),
        ]

    def _place(self) -> Json:
        return {"item_id": self._message["id"], "output_index": 0, "content_index": 0}

    def _event(self, name: str, place: Json, **fields: object) -> Event:
        self._sequence += 1
        event = {"type": f"response.{name}", "sequence_number": self._sequence, **place, **fields}
        return Event(EventKind.OUTPUT, encode_event(event, f"response.{name}"))

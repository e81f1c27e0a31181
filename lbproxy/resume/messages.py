"""Resuming `/v1/messages`, which reports no token ids and continues no message.

vLLM turns such a request into a chat. For plain text that is simple enough to do here too, and the
chat's prompt must then have the length that the cut stream reported.
"""

import msgspec

from lbproxy.resume.backend import LeasedBackend, Unproven
from lbproxy.resume.transcript import Choice, OriginalPrompt, Transcript, read_as, sets_only
from lbproxy.vllm.api import Event, EventKind
from lbproxy.vllm.prompt_hash import BILLING_HEADER
from lbproxy.vllm.sse import Json, encode_event
from lbproxy.vllm.usage import read_usage

_SAME_IN_CHAT = (
    *("model", "max_tokens", "temperature", "top_p", "top_k", "cache_salt", "chat_template_kwargs"),
)
_PLAIN_FIELDS = {*_SAME_IN_CHAT, "messages", "system", "stop_sequences", "stream", "metadata"}


class _Text(msgspec.Struct, tag="text"):
    """A block of text."""

    text: str


class _Turn(msgspec.Struct):
    """A message that has nothing but text."""

    role: str
    content: str | list[_Text]


class _PlainRequest(msgspec.Struct):
    """The prompt of a request without tools, thinking or media."""

    messages: list[_Turn]
    system: str | list[_Text] | None = None


class _Event(msgspec.Struct):
    """An event of the cut stream."""

    type: str
    message: Json = {}
    content_block: Json = {}
    delta: Json = {}


class MessageTranscript(Transcript):
    """A cut message."""

    _reported_prompt: int | None = None
    _has_block = False

    def take(self, event: Json) -> None:
        read: _Event = read_as(_Event, event)
        if read.type == "message_start":
            usage = read_usage(msgspec.json.encode(read.message.get("usage")).decode())
            self._reported_prompt = usage.prompt if usage else None
        elif read.type == "content_block_start" and not self._has_block:
            self._has_block = True
            if read.content_block.get("type") != "text":
                raise Unproven("it has thinking or a tool call")
        elif read.type == "content_block_delta":
            self.output.add(Choice({"content": read.delta.get("text")}))
        elif read.type != "ping":
            raise Unproven("its text has ended")

    def check(self) -> None:
        if not sets_only(self.request, _PLAIN_FIELDS):
            raise Unproven("its request has more than plain text")
        self.generation_request()

    def generation_request(self) -> Json:
        plain: _PlainRequest = read_as(_PlainRequest, self.request)
        if any(turn.role not in ("user", "assistant") for turn in plain.messages):
            raise Unproven("where a system message goes depends on the model")
        system = "".join(t for t in _texts(plain.system or "") if not t.startswith(BILLING_HEADER))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for turn in plain.messages:
            texts = _texts(turn.content)
            parts = [{"type": "text", "text": text} for text in texts]
            messages.append({"role": turn.role, "content": texts[0] if len(texts) == 1 else parts})
        same = {name: self.request[name] for name in _SAME_IN_CHAT if name in self.request}
        return same | {"messages": messages, "stop": self.request.get("stop_sequences")}

    async def find_prompt(self, backend: LeasedBackend) -> OriginalPrompt:
        prompt = await super().find_prompt(backend)
        if len(prompt.ids) != self._reported_prompt:
            raise Unproven("as a chat, its prompt has another length")
        return prompt

    def events_for(self, chunk: Json, choice: Choice) -> list[Event]:
        if choice.reasoning or choice.calls_tool:
            raise Unproven("its rest is more than text")
        events = []
        if choice.content and not self._has_block:
            self._has_block = True
            events.append(_event("content_block_start", content_block=_block(""), index=0))
        if choice.content:
            delta = {"type": "text_delta", "text": choice.content}
            events.append(_event("content_block_delta", delta=delta, index=0))
        return events

    def ending(self, last: Choice, usage: Json) -> list[Event]:
        stop = last.stop_reason if isinstance(last.stop_reason, str) else None
        reason = "max_tokens" if last.finish_reason == "length" else "end_turn"
        delta = {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}
        counts = {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
        }
        if details := usage.get("prompt_tokens_details"):
            read, made = details.get("cached_tokens") or 0, details.get("created_cache_tokens") or 0
            counts |= {"cache_creation_input_tokens": made, "cache_read_input_tokens": read}
            counts["input_tokens"] -= read + made
        closing = [_event("content_block_stop", index=0)] if self._has_block else []
        return [
            *closing,
            _event("message_delta", delta=delta, usage=counts),
            _event("message_stop"),
        ]


def _texts(content: str | list[_Text]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content if part.text]


def _block(text: str) -> Json:
    return {"type": "text", "text": text}


def _event(name: str, **fields: object) -> Event:
    return Event(EventKind.OUTPUT, encode_event({"type": name, **fields}, name))

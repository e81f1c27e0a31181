"""What the client of a cut stream has been sent, in the terms that all APIs share."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from lbproxy.resume.backend import LeasedBackend, Unproven, token_ids
from lbproxy.vllm.api import Event
from lbproxy.vllm.apis import CHAT
from lbproxy.vllm.sse import Json

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")
# With these, false or 0 is as good as nothing. With others, such as `skip_special_tokens`, not.
_HARMLESS_WHEN_OFF = (
    *("background", "parallel_tool_calls", "include_stop_str_in_output", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "enable_response_messages"),
)


class Choice(msgspec.Struct):
    """One step of a chat or a completion."""

    delta: Json | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: dict[str, list[Any] | None] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    message: Json | None = None

    @property
    def content(self) -> str:
        return _text(self.delta.get("content")) if self.delta is not None else self.text or ""

    @property
    def reasoning(self) -> str:
        delta = self.delta or {}
        return _text(delta.get("reasoning") or delta.get("reasoning_content"))

    @property
    def calls_tool(self) -> bool:
        return any(map((self.delta or {}).get, ("tool_calls", "function_call")))


class Chunk(msgspec.Struct):
    """A chunk of a chat or a completion, or a whole one. Every continuation comes as these."""

    choices: list[Choice]
    usage: Json | None = None
    prompt_token_ids: list[int] | None = None

    @property
    def prompt_ids(self) -> list[int] | None:
        return self.prompt_token_ids or (self.choices[0].prompt_token_ids if self.choices else None)


def read_as(kind: type[msgspec.Struct], value: object) -> Any:
    """Check what a caller or a backend wrote, so that any other error is a bug of ours."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise Unproven(f"it is not in vLLM's form: {error}") from None


class OriginalPrompt(NamedTuple):
    """The cut request's prompt, as a backend has reported it."""

    ids: list[int]
    usage: Json | None = None
    """Of the request that reported it, which says how much was cached."""
    starts_with_text: bool = False
    """Whether an answer's first token is visible text. On gpt-oss it is a hidden header."""


@dataclass
class Output:
    """The answer so far."""

    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    """Empty unless the stream had them."""
    ids_with_text: int = 0
    """How many of those lead up to the last text. The rest may be half a character."""
    logprob_entries: int = 0
    is_reasoning: bool = False
    has_tool_call: bool = False
    is_finished: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.reasoning or self.has_tool_call)

    def add(self, choice: Choice) -> None:
        self.ids += choice.token_ids or ()
        logprobs = choice.logprobs or {}
        self.logprob_entries += len(logprobs.get("content") or logprobs.get("tokens") or ())
        self.has_tool_call |= choice.calls_tool
        self.is_finished |= bool(choice.finish_reason)
        if choice.reasoning:
            self.reasoning.append(choice.reasoning)
        if choice.content:
            self.text.append(choice.content)
        if choice.reasoning or choice.content:
            self.is_reasoning, self.ids_with_text = not choice.content, len(self.ids)


class Transcript(ABC):
    """A cut request and its answer so far. There is a subclass for each API that can be resumed.

    Only chats and completions report token ids, so the rest always comes from one of those two
    routes, and the subclass turns it into its own API's events.
    """

    path = CHAT.path
    """The route that generates the rest."""
    shows_token_ids = False
    takes_template = False
    """Whether the chat template may be asked to continue the text, should ids not work."""

    def __init__(self, request: Json) -> None:
        self.request, self.output = request, Output()
        self.prompt: OriginalPrompt | None = None
        self.fingerprint: str | None = None
        """The `system_fingerprint` of the backend that wrote the end."""

    @abstractmethod
    def take(self, event: Json) -> None:
        """Note an event that the client was sent before the cut."""

    @abstractmethod
    def check(self) -> None:
        """Raise `Unproven` if no backend could continue this answer rightly."""

    @abstractmethod
    def generation_request(self) -> Json:
        """The cut request, as `path` takes it."""

    async def find_prompt(self, backend: LeasedBackend) -> OriginalPrompt:
        """Have the real route render the prompt, since `/tokenize` may do that otherwise.

        It costs a prefill, which the continuation then finds in the cache.
        """
        request = self.generation_request() | {"max_tokens": 1, "return_token_ids": True}
        for name in ("stream", "stream_options", "stop", "min_tokens", "max_completion_tokens"):
            request.pop(name, None)
        answer: Chunk = read_as(Chunk, await backend.post(self.path, request))
        ids, first = token_ids(answer.prompt_ids), answer.choices[:1]
        has_text = any(each.text or (each.message or {}).get("content") for each in first)
        return OriginalPrompt(ids, answer.usage, has_text)

    @abstractmethod
    def events_for(self, chunk: Json, choice: Choice) -> list[Event]:
        """What the client gets for a chunk of the rest. `choice` has its text, after any edits."""

    @abstractmethod
    def ending(self, last: Choice, usage: Json) -> list[Event]:
        """The events that end the answer. `usage` is a chat's, for the whole of it."""


def sets_only(request: Json, names: Container[str]) -> bool:
    """Whether every other field of the request is as good as absent."""
    return all(
        name in names or value in (None, "", [], {}) or (name in _HARMLESS_WHEN_OFF and not value)
        for name, value in request.items()
    )


def is_all_text(messages: object) -> bool:
    """Token ids would leave out a prompt's images and sounds."""
    for message in messages if isinstance(messages, list) else ():
        parts = message.get("content") if isinstance(message, dict) else None
        for part in parts if isinstance(parts, list) else ():
            if not (isinstance(part, str) or (isinstance(part, dict) and _is_text(part))):
                return False
    return True


def _is_text(part: Json) -> bool:
    return part.get("type") in _TEXT_PARTS


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""

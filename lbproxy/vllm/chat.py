"""`/v1/chat/completions` and `/v1/completions`, which both stream chunks of `choices`."""

import re
from typing import Any, ClassVar

import msgspec

from lbproxy.dispatch.outcomes import Outcome
from lbproxy.vllm.api import AnswerReader, Api, Event, EventKind, StreamEditor
from lbproxy.vllm.errors import outcome_of_error_event
from lbproxy.vllm.sse import Json, data_of, encode_event
from lbproxy.vllm.usage import Usage, read_usage
from lbproxy.vllm.values import is_true

_MAX_ABORT_CHUNKS = 1024  # That the proxy writes for choices which have none.
_JSON_SYNTAX = re.compile(r'[{}"\\]')
# In a text, the quotes of these would be escaped.
_TOKEN_IDS = re.compile(rb'(token_ids": ?)\[[\d, ]*+\]')
_RUNNING_USAGE = re.compile(rb', ?"usage": ?\{(?:[^{}]++|\{[^{}]*+\})*+\}')
_FINGERPRINT = re.compile(rb'"system_fingerprint": ?"[^"\\]*+"')


class _Function(msgspec.Struct, gc=False):
    """A piece of a tool call."""

    arguments: str | None = None


class _ToolCall(msgspec.Struct, gc=False):
    """One of an answer's tool calls."""

    index: int = 0
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    """What a chat's chunk adds."""

    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Message(msgspec.Struct, gc=False):
    """A chat's whole answer."""

    tool_calls: list[msgspec.Raw] | None = None


class _Choice(msgspec.Struct, gc=False):
    """One of the `n` sequences."""

    index: int = 0
    delta: _Delta | None = None
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _BilledUnits(msgspec.Struct, gc=False):
    """Where Cohere's routes put their usage."""

    billed_units: msgspec.Raw = msgspec.Raw()


class Chunk(msgspec.Struct, gc=False):
    """A chunk of a stream, or a whole answer."""

    id: str | None = None
    error: Any = None
    choices: list[_Choice] | None = None
    usage: msgspec.Raw = msgspec.Raw()
    meta: _BilledUnits | None = None
    response: "Chunk | None" = None  # In the events of a stored response that is read.


class _Arguments:
    """Follows a tool call's arguments as they arrive, to tell when their JSON object closes."""

    def __init__(self) -> None:
        self._depth, self._in_string = 0, False
        self._escaped = -1  # The position, in the next piece, of a character after a backslash.

    def close_in(self, piece: str) -> bool:
        for match in _JSON_SYNTAX.finditer(piece):
            if match.start() == self._escaped:
                continue
            if match[0] == "\\":
                self._escaped = match.end()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if not self._depth:
                    return True
        self._escaped -= len(piece)
        return False


class ChunkReader(AnswerReader[Chunk]):
    """Reads a chat or a completion."""

    decoder = msgspec.json.Decoder(Chunk)
    _latest_usage: Usage | None = None

    def __init__(self) -> None:
        self._arguments: dict[tuple[int, int], _Arguments] = {}
        self._tokens: dict[int, int] = {}  # Of each choice.
        self._finished: dict[int, str] = {}  # Each choice's reason.

    def classify(self, name: str, event: Chunk) -> EventKind:
        if event.error:
            return self.fail(outcome_of_error_event(event.error))
        self.answer_id = self.answer_id or event.id
        usage = read_usage(event.usage) if event.usage else None
        if event.choices is None:
            return self.add_text("")
        if not event.choices:
            self.usage = self._latest_usage = usage or self.usage
            # Only vLLM's own chunk, which counts the prompt too, is one that we may have asked for.
            return EventKind.USAGE if usage and usage.prompt is not None else EventKind.EMPTY
        kinds = {self._classify_choice(choice, usage) for choice in event.choices}
        self.has_output |= kinds != {EventKind.EMPTY}
        return max(kinds, key=lambda kind: kind.value)

    def _classify_choice(self, choice: _Choice, running: Usage | None) -> EventKind:
        if running or choice.token_ids:
            self._count(choice, running)
        delta, kind = choice.delta or _Delta(content=choice.text), EventKind.EMPTY
        for text in (delta.content, delta.reasoning or delta.reasoning_content):
            kind = self.add_text(text) if text else kind
        ends_call = False
        for call in delta.tool_calls or ():
            piece = (call.function and call.function.arguments) or ""
            self.calls_tool, kind = True, self.add_text(piece)
            arguments = self._arguments.setdefault((choice.index, call.index), _Arguments())
            ends_call |= arguments.close_in(piece)
        if choice.finish_reason:
            self._finished[choice.index] = choice.finish_reason
        if choice.finish_reason == "abort":
            return self.fail(Outcome.ABORTED)
        self.calls_tool |= choice.finish_reason == "tool_calls"
        if ends_call:
            return EventKind.TOOL_CALL_END
        return EventKind.FINISH if choice.finish_reason else kind

    def _count(self, choice: _Choice, running: Usage | None) -> None:
        before = self._tokens.get(choice.index, 0)
        tokens = before + len(choice.token_ids or ())
        if running:  # With `continuous_usage_stats`, each chunk counts its own choice so far.
            self._latest_usage, tokens = running, max(tokens, running.output or 0)
            is_chat = choice.delta is not None  # A completion may have more prompts to come.
            self.usage = Usage(running.prompt, running.cached) if is_chat else None
        self._tokens[choice.index] = tokens
        self.counted_tokens += tokens - before

    def done(self) -> EventKind:
        self.usage = self._latest_usage
        # A choice that is aborted before its first token has no finish reason at all.
        if not self.has_output or 0 < len(self._finished) < self.sequences:
            return self.fail(Outcome.ABORTED)
        return EventKind.LAST

    def judge_body(self, body: Chunk) -> None:
        self.answer_id, self.usage = body.id, read_usage(body.usage)
        for choice in body.choices or ():
            if choice.finish_reason == "abort":
                self.failure = Outcome.ABORTED
            elif choice.finish_reason == "tool_calls" or (
                choice.message and choice.message.tool_calls
            ):
                self.calls_tool = True

    def visible_failure(self, withheld: list[Event], tail: list[Event]) -> list[Event] | None:
        """Trainers expect an abort as `finish_reason: "abort"`, so it is no error here."""
        if self.failure is not Outcome.ABORTED:
            return tail
        if not data_of(tail[0].raw).startswith(b"[DONE]"):
            return [*withheld, *tail]
        if self.answer_id is None or self.sequences > _MAX_ABORT_CHUNKS:
            return None
        choices = [
            {"index": index, "delta": {}, "text": "", "finish_reason": "abort"}
            for index in range(self.sequences)
            if index not in self._finished
        ]
        chunks = [encode_event({"id": self.answer_id, "choices": [each]}) for each in choices]
        aborts = [Event(EventKind.FINISH, chunk) for chunk in chunks]
        usage = [event for event in withheld if event.kind is EventKind.USAGE]
        return [*(event for event in withheld if event not in usage), *aborts, *usage, *tail]


class ChunkEditor(StreamEditor):
    """Asks for usage and token ids, and keeps them from a caller who did not ask."""

    def __init__(self, request: Json, wants_token_ids: bool) -> None:
        self.request_changes = {}
        options = request.get("stream_options") or {}
        if not isinstance(options, dict):  # vLLM refuses the request.
            options, wants_token_ids = {"include_usage": True}, False
        self.hides_usage = not is_true(options.get("include_usage"))
        # Hidden reasoning has no text to estimate from, should the caller leave before the end.
        counts_tokens = not is_true(request.get("include_reasoning", True))
        self.hides_running_usage = counts_tokens and (
            self.hides_usage or not is_true(options.get("continuous_usage_stats"))
        )
        if self.hides_usage or self.hides_running_usage:
            asked = {"include_usage": True, "continuous_usage_stats": True}
            self.request_changes["stream_options"] = (
                asked if counts_tokens else {"include_usage": True}
            )
        # With token ids, vLLM leaves the prompt out of an echo.
        self.hides_token_ids = wants_token_ids and not (
            is_true(request.get("return_token_ids")) or is_true(request.get("echo"))
        )
        if self.hides_token_ids:
            self.request_changes["return_token_ids"] = True

    def edit(self, events: list[Event]) -> bytes:
        shown: list[bytes] = []
        for event in events:
            if event.kind is not EventKind.USAGE:
                is_counted = self.hides_running_usage
                shown.append(_RUNNING_USAGE.sub(b"", event.raw) if is_counted else event.raw)
            elif not self.hides_usage:
                shown.append(event.raw)
            elif shown and (fingerprint := _FINGERPRINT.search(event.raw)):
                shown[-1] = _with_member(shown[-1], fingerprint[0])
        data = b"".join(shown)
        return _TOKEN_IDS.sub(rb"\1null", data) if self.hides_token_ids else data


def _with_member(event: bytes, member: bytes) -> bytes:
    """vLLM puts its fingerprint on the last chunk, which is this one once usage is hidden."""
    start, brace, end = event.rpartition(b"}")
    return b"%b,%b}%b" % (start, member, end) if brace and member not in event else event


class Chat(Api):
    """OpenAI's Chat Completions."""

    path = "/v1/chat/completions"
    names_aborts = True
    # Servers and their versions differ in which of the empty fields they write.
    delta_marks: ClassVar[tuple[bytes, ...]] = (
        b'"},"logprobs":null,"finish_reason":null,"token_ids":null}]}\n',
        b'"},"logprobs":null,"finish_reason":null}]}\n',
        b'"},"finish_reason":null}]}\n',
    )

    def reader(self) -> ChunkReader:
        return ChunkReader()

    def editor(self, request: Json, wants_token_ids: bool) -> StreamEditor:
        return ChunkEditor(request, wants_token_ids)


class Completions(Chat):
    """OpenAI's older Completions."""

    path = "/v1/completions"
    delta_marks = (
        b'","logprobs":null,"finish_reason":null,"stop_reason":null,'
        b'"prompt_token_ids":null,"token_ids":null}]}\n',
    )

    def has_one_prompt(self, request: Json) -> bool:
        prompt = request.get("prompt")
        return not isinstance(prompt, list) or len(prompt) <= 1 or type(prompt[0]) is int

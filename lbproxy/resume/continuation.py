"""One request for the rest of an answer, and the proof that it is the rest.

Nothing of a continuation reaches the client until the backend has shown two things:

1. The prompt that it reports for this very request is the original prompt's token ids, followed by
   ids that spell exactly what the client has.
2. Its first tokens come out as the text that they spell. Some models' output parsers cannot start
   in the middle of an answer: they swallow text, or take it for reasoning or for a tool call.
"""

import json
import re
from enum import Enum, auto
from itertools import takewhile

import msgspec

from lbproxy.resume.backend import LeasedBackend, Unproven
from lbproxy.resume.stop_strings import StopStrings
from lbproxy.resume.transcript import Choice, Chunk, Transcript, is_all_text, read_as
from lbproxy.vllm.api import Event, EventKind
from lbproxy.vllm.sse import Json, data_of
from lbproxy.vllm.values import is_true

_MAX_TOKENS_WITHOUT_TEXT = 4  # The most that one character can take.
_MAX_STOP_CHARS = 4096  # Of all stop strings, which are searched for at each token.
_LAST_WORD = re.compile(r"\s*\S{0,32}\Z")


class Method(Enum):
    """How the answer so far gets into the new prompt. They are tried in this order."""

    RESTART = auto()  # The client has no output yet, so nothing needs to be carried or proven.
    OWN_IDS = auto()  # The ids that the stream had.
    WHOLE_WORDS = auto()  # Stop strings make vLLM keep text back, which leaves half a word.
    TEXT_AS_IDS = auto()
    TEMPLATE = auto()  # `continue_final_message`, for chats whose ids vLLM would ignore.


class _Limits(msgspec.Struct):
    """The fields of a request that depend on how much has been generated."""

    stop: str | list[str] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None

    @property
    def stops(self) -> list[str]:
        return [
            stop
            for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ())
            if stop
        ]


def methods_for(transcript: Transcript) -> list[Method]:
    """The methods that are worth trying. Raises `Unproven` if there is none."""
    transcript.check()
    output, request = transcript.output, transcript.generation_request()
    limits: _Limits = read_as(_Limits, request)
    if output.is_finished or sum(map(len, limits.stops)) > _MAX_STOP_CHARS:
        raise Unproven("it has finished, or has too many stop strings")
    if output.is_empty and not (
        output.logprob_entries or (transcript.shows_token_ids and output.ids)
    ):
        return [Method.RESTART]
    if limits.stops and (output.reasoning or limits.min_tokens):
        raise Unproven("its stop strings could not be searched for as vLLM does")
    takes_ids = is_all_text(request.get("messages"))
    methods = [Method.OWN_IDS] if takes_ids and output.ids and transcript.prompt else []
    if not (output.reasoning or transcript.shows_token_ids):
        methods += [Method.WHOLE_WORDS] if takes_ids and limits.stops else []
        methods += [Method.TEXT_AS_IDS] if takes_ids else []
        methods += [Method.TEMPLATE] if transcript.takes_template else []
    if not methods:
        raise Unproven("only token ids could continue it, and the stream had none")
    return methods


class Continuation:
    """Call `request`, send that, then `prove` its events until that succeeds, and `splice` them."""

    def __init__(self, transcript: Transcript, method: Method) -> None:
        self._transcript, self._method, self._output = transcript, method, transcript.output
        self._request = transcript.generation_request()
        self._limits: _Limits = read_as(_Limits, self._request)
        self._text = "".join(self._output.text)
        self._prompt: list[int] = []
        self._carried: list[int] = []  # The answer's tokens that go into the new prompt.
        self._unsent = ""  # The text that they spell beyond what the client has.
        self._repeated = ""  # The text that the client has beyond what they spell.
        self._unproven: list[tuple[Json, Chunk]] = []
        self._last: Choice | None = None
        self._backend_usage: Json = {}
        is_ours = method is not Method.RESTART
        self._stops = StopStrings(
            self._limits.stops if is_ours else (),
            self._text,
            is_true(self._request.get("include_stop_str_in_output")),
        )

    @property
    def has_met_stop(self) -> bool:
        return self._stops.found is not None

    async def request(self, backend: LeasedBackend) -> Json:
        request: Json = self._request | {"stream": True}
        request["stream_options"] = (request.get("stream_options") or {}) | {"include_usage": True}
        request["return_token_ids"] = True
        transcript = self._transcript
        # A request that was turned into a chat must be shown to have the same prompt.
        if self._method is not Method.RESTART or self._request is not transcript.request:
            transcript.prompt = transcript.prompt or await transcript.find_prompt(backend)
        if self._method is Method.RESTART or transcript.prompt is None:
            return request
        self._prompt = transcript.prompt.ids
        if self._method is Method.OWN_IDS:
            await self._carry_ids(backend)
        else:
            await self._carry_text(backend)
        if self._output.logprob_entries not in (0, len(self._carried)):
            raise Unproven("its tokens would not match the logprobs that the client has")
        request.pop("stop", None)
        return request | self._lowered_limits() | self._new_prompt()

    async def prove(self, events: list[Event], backend: LeasedBackend) -> bool:
        """Take the continuation's next events. Return whether they complete the proof."""
        self._unproven += _chunks(events)
        if self._method is Method.RESTART:
            return True
        choices = [choice for _, chunk in self._unproven for choice in chunk.choices]
        ids: list[int] = []
        shown = ""
        for choice in choices:
            ids += choice.token_ids or ()
            is_reasoning = self._output.is_reasoning
            shown += choice.reasoning if is_reasoning else choice.content
            if choice.calls_tool or (choice.content if is_reasoning else choice.reasoning):
                raise Unproven("the rest does not start as the same kind of text")
            if choice.finish_reason or len(shown) >= max(1, len(self._repeated)):
                await self._prove_prompt(backend)
                await self._prove_start(backend, ids, shown, choice)
                self._output.ids, self._output.ids_with_text = [*self._carried], len(self._carried)
                return True
            if not shown and len(ids) > _MAX_TOKENS_WITHOUT_TEXT:
                raise Unproven("the backend's parser swallows the rest")
        return False

    def splice(self, events: list[Event]) -> list[Event]:
        """What the client gets for these events, and for those that the proof kept back."""
        chunks, self._unproven = [*self._unproven, *_chunks(events)], []
        if self._method is Method.RESTART and not self._prompt:
            self._output.ids = []
            self._prompt = next(filter(None, (chunk.prompt_ids for _, chunk in chunks)), [])
        shown: list[Event] = []
        for fields, chunk in chunks:
            if self._stops.found is not None:
                break
            self._backend_usage = chunk.usage or self._backend_usage
            if not chunk.choices:
                self._transcript.fingerprint = fields.get("system_fingerprint")
            for choice in chunk.choices[:1]:
                self._edit(choice)
                self._output.add(choice)
                if chunk.usage:
                    fields["usage"] = chunk.usage | self._counts()
                shown += self._transcript.events_for(fields, choice)
                self._last = choice if choice.finish_reason else self._last
        return shown

    def ending(self) -> list[Event]:
        if self._last is None:
            raise Unproven("the rest has no finish reason")
        return self._transcript.ending(self._last, self.usage())

    def usage(self) -> Json:
        """A chat's usage for the whole answer: the carried tokens are output, and not prompt."""
        usage, prompt = self._backend_usage | self._counts(), self._transcript.prompt
        # The request that found the prompt did its prefill, so it knows what had been cached.
        details = ((prompt and prompt.usage) or usage).get("prompt_tokens_details")
        if isinstance(details, dict):
            details, left = dict(details), usage["prompt_tokens"]
            for name in ("cached_tokens", "created_cache_tokens"):
                if isinstance(details.get(name), int):
                    details[name] = min(details[name], left)
                    left -= details[name]
            usage["prompt_tokens_details"] = details
        return usage

    def _counts(self) -> Json:
        prompt, output = len(self._prompt), len(self._output.ids)
        if self._method is Method.RESTART:  # The backend's own counts are right.
            prompt = self._backend_usage.get("prompt_tokens") or prompt
            output = self._backend_usage.get("completion_tokens") or output
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
        }

    async def _carry_ids(self, backend: LeasedBackend) -> None:
        """With stop strings, the ids run ahead of the text."""
        output, has_stops = self._output, bool(self._limits.stops)
        self._carried = output.ids if has_stops else output.ids[: output.ids_with_text]
        if self._transcript.shows_token_ids and self._carried != output.ids:
            raise Unproven("the client has ids that may be half a character")
        spelled = await backend.decode(self._carried, after=self._prompt)
        if output.reasoning:  # Marks stand around it, which the client never sees.
            is_same = spelled.endswith(
                "".join(output.reasoning) if output.is_reasoning else self._text
            )
        else:
            self._unsent = spelled[len(self._text) :]
            may_be_ahead = has_stops and not self._request.get("tools")
            is_same = spelled.startswith(self._text) and (may_be_ahead or not self._unsent)
        if not is_same:
            raise Unproven("its ids do not spell its text")

    async def _carry_text(self, backend: LeasedBackend) -> None:
        if self._method is Method.WHOLE_WORDS:
            word = _LAST_WORD.search(self._text[-64:])
            self._repeated = word[0] if word else ""
        if self._method is Method.TEXT_AS_IDS and not self._limits.stops:
            self._carried = await backend.encode_as_written(self._output.text)
        elif text := self._text.removesuffix(self._repeated):
            self._carried = await backend.encode(text)

    def _lowered_limits(self) -> Json:
        limits, count, lowered = self._limits, len(self._carried), {}
        name = "max_tokens" if limits.max_completion_tokens is None else "max_completion_tokens"
        if (limit := getattr(limits, name)) is not None:
            if count >= limit:
                raise Unproven("its text takes more tokens than the model did")
            lowered[name] = limit - count
        if limits.min_tokens:
            lowered["min_tokens"] = max(0, limits.min_tokens - count)
        return lowered

    def _new_prompt(self) -> Json:
        ids = [*self._prompt, *self._carried]
        if "messages" not in self._request:
            return {"prompt": ids}
        if self._method is not Method.TEMPLATE:
            return {"kv_transfer_params": {"prompt_token_ids": ids}}
        messages, begun = self._request["messages"], {"role": "assistant", "content": ""}
        if is_true(self._request.get("continue_final_message")):
            *messages, begun = messages
        if not isinstance(begun.get("content"), str):
            raise Unproven("the message that it continues is not one text")
        messages = [*messages, begun | {"content": begun["content"] + self._text}]
        return {
            "messages": messages,
            "continue_final_message": True,
            "add_generation_prompt": False,
        }

    async def _prove_prompt(self, backend: LeasedBackend) -> None:
        reported = self._unproven[0][1].prompt_ids or []
        original, added = reported[: len(self._prompt)], reported[len(self._prompt) :]
        if self._method is Method.TEMPLATE and len(added) == len(self._carried):
            self._carried = added
        if (original, added) != (self._prompt, self._carried):
            raise Unproven("the backend reports another prompt")
        if self._method is not Method.OWN_IDS:
            spelled = await backend.decode(added, after=original)
            if spelled + self._repeated != self._text:
                raise Unproven("the new prompt does not end in the client's text")

    async def _prove_start(
        self, backend: LeasedBackend, ids: list[int], shown: str, last: Choice
    ) -> None:
        ids = ids[:-1] if last.finish_reason == "stop" else ids  # The end token has no text.
        if shown != await backend.decode(ids, after=[*self._prompt, *self._carried]):
            raise Unproven("the rest does not come out as the text that it spells")
        if not shown.startswith(self._repeated):
            raise Unproven("the model did not write the last word again")
        assert self._transcript.prompt is not None
        if not (
            shown or self._method is Method.OWN_IDS or self._transcript.prompt.starts_with_text
        ):
            raise Unproven("the answer may have had hidden tokens before its text")

    def _edit(self, choice: Choice) -> None:
        """Leave out what the client has, add what it lacks, and end at a stop string."""
        if self._method is Method.RESTART or not self._limits.stops:
            return
        if choice.reasoning or choice.calls_tool:
            raise Unproven("a stop string could be inside what the backend has parsed")
        if not (choice.token_ids or choice.content or choice.finish_reason):
            return
        skipped = min(len(choice.content), len(self._repeated))
        text = self._unsent + choice.content[skipped:]
        self._unsent, self._repeated = "", self._repeated[skipped:]
        text = self._stops.feed(text, is_last=bool(choice.finish_reason))
        if choice.delta is None:
            choice.text = text
        else:
            choice.delta = choice.delta | {"content": text}
        if self._stops.found is not None:
            choice.finish_reason, choice.stop_reason = "stop", self._stops.found


def _chunks(events: list[Event]) -> list[tuple[Json, Chunk]]:
    events = [*takewhile(lambda event: event.kind is not EventKind.LAST, events)]
    payloads = [data_of(event.raw) for event in events]
    try:
        decoded = [json.loads(data) for data in payloads if data]
    except ValueError:
        raise Unproven("an event is not JSON") from None
    return [(fields, read_as(Chunk, fields)) for fields in decoded]

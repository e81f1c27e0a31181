"""Resuming `/v1/chat/completions` and `/v1/completions`."""

from lbproxy.resume.backend import Unproven
from lbproxy.resume.transcript import Choice, Chunk, OriginalPrompt, Transcript, read_as
from lbproxy.vllm.api import Event, EventKind
from lbproxy.vllm.chat import Completions
from lbproxy.vllm.sse import DONE, Json, encode_event
from lbproxy.vllm.values import is_true

_DEFAULT_COMPLETION_TOKENS = 16
_ENVELOPE = ("id", "object", "created", "model")
# Each of these would start over in a new request, or forget the tokens before the cut.
_STATEFUL_FIELDS = (
    *("structured_outputs", "structural_tag", "logits_processors", "bad_words"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("frequency_penalty", "presence_penalty", "repetition_detection", "thinking_token_budget"),
)
# With these, the answer is more than the prompt's next tokens.
_OTHER_SHAPES = (
    *("echo", "use_beam_search", "prompt_embeds", "truncate_prompt_tokens", "kv_transfer_params"),
)


class ChatTranscript(Transcript):
    """A cut chat."""

    takes_template = True

    def __init__(self, request: Json, hides_token_ids: bool, hides_usage: bool) -> None:
        super().__init__(request)
        self.shows_token_ids = is_true(request.get("return_token_ids")) and not hides_token_ids
        self._shows_usage = not hides_usage
        self._envelope: Json = {}

    def take(self, event: Json) -> None:
        chunk: Chunk = read_as(Chunk, event)
        self._envelope = self._envelope or {n: event[n] for n in _ENVELOPE if n in event}
        if chunk.prompt_ids:
            self.prompt = OriginalPrompt(chunk.prompt_ids)
        for choice in chunk.choices:
            self.output.add(choice)

    def check(self) -> None:
        request, output = self.request, self.output
        if any(request.get(name) not in (None, 1) for name in ("n", "best_of")):
            raise Unproven("it has several choices")
        if any(map(request.get, _OTHER_SHAPES)) or request.get("prompt_logprobs") is not None:
            raise Unproven("its answer has more than the next tokens")
        if output.is_empty:
            return
        response_format = request.get("response_format") or {"type": "text"}
        if (
            output.has_tool_call
            or request.get("tool_choice") not in (None, "auto", "none")
            or response_format != {"type": "text"}
            or any(map(request.get, _STATEFUL_FIELDS))
        ):
            raise Unproven("a grammar, a parser or a penalty would start over")
        if not is_true(request.get("include_reasoning", True)):
            raise Unproven("it may have hidden reasoning")
        if output.reasoning and self._shows_usage:
            raise Unproven("its usage would count too few reasoning tokens")

    def generation_request(self) -> Json:
        return self.request

    def events_for(self, chunk: Json, choice: Choice) -> list[Event]:
        shown, is_first = chunk["choices"][0], not self._envelope
        self._envelope = self._envelope or {n: chunk[n] for n in _ENVELOPE if n in chunk}
        if not is_first and (choice.delta or {}).get("role"):
            if not (choice.content or choice.reasoning or choice.finish_reason):
                return []
            del shown["delta"]["role"]
        for part in (chunk, shown):
            for name in part.keys() & {"prompt_token_ids", "prompt_text"}:
                is_wanted = is_first and (self.shows_token_ids or name == "prompt_text")
                part[name] = part[name] if is_wanted else None
        if choice.delta is None:
            shown["text"] = choice.text
        elif choice.content or shown["delta"].get("content"):
            shown["delta"]["content"] = choice.content
        if "token_ids" in shown and not self.shows_token_ids:
            shown["token_ids"] = None
        if choice.finish_reason:
            shown |= {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        return [Event(EventKind.OUTPUT, encode_event(chunk | self._envelope))]

    def ending(self, last: Choice, usage: Json) -> list[Event]:
        chunk = self._envelope | {"choices": [], "usage": usage}
        if self.fingerprint:
            chunk["system_fingerprint"] = self.fingerprint
        return [Event(EventKind.USAGE, encode_event(chunk)), Event(EventKind.LAST, DONE)]


class CompletionTranscript(ChatTranscript):
    """A cut completion."""

    path = Completions.path
    takes_template = False
    _text_offset = 0  # Where the next token starts, for `logprobs`.

    def take(self, event: Json) -> None:
        super().take(event)
        for choice in event["choices"]:
            self._shift_offsets(choice.get("logprobs") or {})

    def check(self) -> None:
        if not Completions().has_one_prompt(self.request):
            raise Unproven("it has several prompts")
        super().check()

    def generation_request(self) -> Json:
        if self.request.get("max_tokens") is None:
            self.request["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
        return self.request

    def events_for(self, chunk: Json, choice: Choice) -> list[Event]:
        self._shift_offsets(chunk["choices"][0].get("logprobs") or {})
        return super().events_for(chunk, choice)

    def _shift_offsets(self, logprobs: Json) -> None:
        offsets = []
        for token in logprobs.get("tokens") or ():
            offsets.append(self._text_offset)
            self._text_offset += len(str(token))
        if offsets:
            logprobs["text_offset"] = offsets

"""Chat and completions: continued by token ids where the stream has them, else by text."""

from array import array
from collections.abc import Sequence

from lbproxy.resume.seam import Seam
from lbproxy.resume.tokenizer import Tokenizer
from lbproxy.resume.transcript import (
    Complete,
    Json,
    Transcript,
    Unsafe,
    compact,
    showing_reasoning,
)

DEFAULT_COMPLETION_TOKENS = 16
MAX_STOP_CHARS = 1024  # Of all stop strings: the search across the joint is quadratic.
_CHARACTER_TOKENS = 4  # The most that one character can take.
_REASONING = ("reasoning", "reasoning_content")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking")


class Chunks(Transcript):
    def __init__(self, request: Json, is_chat: bool, hides_ids: bool) -> None:
        super().__init__()
        self._is_chat = is_chat
        self._shows_ids = bool(request.get("return_token_ids")) and not hides_ids
        self._owes_usage = bool((request.get("stream_options") or {}).get("include_usage"))
        prompt = request.get("prompt")
        self._is_single = (request.get("n") or 1) == (request.get("best_of") or 1) == 1 and not (
            isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
        )
        stops = request.get("stop") or []
        self._stops = [stops] if isinstance(stops, str) else stops
        self._limit: int | None = None
        self._envelope: Json = {}
        self._reasoning: list[str] = []
        self._is_reasoning = self._relabels = False
        self._prompt_ids: Sequence[int] | None = None  # None if the ids cannot be used.
        self._prompt_tokens: int | None = None
        self._steps = 0  # The chunks that stand for a token, with text or without.
        self._ids = array("q")
        self._with_text = 0  # How many of those lead up to the last text.
        self._repeated_ids: list[int] = []
        self._unchecked = ""  # The text of carried ids that may end in half a character.

    def take(self, event: Json) -> None:
        if not self._envelope:
            names = ("id", "object", "created", "model")
            self._envelope = {name: event[name] for name in names if name in event}
            if ids := _prompt_ids(event):
                self._prompt_ids, self._prompt_tokens = array("q", ids), len(ids)
        usage = event.get("usage") or {}  # With `continuous_usage_stats`, each chunk has it.
        self._prompt_tokens = self._prompt_tokens or usage.get("prompt_tokens")
        tokens = usage.get("completion_tokens") or 0
        for choice in event["choices"]:
            delta = choice.get("delta") or {"content": choice.get("text")}
            self._ids.extend(choice.get("token_ids") or ())
            self.has_tool_call |= bool(delta.get("tool_calls") or delta.get("function_call"))
            self.finished |= self._is_single and bool(choice.get("finish_reason"))
            self._steps = tokens or self._steps + ("role" not in delta)
            if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
                self._reasoning.append(reasoning)
                self.has_reasoning = True
            # With stop strings, the count runs ahead of the text.
            self.add_text(delta.get("content") or "", 0 if self._stops else tokens)
            if reasoning or delta.get("content"):
                self._is_reasoning, self._with_text = not delta.get("content"), len(self._ids)
        self._owes_usage &= not (usage and not event["choices"])
        self.can_end = self.finished and not (self._owes_usage and self._prompt_tokens is None)

    async def continuation(self, request: Json, tokenizer: Tokenizer) -> Json:
        if not self._is_single:
            raise Unsafe
        has_default = not self._is_chat and self._steps <= DEFAULT_COMPLETION_TOKENS + 1
        if has_default and request.get("max_tokens") is None:  # To older servers, null is no limit.
            request = request | {"max_tokens": DEFAULT_COMPLETION_TOKENS}
        if self.has_tool_call or self.has_reasoning or self.text.getvalue():
            self.require_free_text(request, request.get("response_format"))
        changes = await self._by_ids(request, tokenizer)
        if changes is None:
            if self._shows_ids and self._ids:  # The caller's ids would not be the answer's.
                raise Unsafe
            changes = await self._by_text(request, tokenizer)
        has_newer = self._is_chat and request.get("max_completion_tokens") is not None
        limit = "max_completion_tokens" if has_newer else "max_tokens"
        try:
            changes |= self.lower_limit(request, limit)
            if self.finished:
                raise Complete
        except Complete:
            self._limit = request.get(limit) and int(request[limit])
            await self._count_prompt(request, tokenizer)
            raise
        if self.has_reasoning:  # Some templates leave it out of the new prompt.
            await self._count_prompt(request, tokenizer)
        self._steps = self.carried
        if request.get("min_tokens"):
            changes["min_tokens"] = max(0, int(request["min_tokens"]) - self.carried)
        return request | changes

    async def _count_prompt(self, request: Json, tokenizer: Tokenizer) -> None:
        if self._owes_usage and self._prompt_tokens is None:
            self._prompt_tokens = len(await tokenizer.render(request) or ()) or None

    async def _by_ids(self, request: Json, tokenizer: Tokenizer) -> Json | None:
        stops, self._unchecked = self._stops, ""
        if (self.has_reasoning or self.text.getvalue()) and not self._with_text:
            self._prompt_ids = None  # With `include_reasoning: false`, no chunk has ids.
        if self._prompt_ids is None or not all(map(_is_text, request.get("messages", ()))):
            return None
        if sum(map(len, stops)) > MAX_STOP_CHARS:
            return None
        # Ids without text may be half a character, or the start of a tool call. From a prompt that
        # ends in half a character, vLLM's new text starts with the whole prompt.
        count = self._with_text
        decoded = await tokenizer.decode(self._ids[:count]) if count else ""
        thought = "".join(self._reasoning)
        said = thought if self._is_reasoning else self.text.getvalue()
        while decoded and decoded.endswith("\ufffd"):
            if (count := count - 1) < self._with_text - _CHARACTER_TOKENS:
                return None
            decoded = await tokenizer.decode(self._ids[:count])
        may_call = request.get("tools") and not self._is_reasoning
        if may_call and decoded and not decoded.rstrip().endswith(said.strip()):
            return None  # A chunk of several tokens may end with a call's first.
        withheld = ""
        if stops or count < self._with_text:
            rest = decoded or ""
            if thought and not self._is_reasoning:  # It may hold the same words as the answer.
                rest = rest.partition(thought)[2]
            if said not in rest:
                return None
            withheld = rest.partition(said)[2] if said else ""
            if withheld and (may_call or self._is_reasoning):  # It needs their parser.
                return None
        shows_stop = bool(request.get("include_stop_str_in_output"))
        self.seam = Seam(sent=said, withheld=withheld, stops=stops, shows_stop=shows_stop)
        self.carried = self.in_prompt = count
        self._unchecked = said if decoded is None else ""
        self._repeated_ids = self._ids[count:].tolist()
        if not count:
            return {}
        ids = [*self._prompt_ids, *self._ids[:count]]
        return (
            {"kv_transfer_params": {"prompt_token_ids": ids}} if self._is_chat else {"prompt": ids}
        )

    async def _by_text(self, request: Json, tokenizer: Tokenizer) -> Json:
        self._prompt_ids, self._repeated_ids, text = None, [], self.text_to_carry(request)
        if self.has_reasoning and not text:  # No template can leave the reasoning open.
            raise Unsafe
        ids = await tokenizer.encode("".join([*self._reasoning, text])) if text else []
        self.count(None if ids is None else len(ids))
        self.carried = max(self.carried, len(self._reasoning) + bool(text))
        if not text:
            return {}
        if not self._is_chat:
            prompt = request["prompt"]
            prompt = prompt if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt[0]
            return {"prompt": prompt + (text if isinstance(prompt, str) else ids)}
        earlier, last = request["messages"], {"role": "assistant", "content": ""}
        if request.get("continue_final_message"):
            *earlier, last = earlier
        last = last | {"content": last["content"] + text}
        if self._reasoning:
            last["reasoning"] = "".join(self._reasoning)
        self._relabels = True  # A parser that has not seen the reasoning end takes all for it.
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        return {"messages": [*earlier, last], **flags, **showing_reasoning(request)}

    def accepts(self, opening: Json) -> bool:
        """A chat's ids are silently ignored by a vLLM that does not know the field."""
        if self._prompt_ids is None:
            return True
        if _prompt_ids(opening) != [*self._prompt_ids, *self._ids[: self.carried]]:
            self._prompt_ids = None
        return self._prompt_ids is not None

    def rewrite(self, event: Json) -> list[Json]:
        is_news = not event["choices"]
        if usage := event.get("usage"):
            self._move_back(usage)
        for part in (event, *event["choices"]):
            for name in part.keys() & {"prompt_token_ids", "prompt_text"}:
                part[name] = None
        for choice in event["choices"]:
            is_news |= self._join(choice)
        return [event | self._envelope] if is_news else []

    def _join(self, choice: Json) -> bool:
        """Return whether anything is left in it."""
        delta, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        is_token = delta.pop("role", None) is None
        text = delta.get(key) or ""
        if self._unchecked:
            self._refuse_echo("".join(delta.get(name) or "" for name in (*_REASONING, key)))
        if self._relabels:
            text = max((delta.pop(name, None) or "" for name in _REASONING), key=len) + text
        if text := self.seam.join(text, bool(choice.get("finish_reason"))):
            delta[key] = text
        elif delta.get(key):
            delta[key] = ""
        if self.seam.stop is not None:
            choice |= {"finish_reason": "stop", "stop_reason": self.seam.stop}
        ids = choice.get("token_ids") or []
        while ids and self._repeated_ids:
            if ids[0] == self._repeated_ids[0]:
                del ids[0], self._repeated_ids[0]
            elif self._shows_ids:
                raise Unsafe
            else:
                del self._ids[-len(self._repeated_ids) :], self._repeated_ids[:]
        others = (delta.get(name) for name in (*_REASONING, "tool_calls"))
        is_news = bool(text or ids or choice.get("finish_reason") or any(others))
        self._steps += is_token and not is_news
        return is_news

    def _refuse_echo(self, first: str) -> None:
        """After half a character come the prompt, the text so far and that character."""
        if first:
            if not first[1:].partition(self._unchecked)[2].isascii():
                raise Unsafe
            self._unchecked = ""

    def _move_back(self, usage: Json) -> None:
        prompt = self._prompt_tokens or max(0, usage["prompt_tokens"] - self.in_prompt)
        usage |= _usage(prompt, (usage.get("completion_tokens") or 0) + self.carried)
        details = usage.get("prompt_tokens_details") or {}
        for name in ("cached_tokens", "created_cache_tokens"):
            if details.get(name):
                details[name] = min(details[name], prompt)
                prompt -= details[name]

    def ending(self) -> bytes:
        events: list[Json] = []
        if not self.finished:
            text = self.seam.join("", is_last=True)
            choice: Json = {"delta": {"content": text}} if self._is_chat else {"text": text}
            choice |= {"logprobs": None, "finish_reason": "length"}
            events.append({"choices": [{"index": 0, **choice}]})
        if self._owes_usage and self._prompt_tokens is not None:
            by_text = max(self.carried, self._steps)
            by_text = min(by_text, self._limit or by_text)
            output = by_text if self._prompt_ids is None else len(self._ids)
            events.append({"choices": [], "usage": _usage(self._prompt_tokens, output)})
        return b"".join(self.encode(self._envelope | each) for each in events) + b"data: [DONE]\n\n"

    def encode(self, event: Json) -> bytes:
        return b"data: %b\n\n" % compact(event)


def _prompt_ids(event: Json) -> list[int] | None:
    ids = (part.get("prompt_token_ids") for part in (event, *event["choices"]))
    return next(filter(None, ids), None)


def _is_text(message: Json) -> bool:
    """vLLM ignores the ids of a chat that has media."""
    parts = message.get("content")
    return not isinstance(parts, list) or all(
        isinstance(part, str) or part.get("type") in _TEXT_PARTS for part in parts
    )


def _usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output}

"""What the client has been told, in the terms that all APIs share."""

import json
import re
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from io import StringIO
from typing import Any

from lbproxy.resume.seam import Seam
from lbproxy.resume.tokenizer import Tokenizer

Json = dict[str, Any]

_LONGEST_WORD = 32
_PART_OF_A_CHARACTER = re.compile(r"\s*+\ufffd[\s\ufffd]*+")
_UNSAFE_FIELDS = (
    *("echo", "use_beam_search", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"),
    *("structured_outputs", "structural_tag", "kv_transfer_params"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("previous_response_id", "background"),
)


class Unsafe(Exception):
    """A continuation might not be the rest of this answer."""


UNREADABLE = (Unsafe, ValueError, TypeError, LookupError, AttributeError, OverflowError)
"""What a request or an event raises if its shape is not the one that vLLM has."""


class Complete(Exception):
    """Nothing is left to generate: `Transcript.ending` has the rest."""


class Transcript(ABC):
    def __init__(self) -> None:
        self.finished = False  # The model has stopped,
        self.ended = False  # and the stream has had its last event.
        self.can_end = False  # Whether `ending` lacks nothing that the caller asked for.
        self.has_tool_call = self.has_reasoning = False
        self.text, self.seam = StringIO(), Seam()
        self.carried = 0
        """The tokens of the answer that the continuation does not generate."""
        self.in_prompt = 0
        """What they add to its prompt. Text may be tokenized otherwise than it was generated."""
        # After each piece of the text: its length, and the tokens that it has taken at least.
        self._ends, self._counts = array("q", [0]), array("q", [0])
        self._kept = 0
        self._repeats_words = False

    @abstractmethod
    def take(self, event: Json) -> None:
        """Note an event that the client has been sent."""

    @abstractmethod
    async def continuation(self, request: Json, tokenizer: Tokenizer) -> Json:
        """The request for the rest. Raises `Unsafe` or `Complete`."""

    def accepts(self, opening: Json) -> bool:
        """Whether the continuation's first event shows the right prompt. If not, ask anew."""
        return True

    @abstractmethod
    def rewrite(self, event: Json) -> list[Json]:
        """What the client is to get for an event of the continuation. Raises `Unsafe`."""

    def ending(self) -> bytes:
        """The events that a complete answer still lacks."""
        return b""

    def encode(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), compact(event))

    def add_text(self, text: str, tokens_so_far: int = 0) -> None:
        if text:
            self._ends.append(self._ends[-1] + self.text.write(text))
            self._counts.append(max(self._counts[-1] + 1, tokens_so_far))

    def text_to_carry(self, request: Json) -> str:
        """Without white space at its end, which templates trim and tokenizers merge.

        Withholding text for stop strings leaves half a word, which misleads a model. That goes
        too, where the model is sure to write it again.
        """
        text = self.text.getvalue()
        kept = text if text[-1:] == " " and text[-2:-1].strip() else text.rstrip()
        repeated = text[len(text.rstrip()) :]
        has_stops = request.get("stop") or request.get("stop_sequences")
        if has_stops and request.get("temperature") == 0:
            words = "".join(text.rstrip().rsplit(None, 1)[:-1])
            if len(text) - len(words) <= _LONGEST_WORD:
                kept, repeated = words, text[len(words) :]
        # From a prompt that seems to end in half a character, vLLM's text starts with the prompt.
        if tail := _PART_OF_A_CHARACTER.match(kept[::-1]):
            kept = kept[: -tail.end()]
            repeated = text[len(kept) :]
        self.seam, self._repeats_words = Seam(repeated), bool(repeated.strip())
        self._kept = len(kept)
        return kept

    def count(self, tokens: int | None) -> None:
        """Count the carried text. An event has at least one token, and usually just one."""
        last = bisect_right(self._ends, self._kept) - 1
        pieces = self._counts[last] + (self._ends[last] < self._kept and not self._repeats_words)
        self.in_prompt = pieces if tokens is None else tokens
        self.carried = self.in_prompt if self._repeats_words else max(pieces, self.in_prompt)

    def lower_limit(self, request: Json, name: str) -> Json:
        if request.get(name) is None:
            return {}
        if (left := int(request[name]) - self.carried) <= 0:
            raise Complete
        return {name: left}

    def require_free_text(self, request: Json, output_format: Json | None) -> None:
        """A grammar starts over in a new request, and so does the parser of tool calls."""
        choice = request.get("tool_choice") or "auto"
        if (
            self.has_tool_call
            or (choice.get("type") if isinstance(choice, dict) else choice) not in ("auto", "none")
            or (output_format or {}).get("type", "text") != "text"
            or any(request.get(name) for name in _UNSAFE_FIELDS)
        ):
            raise Unsafe


def showing_reasoning(request: Json) -> Json:
    """A parser may take the rest of a text for reasoning, and must not drop it."""
    return {} if request.get("include_reasoning", True) else {"include_reasoning": True}


def compact(value: Json) -> bytes:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeEncodeError:  # A lone surrogate.
        return json.dumps(value, separators=(",", ":")).encode()

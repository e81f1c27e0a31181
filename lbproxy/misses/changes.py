"""Finds the text that a prompt repeats after it has stopped matching every earlier one.

It needs no session id. A conversation is known again by how its earlier turns ended, and shared
instructions by samples of their text. Each tenant and model is compared only with itself.
"""

from bisect import bisect_right
from enum import StrEnum
from typing import NamedTuple

import msgspec

from lbproxy.recent import Recent
from lbproxy.scheduler.prompt import Prompt
from lbproxy.vllm.outline import Outline, Section

# At 100 requests a second, a turn is remembered for at least 4 minutes.
KEPT_TURNS, KEPT_SAMPLES = 25_000, 25_000


class Part(StrEnum):
    """The part of a prompt that differs."""

    OPTIONS = "options"
    SYSTEM = "system"
    TOOLS = "tools"
    MESSAGE = "message"
    LATE_SYSTEM = "late_system"  # A system message that the chat template moves to the front.


_HEAD = (Part.OPTIONS, Part.SYSTEM, Part.TOOLS)  # As in `Outline.head`.


class Change(NamedTuple):
    """Tokens that had been sent before, and what now differs ahead of them."""

    tokens: int
    part: Part
    message: int | None = None

    @property
    def place(self) -> str:
        """As the log line gives it."""
        return self.part.value if self.message is None else f"message:{self.message}"


class Forgotten(NamedTuple):
    """Nothing differs in these leading tokens: they only match no longer in the prefix index."""

    tokens: int


class _Earlier(msgspec.Struct, gc=False):
    """What is kept of a prompt, under the hashes of its turns and samples."""

    head: tuple[int, int, int]
    blocks: int
    last_block: int

    def is_prefix_of(self, prompt: Prompt) -> bool:
        return prompt.blocks[self.blocks - 1 : self.blocks] == [self.last_block]


class Changes:
    """Remembers the latest prompts by their outlines.

    In both methods, an earlier prompt started with the same `matched` tokens as this one.
    """

    def __init__(self) -> None:
        self.turns: Recent[int, _Earlier] = Recent(KEPT_TURNS)
        self.samples: Recent[int, _Earlier] = Recent(KEPT_SAMPLES)

    def remember(self, prompt: Prompt, outline: Outline, matched: int) -> None:
        scope = _scope(prompt)
        this = _Earlier(outline.head, len(prompt.blocks), prompt.blocks[-1])
        ends = outline.message_ends
        self.turns.put([scope ^ turn for turn, at in outline.turns if ends[at] > matched], this)
        if matched < outline.opening.end:
            for section in (outline.system, outline.tools, outline.opening):
                for samples in section.samples_after(matched):
                    self.samples.put([scope ^ sample for sample in samples], this)

    def find(self, prompt: Prompt, outline: Outline, matched: int) -> Change | Forgotten | None:
        # A prompt that differs only in its last block has nothing behind the difference.
        if bisect_right(prompt.block_ends, matched) >= len(prompt.blocks) - 1:
            return None
        return _Search(self, prompt, outline, matched).run()


class _Search:
    """Compares one prompt with those that are remembered."""

    def __init__(self, known: Changes, prompt: Prompt, outline: Outline, matched: int) -> None:
        self._known, self._prompt, self._outline, self._matched = known, prompt, outline, matched
        self._scope = _scope(prompt)
        # The difference is somewhere in the first unmatched block. A sample from that block may
        # lie before it, and so proves nothing.
        self._past_difference = prompt.block_ends[bisect_right(prompt.block_ends, matched)]

    def run(self) -> Change | Forgotten | None:
        if (last_turn := self._last_turn()) is None:
            return self._in_instructions()
        (earlier, end), outline, matched = last_turn, self._outline, self._matched
        if earlier.is_prefix_of(self._prompt):
            return Forgotten(end)
        # The messages between the opening and that turn are not sampled, and count as repeated.
        tokens = end - matched
        for section in (outline.system, outline.tools, outline.opening):
            share, _ = self._repeated(section) or (1, None)
            tokens -= round((1 - share) * section.tokens_after(matched))
        for part, was, now in zip(_HEAD, earlier.head, outline.head, strict=True):
            if was != now:
                return Change(tokens, part)
        return Change(tokens, Part.MESSAGE, bisect_right(outline.message_ends, matched))

    def _last_turn(self) -> tuple[_Earlier, int] | None:
        """The conversation's latest earlier prompt, and the token at which it ends in this one."""
        outline, ends, turns = self._outline, self._outline.message_ends, self._known.turns
        seen = {
            ending: (earlier, ends[message])
            for ending, message in reversed(outline.turns)
            if ends[message] > self._matched and (earlier := turns.get(self._scope ^ ending))
        }
        if not seen:
            return None
        earlier, end = max(seen.values(), key=lambda turn: turn[1])
        if len(seen) > 1:
            return earlier, end
        # One turn may agree by chance, as unrelated chats can end in the same words. It counts
        # only if the conversation also opens as an earlier one did.
        if end == ends[-1] and earlier.head == outline.head:
            return None
        if end == outline.opening.end or self._matched >= outline.opening.end:
            return earlier, end
        share, _ = self._repeated(outline.opening) or (0, None)
        return (earlier, end) if share > 0.5 else None

    def _in_instructions(self) -> Change | None:
        """For a new conversation, which can repeat only what many conversations start with."""
        outline, tokens = self._outline, 0
        if outline.tools.end:
            part = Part.SYSTEM if self._matched < outline.system.end else Part.TOOLS
            sections = [outline.system, outline.tools]
        else:  # Without a system text, the instructions are in the first message.
            part, sections = Part.MESSAGE, [outline.opening]
        for section in sections:
            share, earlier = self._repeated(section) or (0, None)
            # Other options may be another caller's `cache_salt`, which is meant to share nothing.
            if earlier is None or earlier.head[0] != outline.head[0]:
                continue
            if part is Part.MESSAGE:
                differs = not earlier.is_prefix_of(self._prompt)
            else:
                differs = earlier.head != outline.head
            tokens += round(share * section.tokens_after(self._matched)) * differs
        return Change(tokens, part, 0 if part is Part.MESSAGE else None) if tokens else None

    def _repeated(self, section: Section) -> tuple[float, _Earlier | None] | None:
        """How much of it was sent before, and a prompt that had some. None without a sample."""
        best = None
        # The tools' samples are their names, which count wherever in them the difference is.
        start = self._past_difference if section.step else self._matched
        for samples in filter(None, section.samples_after(start)):
            found = self._known.samples.get_all([self._scope ^ sample for sample in samples])
            if best is None or len(found) / len(samples) > best[0]:
                best = len(found) / len(samples), found[-1] if found else None
            if len(found) == len(samples):
                break
        return best


def _scope(prompt: Prompt) -> int:
    return hash((prompt.tenant, prompt.model))

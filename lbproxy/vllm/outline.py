"""A prompt's parts, and hashes of them that do not depend on what comes before.

A prompt's block hashes are chained, so after the first difference they say nothing. These say
which of the later text has been sent before, and so why it missed the cache. They are hashes of a
few short samples, so a long prompt costs no more than a short one.
"""

from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest as xxh3

from lbproxy.recent import Recent

# A prompt up to this size, which a body of 1 KB stays under, has no outline: its prefill takes a
# few milliseconds, and explaining it would add about a tenth to its request's CPU.
TINY_TOKENS = 300
# At most, from each end of a text. The first measures how much of the instructions is repeated. The
# second only has to tell a first message that is known from one that is new.
SAMPLES, OPENING_SAMPLES = 6, 3
SAMPLE_CHARS = 48  # About ten words, which unrelated texts do not share by chance.
TURNS = 3  # This one and two before it: one alone may agree with another chat's by chance.
_LEAST_STRIDE = 64
_MAX_MESSAGES = 256  # How far back those turns are looked for.
_MAX_PARTS = 64
_KEPT_OPENINGS = 1024  # About 2 KB each.
_BODY_FIELDS = ("content", "text", "tool_calls", "function", "arguments", "output", "thinking")


class Section(msgspec.Struct, gc=False, array_like=True):
    """A stretch of a prompt, with hashes of samples of it, in the order of the text."""

    start: int
    end: int
    """Both are in tokens from the start of the prompt."""
    from_start: list[int] = []
    from_end: list[int] = []
    """Measured from its end, so they stay the same when its first words change their length."""
    step: float = 0
    """The distance between two samples, as a share of the text. 0 if they have no order."""

    def samples_after(self, token: int) -> tuple[list[int], ...]:
        """What is left of each list from this token on."""
        if token >= self.end:
            return ()
        if token <= self.start or not self.step:
            return self.from_start, self.from_end
        before = (token - self.start) / (self.end - self.start)
        skipped, kept = int(before / self.step), int((1 - before) / self.step)
        return self.from_start[skipped:], self.from_end[-kept:] if kept else []

    def tokens_after(self, token: int) -> int:
        return max(0, self.end - max(self.start, token))


class Outline(msgspec.Struct, gc=False, array_like=True):
    """What is needed to tell where a prompt differs from an earlier one. It has no text."""

    head: tuple[int, int, int]
    """The chained hash after the options, after the system text, and after the tools."""
    system: Section
    tools: Section
    opening: Section
    """The first message after those, or a plain prompt."""
    message_ends: list[int]
    """In tokens, for each of the request's messages."""
    turns: list[tuple[int, int]]
    """For each of the last turns, the latest first: a hash of its last two messages, and the last
    one's number. A turn ends where the model is asked to speak."""
    late_system: int | None = None
    """The number of a system message that the latest turn has added among the others."""


class Layout(NamedTuple):
    """Where hashing a prompt found its parts to end."""

    head: tuple[int, int, int]
    system_end: int
    tools_end: int
    opening: int
    """The number of the first message that is not part of the system text."""
    message_ends: list[int]
    opening_end: int
    opening_hash: int
    """The chained hash at the end of that message, or of a plain prompt."""


# Each turn of a conversation opens as the one before did, so that is sampled only once.
_openings: Recent[tuple[int, int], tuple[Section, Section, Section]] = Recent(_KEPT_OPENINGS)


def outline(fields: dict[str, Any], messages: list[Any], layout: Layout) -> Outline:
    """`messages` is empty for a plain prompt."""
    key = layout.opening_hash, layout.opening_end
    if (sections := _openings.get(key)) is None:
        _openings.put([key], sections := _sample_opening(fields, messages, layout))
    turns, late_system = _last_turns(messages, layout.opening)
    return Outline(layout.head, *sections, layout.message_ends, turns, late_system)


def _sample_opening(
    fields: dict[str, Any], messages: list[Any], layout: Layout
) -> tuple[Section, Section, Section]:
    """The system text, the tools, and the first message after them."""
    _, system_end, tools_end, first, _, end, _ = layout
    system = _text_of(fields.get("system") or fields.get("instructions"))
    for message in messages[: min(first, _MAX_PARTS)]:
        system += _text_of(message)
    plain = fields.get("prompt") or fields.get("input")
    text = _text_of(messages[first] if first < len(messages) else plain)
    opening = _sampled(text, tools_end, end, OPENING_SAMPLES if tools_end else SAMPLES)
    tools = Section(system_end, tools_end, _tool_samples(fields) if tools_end > system_end else [])
    return _sampled(system, 0, system_end, SAMPLES), tools, opening


def _text_of(value: Any) -> str:
    """Of a text, a list of parts, or a message."""
    if type(value) is dict:
        value = value.get("content")
    if type(value) is list:
        texts = (part.get("text") for part in value[:_MAX_PARTS] if type(part) is dict)
        return "".join(text for text in texts if type(text) is str)
    return value if type(value) is str else ""


def _sampled(text: str, start: int, end: int, most: int) -> Section:
    # A power of two, so that a text that grows or shrinks is sampled at the same distances.
    stride = max(_LEAST_STRIDE, 1 << (len(text) // (most + 1)).bit_length())
    if not (offsets := range(stride, len(text) - SAMPLE_CHARS, stride)):
        return Section(start, end)
    from_end = range(len(text) - stride * len(offsets), len(text), stride)
    return Section(
        start, end, _samples(text, offsets), _samples(text, from_end), stride / len(text)
    )


def _samples(text: str, offsets: range) -> list[int]:
    """A sample starts at the next line if one is near, which a shift of a few words keeps."""
    hashes, reach = [], offsets.step // 2
    for offset in offsets:
        if 0 <= (line := text.find("\n", offset, offset + reach)) < len(text) - SAMPLE_CHARS:
            offset = line
        hashes.append(xxh3(text[offset : offset + SAMPLE_CHARS].encode("utf-8", "surrogatepass")))
    return hashes


def _tool_samples(fields: dict[str, Any]) -> list[int]:
    """They stand for the tools by their names, and for the documents, in any order."""
    tools, documents = fields.get("tools"), fields.get("documents")
    names = [*map(_name_of, tools[:_MAX_MESSAGES])] if type(tools) is list else []
    if type(documents) is list:
        names += map(_gist, documents[:_MAX_PARTS])
    return [xxh3(name.encode("utf-8", "surrogatepass")) for name in sorted(names)[:SAMPLES]]


def _name_of(tool: Any) -> str:
    if type(tool) is dict and type(function := tool.get("function", tool)) is dict:
        return name if type(name := function.get("name")) is str else ""
    return ""


def _last_turns(messages: list[Any], first: int) -> tuple[list[tuple[int, int]], int | None]:
    turns: list[tuple[int, int]] = []
    late_system, model_speaks_next = None, True
    for number in range(len(messages) - 1, max(first, len(messages) - _MAX_MESSAGES) - 1, -1):
        if type(message := messages[number]) is not dict:
            break
        # Of the Responses API's items without a role, only a tool's output is not the model's.
        role, kind = message.get("role"), message.get("type")
        is_models = role == "assistant" if role else type(kind) is str and kind[-6:] != "output"
        if model_speaks_next and not is_models:
            # With the message before it, since many conversations say "continue".
            ending = _gist(message) + (_gist(messages[number - 1]) if number > first else "")
            turns.append((xxh3(ending.encode("utf-8", "surrogatepass")), number))
            if len(turns) == TURNS:
                break
        if role == "system" and len(turns) < 2:
            late_system = number
        model_speaks_next = is_models
    return turns, late_system


def _gist(value: Any) -> str:
    """The start, the end and the length of the last text in a message."""
    while type(value) is not str:
        if type(value) is list and value:
            value = value[-1]
        elif type(value) is dict:
            value = value.get("content") or next(filter(None, map(value.get, _BODY_FIELDS)), "")
        else:
            return ""
    return f"{value[:SAMPLE_CHARS]}{value[-SAMPLE_CHARS:]}{len(value)}"

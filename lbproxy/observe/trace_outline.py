"""A prompt's outline as the trace log stores it, with hashes in hexadecimal."""

from typing import Annotated, Self

import msgspec

from lbproxy.vllm.outline import Outline, Section

_Hash = Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{16}$")]
_Count = Annotated[int, msgspec.Meta(ge=0)]


class LoggedSection(msgspec.Struct, omit_defaults=True):
    """A `Section`. It starts where the one before it ends."""

    end: _Count
    from_start: list[_Hash] = []
    from_end: list[_Hash] = []
    step: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0

    @classmethod
    def of(cls, section: Section) -> Self:
        samples = ([*map(_hex, each)] for each in (section.from_start, section.from_end))
        return cls(section.end, next(samples), next(samples), section.step)

    def section(self, start: int) -> Section:
        if 0 < self.step * (len(self.from_start) + 2) < 1:
            raise ValueError("the samples in `outline` must span their text")
        samples = ([*map(_number, each)] for each in (self.from_start, self.from_end))
        return Section(start, self.end, next(samples), next(samples), self.step)


class LoggedOutline(msgspec.Struct, omit_defaults=True):
    """An `Outline`. Users keep these rows, so fields may be added but never changed."""

    head: tuple[_Hash, _Hash, _Hash]
    system: LoggedSection
    tools: LoggedSection
    opening: LoggedSection
    message_ends: list[_Count]
    turns: list[tuple[_Hash, _Count]]
    late_system: _Count | None = None

    @classmethod
    def of(cls, outline: Outline) -> Self:
        options, system, tools = map(_hex, outline.head)
        return cls(
            (options, system, tools),
            LoggedSection.of(outline.system),
            LoggedSection.of(outline.tools),
            LoggedSection.of(outline.opening),
            outline.message_ends,
            [(_hex(ending), message) for ending, message in outline.turns],
            outline.late_system,
        )

    def outline(self, tokens: int) -> Outline:
        """Raise ValueError if it cannot be that of a prompt with so many tokens."""
        sections = [self.system.end, self.tools.end, self.opening.end]
        if any(
            ends != sorted(ends) for ends in ([*sections, tokens], [*self.message_ends, tokens])
        ):
            raise ValueError("the ends in `outline` must rise to `prompt_tokens`")
        if any(message >= len(self.message_ends) for _, message in self.turns):
            raise ValueError("a turn in `outline` names a message that it does not have")
        options, system, tools = map(_number, self.head)
        return Outline(
            (options, system, tools),
            self.system.section(0),
            self.tools.section(self.system.end),
            self.opening.section(self.tools.end),
            self.message_ends,
            [(_number(ending), message) for ending, message in self.turns],
            self.late_system,
        )


def _hex(digest: int) -> str:
    return f"{digest:016x}"


def _number(text: str) -> int:
    return int(text, 16)

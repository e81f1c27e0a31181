"""A prompt's parts, and hashes of them that do not depend on what comes before.

A prompt's block hashes are chained, so after the first difference they say nothing. These say
which of the later text has been sent before, and so why it missed the cache.
"""

import msgspec


class Section(msgspec.Struct, gc=False, array_like=True):
    """A stretch of a prompt, with hashes of short samples of it at even distances."""

    start: int
    end: int
    """Both are in tokens from the start of the prompt."""
    from_start: list[int]
    from_end: list[int]
    """Measured from its end, so that they hold when its first words change their length."""


class Outline(msgspec.Struct, gc=False, array_like=True):
    """What is needed to tell where a prompt differs from an earlier one. It holds no text."""

    head: tuple[int, int, int]
    """The chained hash after the options, after the system text, and after the tools."""
    system: Section
    tools: Section
    opening: Section
    """The first message after those, or a plain prompt."""
    message_ends: list[int]
    """In tokens, for each of the request's messages."""
    turns: list[tuple[int, int]]
    """For each of the last few turns, the latest first: a hash of how it ended, and its last
    message's number. A turn ends where the model is asked to speak."""
    late_system: int | None
    """The number of the last system message that stands among the others."""

"""The commonest reasons for which vLLM refuses a body, so that Explain does not promise an answer.

Only vLLM knows them all. Whatever passes here may still be refused there.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from lbproxy.scheduler.prompt import Prompt

_AtLeast1 = Annotated[int, Meta(ge=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class _Message(msgspec.Struct):
    """One of `messages`."""

    role: str
    content: str | list[Any] | None = None


class _Body(msgspec.Struct):
    """The fields that vLLM's APIs for generating have in common, with its limits on them."""

    messages: Annotated[list[_Message], Meta(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None  # A completion may echo and add none.
    max_completion_tokens: _AtLeast1 | None = None
    n: _AtLeast1 | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


def fault_of(fields: dict[str, Any], prompt: Prompt, context: int | None) -> str | None:
    """`context` is the model's longest, if its backends tell."""
    try:
        body = msgspec.convert(fields, _Body, strict=False)  # vLLM too takes "1" for 1.
    except msgspec.ValidationError as error:
        return f"{str(error).replace('`$.', '`')}."
    if not (prompt.blocks or body.messages or fields.get("prompt_embeds")):
        return "It has no prompt: no `messages`, `prompt` or `input`."
    if body.messages and body.max_tokens == 0:
        return "`max_tokens` must be at least 1."
    if body.stream_options and not body.stream:
        return "`stream_options` needs `stream`."
    if context and (tokens := prompt.tokens + (prompt.max_tokens or 0)) > context:
        return (
            f"With its output limit it takes about {tokens:,} tokens, "
            f"and the model's context is {context:,}."
        )
    return None

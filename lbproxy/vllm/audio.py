"""Transcriptions and translations, whose requests are forms."""

from typing import Annotated

import msgspec

from lbproxy.vllm.api import Event, EventKind, StreamEditor
from lbproxy.vllm.chat import Chunk
from lbproxy.vllm.other import Other, OtherReader
from lbproxy.vllm.sse import Json
from lbproxy.vllm.usage import Usage
from lbproxy.vllm.values import is_true


class _Answer(Chunk):
    """With `response_format=verbose_json`, it has the audio's length in place of usage."""

    duration: Annotated[float, msgspec.Meta(ge=0, lt=1e9)] | None = None


class _AudioReader(OtherReader):
    """Also takes that length for usage."""

    decoder = msgspec.json.Decoder(_Answer, strict=False)  # Older servers write it as a string.

    def judge_body(self, body: Chunk) -> None:
        super().judge_body(body)
        if self.usage is None and isinstance(body, _Answer) and body.duration is not None:
            self.usage = Usage(audio_seconds=body.duration)


class _UsageHider(StreamEditor):
    """Asks for a stream's usage, and keeps it from the caller."""

    def __init__(self) -> None:
        self.request_changes = {
            "stream_include_usage": True,
            "stream_continuous_usage_stats": False,
        }

    def edit(self, events: list[Event]) -> bytes:
        return super().edit([event for event in events if event.kind is not EventKind.USAGE])


class Audio(Other):
    """Both routes that take an upload."""

    def reader(self) -> _AudioReader:
        return _AudioReader()

    def editor(self, request: Json, wants_token_ids: bool) -> StreamEditor:
        return StreamEditor() if is_true(request.get("stream_include_usage")) else _UsageHider()

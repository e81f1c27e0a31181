"""Every other route: pooling, tokenizing, stored responses and the operator's own."""

from lbproxy.vllm.api import Api, EventKind, StreamEditor
from lbproxy.vllm.chat import Chunk, ChunkEditor, ChunkReader
from lbproxy.vllm.sse import Json
from lbproxy.vllm.usage import read_usage


class OtherReader(ChunkReader):
    """Finds usage and errors. Nothing else is known of such a stream, so the rest is output."""

    def classify(self, name: str, event: Chunk) -> EventKind:
        kind = super().classify(name, event)
        if event.choices is None:
            self._find_usage(event)
        return kind if kind in (EventKind.FAILURE, EventKind.USAGE) else EventKind.OUTPUT

    def judge_body(self, body: Chunk) -> None:
        super().judge_body(body)
        self._find_usage(body)

    def _find_usage(self, payload: Chunk) -> None:
        nested = payload.meta.billed_units if payload.meta else (payload.response or payload).usage
        self.usage = self._latest_usage = (
            read_usage(payload.usage) or read_usage(nested) or self.usage
        )


class Other(Api):
    """A route whose answers are passed on as they are."""

    path = ""
    generates = False
    names_aborts = True

    def reader(self) -> OtherReader:
        return OtherReader()


class Generate(Other):
    """vLLM's route for token ids in and out. Like a chat, its stream has usage only on request."""

    path = "/inference/v1/generate"

    def editor(self, request: Json, wants_token_ids: bool) -> StreamEditor:
        return ChunkEditor(request, wants_token_ids=False)

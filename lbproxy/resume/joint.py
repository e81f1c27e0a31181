"""Passes a continuation's events on as the rest of the first stream."""

import json

from lbproxy.dispatch.contract import Usage
from lbproxy.proxy import events
from lbproxy.proxy.upstream_response import Sink, UpstreamResponse
from lbproxy.resume.transcript import UNREADABLE, Transcript


class Joint(Sink):
    def __init__(self, transcript: Transcript, answer: UpstreamResponse, sink: Sink) -> None:
        self._transcript, self._answer, self._sink = transcript, answer, sink
        self.is_broken = False
        self.usage: Usage | None = None

    def write(self, data: bytes) -> bool:
        shown: list[bytes] = []
        try:
            for _, event in events.split(data):
                shown += self._rewrite(event)
                if self._transcript.seam.stop is not None:
                    self._answer.leave()
                    break
        except UNREADABLE:
            self.is_broken = True
            self._answer.leave()
        data = b"".join(shown)
        self.usage = events.usage(data) or self.usage
        return self._sink.write(data)

    async def drain(self) -> None:
        await self._sink.drain()

    def _rewrite(self, event: bytes) -> list[bytes]:
        transcript, data = self._transcript, events.data_of(event)
        if not data or data.startswith(b"[DONE]"):
            transcript.ended |= bool(data)
            return [event]
        fields = json.loads(data)
        if fields.get("error") or fields.get("type") == "error":
            return [event]
        rewritten = transcript.rewrite(fields)
        for each in rewritten:
            transcript.take(each)
        return [transcript.encode(each) for each in rewritten]

"""Continues a cut stream until it is whole, or cannot be."""

import asyncio
import json
import logging

from msgspec.structs import replace

from lbproxy.dispatch.contract import Lease
from lbproxy.dispatch.failures import ASKED_FOR
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.proxy.attempts import Attempts
from lbproxy.proxy.backends import Backends
from lbproxy.proxy.client_response import ClientResponse
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.proxy.upstream_response import UpstreamResponse
from lbproxy.resume.backend import LeasedBackend, Unproven
from lbproxy.resume.chat import ChatTranscript, CompletionTranscript
from lbproxy.resume.continuation import Continuation, Method, methods_for
from lbproxy.resume.messages import MessageTranscript
from lbproxy.resume.recording import StreamRecording
from lbproxy.resume.responses import ResponseTranscript
from lbproxy.resume.transcript import Transcript
from lbproxy.vllm.api import StreamEditor
from lbproxy.vllm.apis import CHAT
from lbproxy.vllm.chat import Chat, ChunkEditor, Completions
from lbproxy.vllm.decode import PartialFields, decode_object
from lbproxy.vllm.messages import Messages
from lbproxy.vllm.responses import Responses
from lbproxy.vllm.sse import DATA_LINE, Json, encode_json
from lbproxy.vllm.stream_parser import State
from lbproxy.vllm.usage import Usage, read_usage

log = logging.getLogger(__name__)

_RESUMABLE = (Chat.path, Completions.path, Messages.path, Responses.path)
_PIECES_PER_TURN = 256  # A server's death cuts hundreds of streams at once, and others flow on.


def can_resume(request: UpstreamRequest) -> bool:
    return request.needs.prompt.stream and request.route.api.path in _RESUMABLE


class Resumption:
    """Everything that happens to one stream after its first cut."""

    def __init__(
        self,
        request: UpstreamRequest,
        cut: UpstreamResponse,
        client: ClientResponse,
        editor: StreamEditor,
        backends: Backends,
    ) -> None:
        self._cut, self._client, self._editor, self._backends = cut, client, editor, backends
        self._request = request.for_proxy(request.body, replace(request.needs, resumes=True))
        self.results: tuple[str, ...] = ()
        """What came of each cut, for the metrics."""
        self._relayed: Continuation | None = None  # The latest that the client has had some of.
        self._is_whole = False

    @property
    def has_output(self) -> bool:
        return self._relayed is not None

    def usage(self) -> tuple[Usage | None, int]:
        """What was used, and an estimate of the output in case that lacks it."""
        if self._relayed is None:
            return self._cut.parser.reader.usage, self._cut.estimate_output()
        usage = read_usage(json.dumps(self._relayed.usage())) or Usage()
        return usage if self._is_whole else replace(usage, output=None), usage.output or 0

    async def run(self, recording: StreamRecording, attempts: Attempts) -> bool:
        """Return whether the client now has a whole answer."""
        try:
            if self._cut.lease.outcome is Outcome.ABORTED_BY_ADMIN:
                raise ProxyError(503, ASKED_FOR, "")
            transcript = await self._read(recording)
            while not self._is_whole:
                await self._continue(transcript, attempts)
            return True
        except Unproven as reason:
            log.debug("Request %s is not resumed: %s", self._client.headers["x-request-id"], reason)
            self.results += ("unsafe" if recording.request else "not_kept",)
        except ProxyError as error:
            self.results += ("asked_for" if error.code == ASKED_FOR else "failed",)
        return False

    async def _read(self, recording: StreamRecording) -> Transcript:
        pieces, recording.pieces = recording.pieces, []
        request = await decode_object(recording.request) if recording.request else None
        if request is None or isinstance(request, PartialFields):
            raise Unproven("its request was not kept whole")
        transcript = self._new_transcript(request)
        for count, piece in enumerate(pieces, 1):
            for data in DATA_LINE.findall(piece):
                try:
                    event = json.loads(data)
                except ValueError:
                    raise Unproven("an event is not JSON") from None
                transcript.take(event)
            if count % _PIECES_PER_TURN == 0:
                await asyncio.sleep(0)
        return transcript

    def _new_transcript(self, request: Json) -> Transcript:
        editor, path = self._editor, self._request.route.api.path
        if isinstance(editor, ChunkEditor):
            kind = ChatTranscript if path == Chat.path else CompletionTranscript
            return kind(request, editor.hides_token_ids, editor.hides_usage)
        return MessageTranscript(request) if path == Messages.path else ResponseTranscript(request)

    async def _continue(self, transcript: Transcript, attempts: Attempts) -> None:
        """Try each method in turn, until one is proven. Return when that one ends, in any way."""
        methods, relayed = methods_for(transcript), self._relayed
        for method in methods:
            try:
                return await self._try(transcript, method, attempts)
            except Unproven:
                if method is methods[-1] or self._relayed is not relayed:
                    raise
        return None

    async def _try(self, transcript: Transcript, method: Method, attempts: Attempts) -> None:
        cut, relayed = self._request, self._relayed
        request = replace(cut, route=cut.route._replace(api=CHAT), target=transcript.path.encode())
        continuation: Continuation

        async def prepare(lease: Lease) -> UpstreamRequest:
            nonlocal continuation
            continuation = Continuation(transcript, method)
            body = await continuation.request(LeasedBackend(self._backends, lease, cut))
            request.body.replace(encode_json(body))
            return request

        async def deliver(response: UpstreamResponse) -> None:
            request.body.drop()
            backend = LeasedBackend(self._backends, response.lease, cut)
            while events := await response.next_events():
                if await continuation.prove(events, backend):
                    return await self._relay(continuation, response)
            return None

        response = await attempts.run(request, deliver, prepare=prepare)
        if self._is_whole:
            return
        if not response.parser.has_begun or response.lease.outcome is Outcome.PASSED:
            raise response.error()
        if response.lease.outcome is Outcome.ABORTED_BY_ADMIN:
            raise ProxyError(503, ASKED_FOR, "")
        if self._relayed is relayed and not response.parser.failure:
            raise Unproven("the rest has ended without any output")

    async def _relay(self, continuation: Continuation, response: UpstreamResponse) -> None:
        shown = continuation.splice([])
        self._relayed, self.results = continuation, (*self.results, "resumed")
        while True:
            parser = response.parser
            if continuation.has_met_stop or (
                parser.state is State.COMPLETE and not parser.released
            ):
                shown += continuation.ending()
                self._is_whole = self._client.is_whole = True
            await self._client.write(self._editor.edit(shown))
            if self._is_whole or not (events := await response.next_events()):
                return
            shown = continuation.splice(events)

"""The loop that continues a stream until it is whole, or cannot be."""

import asyncio
import json
import re
from itertools import chain

import msgspec

from lbproxy.dispatch.contract import Lease, Outcome, Ticket
from lbproxy.dispatch.failures import ASKED_FOR
from lbproxy.errors import ProxyError
from lbproxy.proxy import events
from lbproxy.proxy.attempt import Forwarder
from lbproxy.proxy.client_response import ClientResponse
from lbproxy.proxy.routes import Api
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.proxy.upstream_response import Sink, UpstreamResponse, failure_of, no_answer
from lbproxy.resume.chunks import Chunks
from lbproxy.resume.ids import WithoutIds
from lbproxy.resume.joint import Joint
from lbproxy.resume.messages import Messages
from lbproxy.resume.responses import Responses
from lbproxy.resume.tape import Tape
from lbproxy.resume.tokenizer import Tokenizer
from lbproxy.resume.transcript import (
    UNREADABLE,
    Complete,
    Json,
    Transcript,
    Unsafe,
    compact,
)
from lbproxy.vllm.decode import Outline, decode_object

CUTS = (Outcome.CUT, Outcome.HALTED)
_EVENTS_PER_TURN = 256  # A server's death cuts hundreds of streams at once, and others flow on.
_DATA = re.compile(rb"(?<![^\r\n])data: ?([^\r\n]*)")


class Resumption:
    def __init__(
        self,
        forwarder: Forwarder,
        call: UpstreamRequest,
        ticket: Ticket,
        reply: ClientResponse,
        sink: Sink,
        tape: Tape,
    ) -> None:
        self._forwarder, self._ticket, self._reply, self._tape = forwarder, ticket, reply, tape
        needs = msgspec.structs.replace(call.needs, resumes=True)
        self._call = msgspec.structs.replace(call, needs=needs)
        self._sink = self._client = sink
        self._transcript: Transcript | None = None

    async def run(self, cut: UpstreamResponse) -> None:
        """End the reply: whole, or as the last backend left it."""
        self._answer, record = cut, self._ticket.record
        try:
            transcript = self._transcript = await self._read_tape()
            while not (transcript.ended or transcript.can_end):
                if await self._continue(transcript):
                    return self._reply.conclude(self._answer, self._sink)
            outcome = "resumed"
        except Complete:
            outcome = "resumed"
        except UNREADABLE:
            outcome = "unsafe" if self._tape.request else "not_kept"
        except ProxyError as refusal:
            outcome = "asked_for" if refusal.code == ASKED_FOR else "failed"
        if self._transcript and (outcome == "resumed" or self._transcript.finished):
            return self._end(self._transcript)
        record.resumes += (outcome,)
        if not (self._answer.flaw or self._answer.failure):
            raise no_answer(Outcome.DROPPED)
        asked_for = outcome == "asked_for" or (
            self._transcript is None and await was_asked_for(self._ticket, self._answer)
        )
        return self._reply.conclude(self._answer, self._sink, asked_for)

    def _end(self, transcript: Transcript) -> None:
        record, lease = self._ticket.record, self._answer.lease
        record.error, record.resumes = None, record.resumes or ("resumed",)
        if not transcript.ended:
            self._reply.write(ending := transcript.ending())
            lease.usage = events.usage(ending) or lease.usage

    async def _read_tape(self) -> Transcript:
        tape, api = self._tape.stop(), self._call.route.api
        transcript: Transcript
        if api is Api.MESSAGES or api is Api.RESPONSES:
            transcript = Messages() if api is Api.MESSAGES else Responses()
        else:
            hides_ids = isinstance(self._client, WithoutIds)
            transcript = Chunks(await self._request(), api is Api.CHAT, hides_ids)
        if not self._tape.request:
            raise Unsafe
        for count, data in enumerate(chain.from_iterable(map(_DATA.finditer, tape)), 1):
            if data[1].startswith(b"[DONE]"):
                transcript.ended = True
            else:
                transcript.take(json.loads(data[1]))
            if count % _EVENTS_PER_TURN == 0:
                await asyncio.sleep(0)
        return transcript

    async def _request(self) -> Json:
        request = await decode_object(self._tape.request)
        if request is None or isinstance(request, Outline):
            raise Unsafe
        return request

    async def _continue(self, transcript: Transcript) -> bool:
        """Make one continuation. Return whether it ran to its end."""
        call, record = self._call, self._ticket.record

        async def ask_for_the_rest(lease: Lease) -> UpstreamRequest:
            tokenizer = Tokenizer(self._forwarder.pool, lease.endpoint, call)
            try:
                request = await transcript.continuation(await self._request(), tokenizer)
            except OSError as error:
                lease.outcome = failure_of(error)
                raise _TokenizerLost from error
            call.body.replace(compact(request))
            return call

        try:
            async with self._forwarder.attempt(
                self._ticket, call, adapt=ask_for_the_rest
            ) as answer:
                call.body.drop()
                if not transcript.accepts(self._opening(answer)):
                    return False
                record.resumes, record.stored_id = (*record.resumes, "resumed"), None
                self._answer = answer
                self._sink = joint = Joint(transcript, answer, self._client)
                await self._reply.go_on(answer, joint)
        except _TokenizerLost:
            return False
        answer.lease.usage = joint.usage
        if joint.is_broken:
            answer.flaw = None
            raise Unsafe
        return answer.lease.outcome not in CUTS and transcript.seam.stop is None

    def _opening(self, answer: UpstreamResponse) -> Json:
        # A response that has nothing to add looks the same as an aborted one.
        is_empty = answer.verdict is Outcome.ABORTED and self._call.route.api is Api.RESPONSES
        opening = _DATA.search(b"".join(answer.held))
        if not (opening and answer.is_events and (answer.verdict is Outcome.SERVED or is_empty)):
            raise no_answer(Outcome.DROPPED)
        self._ticket.record.error = None
        return dict(json.loads(opening[1]))


class _TokenizerLost(Exception):
    """Its backend does not answer. The next may."""


async def was_asked_for(ticket: Ticket, answer: UpstreamResponse) -> bool:
    """Whether an abort on `/v1/messages` was wanted. The core says so by refusing a new backend."""
    if answer.flaw is not Outcome.ABORTED or answer.call.route.api is not Api.MESSAGES:
        return False
    try:
        with await ticket.acquire(answer.call.needs):
            return False
    except ProxyError as refusal:
        return refusal.code == ASKED_FOR

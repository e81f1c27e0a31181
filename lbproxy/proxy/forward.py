"""Takes a call to a backend and its answer to the client."""

import asyncio

from aiohttp import web

from lbproxy.fleet.seam import Grant, Outcome, Ticket
from lbproxy.proxy import events
from lbproxy.proxy.call import Call
from lbproxy.proxy.exchange import Exchange
from lbproxy.proxy.headers import reply_headers
from lbproxy.proxy.reply import Reply
from lbproxy.proxy.watch import Watch
from lbproxy.routing.refusal import Refusal
from lbproxy.upstream.pool import Pool


class Forwarder:
    def __init__(self, pool: Pool, watch: Watch, hide_placement: bool) -> None:
        self._pool, self._watch, self._hide_placement = pool, watch, hide_placement
        self._loop = asyncio.get_running_loop()

    async def forward(self, call: Call, reply: Reply, ticket: Ticket) -> web.StreamResponse:
        """Try backends until one answers or the ticket allows no more. Raises `Refusal`."""
        failed: Exchange | None = None
        failure = Outcome.UNREACHABLE
        while True:
            try:
                grant = await ticket.acquire()
            except Refusal:
                if failed is None:
                    raise
                return await self._last_word(failed, failure, reply)
            origin = self._pool.origin(grant.endpoint)
            exchange = Exchange(reply, origin.name, call.ask.prompt.stream)
            self._note_placement(reply, origin.name, grant)
            self._watch.exchanges.add(exchange)
            outcome = Outcome.LEFT
            try:
                outcome = await exchange.start(origin, call.head(origin), call.body)
                if exchange.status == 404 and exchange.ended and grant.unlisted:
                    outcome = Outcome.WRONG_MODEL
                if outcome is Outcome.SERVED or outcome is Outcome.PASSED:
                    call.drop_body()
                    if outcome is Outcome.SERVED and exchange.streamed:
                        reply.record.ttft = self._loop.time() - reply.started
                        ticket.first_token()
                    try:
                        return await self._pass_on(exchange, reply)
                    except Refusal:
                        outcome = Outcome.CUT
                        raise
            finally:
                self._watch.exchanges.discard(exchange)
                exchange.close()
                ticket.release(outcome)
            if outcome is Outcome.EXHAUSTED:
                raise Refusal(503, "no_descriptors", "The proxy is out of connections.")
            # A backend's own answer tells the client more than a later failure to get one.
            if outcome is not Outcome.UNREACHABLE and (
                exchange.verdict or not (failed and failed.verdict)
            ):
                failed, failure = exchange, outcome

    def _note_placement(self, reply: Reply, backend: str, grant: Grant) -> None:
        record = reply.record
        record.backend, record.reason = backend, grant.reason
        record.attempts += 1
        if not self._hide_placement:
            reply.added["x-lbproxy-backend"] = backend
            reply.added["x-lbproxy-reason"] = grant.reason

    async def _last_word(
        self, failed: Exchange, failure: Outcome, reply: Reply
    ) -> web.StreamResponse:
        if failed.verdict is None:
            raise _no_answer(failure)
        reply.record.backend, reply.record.error = failed.backend, "backend_error"
        if not self._hide_placement:
            reply.added["x-lbproxy-backend"] = failed.backend
        return await self._pass_on(failed, reply)

    async def _pass_on(self, exchange: Exchange, reply: Reply) -> web.StreamResponse:
        record = reply.record
        if record.route == "/v1/responses" and exchange.verdict is Outcome.SERVED and exchange.held:
            record.stored_id = events.response_id(b"".join(exchange.held))
        if not exchange.is_events:
            body = b"".join(exchange.held)
            if reply.stream is not None:  # A keep-alive has promised a stream.
                message = events.error_message(body) or "The backend did not answer with a stream."
                status = exchange.status if exchange.status >= 400 else 502
                return reply.refuse(Refusal(status, "backend_error", message))
            if exchange.ended:
                events.note_usage(body, record)
                return reply.whole(exchange.status, reply_headers(exchange.headers), body)
            del body
        try:
            failure = await exchange.flow()
        finally:
            record.events = exchange.pieces
            events.note_usage(exchange.tail(), record)
        if failure:
            raise _no_answer(failure)
        if exchange.is_events and events.has_error(exchange.tail()):
            record.error = "backend_error"
        assert reply.stream is not None
        return reply.stream


def _no_answer(failure: Outcome) -> Refusal:
    if failure is Outcome.STALLED:
        return Refusal(504, "backend_stalled", "The backend stopped producing tokens.")
    return Refusal(502, "backend_lost", "The connection to the backend was lost.")

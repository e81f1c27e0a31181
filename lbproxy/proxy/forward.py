"""Takes a call to a backend and its answer to the client."""

import asyncio
from functools import lru_cache

from lbproxy.core.contract import Outcome, Ticket
from lbproxy.proxy import events
from lbproxy.proxy.call import Call
from lbproxy.proxy.exchange import Exchange
from lbproxy.proxy.reply import Reply
from lbproxy.proxy.watch import Watch
from lbproxy.routing.refusal import Refusal
from lbproxy.upstream.pool import Pool


class Forwarder:
    def __init__(self, pool: Pool, watch: Watch, hide_placement: bool) -> None:
        self._pool, self._watch, self._hide_placement = pool, watch, hide_placement
        self._loop = asyncio.get_running_loop()

    async def forward(self, call: Call, reply: Reply, ticket: Ticket) -> None:
        """Try backends until one answers or the ticket allows no more. Raises `Refusal`."""
        last: tuple[Exchange, Outcome, str] | None = None  # The failure to show, if all fail.
        while True:
            try:
                grant = await ticket.acquire()
            except Refusal:
                if last is None:
                    raise
                return await self._pass_on_failure(*last, reply)
            origin = self._pool.origin(grant.endpoint)
            exchange = Exchange(reply, origin.name, call.ask.prompt.stream, self._loop)
            self._note_placement(reply, origin.name, grant.reason)
            reply.record.attempts += 1
            self._watch.exchanges.add(exchange)
            outcome = Outcome.LEFT
            try:
                outcome = await exchange.start(origin, call.head(origin), call.body)
                if grant.unlisted and exchange.status == 404 and exchange.ended:
                    outcome = Outcome.WRONG_MODEL
                if outcome is Outcome.SERVED or outcome is Outcome.PASSED:
                    call.drop_body()
                    if exchange.streamed and outcome is Outcome.SERVED:
                        reply.record.ttft = self._loop.time() - reply.started
                        ticket.first_token()
                    if failure := await self._pass_on(exchange, reply):
                        outcome = Outcome.CUT
                        raise _no_answer(failure)
                    if exchange.is_events and (late := events.final_error(exchange.tail())):
                        reply.record.error = "backend_error"
                        outcome = Outcome.CUT if late is Outcome.ERROR else Outcome.PASSED
                    return None
            finally:
                self._watch.exchanges.remove(exchange)
                exchange.close()
                ticket.release(outcome)
            if outcome is Outcome.EXHAUSTED:
                raise Refusal(503, "no_descriptors", "The proxy is out of connections.")
            # A backend's own answer tells the client more than a later failure to get one.
            has_answer = last is not None and last[0].verdict is not None
            if exchange.verdict or not (has_answer or outcome is Outcome.UNREACHABLE):
                last = (exchange, outcome, grant.reason)

    def _note_placement(self, reply: Reply, backend: str, reason: str) -> None:
        reply.record.backend, reply.record.reason = backend, reason
        if not self._hide_placement:
            reply.placement = _placement_lines(backend, reason)

    async def _pass_on_failure(
        self, exchange: Exchange, outcome: Outcome, reason: str, reply: Reply
    ) -> None:
        self._note_placement(reply, exchange.backend, reason)
        reply.record.error = "backend_error"
        if exchange.verdict is None or await self._pass_on(exchange, reply):
            raise _no_answer(outcome)

    async def _pass_on(self, exchange: Exchange, reply: Reply) -> Outcome | None:
        """Return the failure that cut the answer, if one did."""
        record = reply.record
        if record.route == "/v1/responses" and exchange.verdict is Outcome.SERVED:
            record.stored_id = events.response_id(b"".join(exchange.held))
        if reply.begun and not exchange.is_events:  # A keep-alive has promised a stream.
            message = events.error_message(b"".join(exchange.held))
            status = exchange.status if exchange.status >= 400 else 502
            raise Refusal(status, "backend_error", message or "The backend sent no stream.")
        if exchange.ended and not exchange.is_events:
            body = b"".join(exchange.held)
            reply.whole(exchange.status, exchange.header_lines(), body)
            events.note_usage(body, record)
            return None
        try:
            failure = await exchange.flow()
        finally:
            record.events = exchange.pieces
            events.note_usage(exchange.tail(), record)
        if failure is None:
            reply.end()
        return failure


@lru_cache(maxsize=4096)
def _placement_lines(backend: str, reason: str) -> bytes:
    return f"x-lbproxy-backend: {backend}\r\nx-lbproxy-reason: {reason}\r\n".encode()


def _no_answer(failure: Outcome) -> Refusal:
    if failure is Outcome.STALLED:
        return Refusal(504, "backend_stalled", "The backend stopped producing tokens.")
    return Refusal(502, "backend_lost", "The connection to the backend was lost.")

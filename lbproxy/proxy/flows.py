"""The ways in which a call becomes the client's answer."""

from lbproxy.dispatch.contract import Ticket
from lbproxy.proxy.attempt import Forwarder
from lbproxy.proxy.client_response import ClientResponse
from lbproxy.proxy.routes import Api
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.resume.ids import WithoutIds, ask_for_ids
from lbproxy.resume.resumption import CUTS, Resumption, was_asked_for
from lbproxy.resume.tape import Tape

_HAVE_IDS = (Api.CHAT, Api.COMPLETIONS)


async def direct(
    forwarder: Forwarder, call: UpstreamRequest, ticket: Ticket, reply: ClientResponse
) -> None:
    async with forwarder.attempt(ticket, call, on_comment=reply.pass_comments) as answer:
        call.body.drop()  # The request can no longer move, so a long stream need not keep it.
        await reply.pass_on(answer, reply)
    if answer.flaw or answer.failure:
        reply.conclude(answer, reply, await was_asked_for(ticket, answer))


async def resumable(
    forwarder: Forwarder,
    call: UpstreamRequest,
    ticket: Ticket,
    reply: ClientResponse,
    tape: Tape,
    *,
    exact: bool,
) -> None:
    """A stream that goes on elsewhere if it is cut."""
    hides_ids = exact and call.route.api in _HAVE_IDS and ask_for_ids(call.body)
    sink = WithoutIds(reply) if hides_ids else reply
    try:
        async with forwarder.attempt(ticket, call, on_comment=reply.pass_comments) as answer:
            tape.start(call.body.drop())
            if answer.is_events:
                answer.record_on(tape)
            await reply.pass_on(answer, sink if answer.is_events else reply)
        if answer.is_events and answer.lease.outcome in CUTS:
            await Resumption(forwarder, call, ticket, reply, sink, tape).run(answer)
        else:
            reply.conclude(answer, sink)
    finally:
        tape.give_up()

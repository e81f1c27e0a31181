"""The ways in which a call becomes the client's answer."""

from lbproxy.core.contract import Ticket
from lbproxy.proxy.attempt import Forwarder
from lbproxy.proxy.call import Call
from lbproxy.proxy.reply import Reply


async def direct(forwarder: Forwarder, call: Call, ticket: Ticket, reply: Reply) -> None:
    async with forwarder.attempt(ticket, call, on_comment=reply.pass_comments) as answer:
        call.body.drop()  # The request can no longer move, so a long stream need not keep it.
        await reply.pass_on(answer)
    reply.conclude(answer)

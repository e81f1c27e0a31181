"""The prefill leg of a split request. Whatever goes wrong here, the decoder can do without it."""

import asyncio
import contextlib
import re

from msgspec.structs import replace

from lbproxy.disagg.transfer import Transfer, handle_in, prefill_body
from lbproxy.dispatch.contract import KvTransferParams, Outcome, Ticket
from lbproxy.errors import ProxyError
from lbproxy.proxy.stall_monitor import StallMonitor
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.proxy.upstream_response import UpstreamResponse
from lbproxy.upstream.pool import Pool

_ACCEPT_ENCODING = re.compile(rb"(?im)^accept-encoding:.*\n")  # We must be able to read the reply.
_AUTHORIZATION = re.compile(rb"(?im)^authorization:.*\n")


async def prefilled(
    ticket: Ticket, call: UpstreamRequest, pool: Pool, watch: StallMonitor
) -> UpstreamRequest:
    """The call for the decoder that has just been leased: with a transfer, if one can be had."""
    record = ticket.record
    if record.handle is None:  # Otherwise an earlier decoder could not be reached.
        with contextlib.suppress(ProxyError, ValueError):
            await _prefill(ticket, call, pool, watch)
    return replace(call, transfer=Transfer(record, record.handle.source)) if record.handle else call


async def _prefill(ticket: Ticket, call: UpstreamRequest, pool: Pool, watch: StallMonitor) -> None:
    """Leave a handle in the record. The ticket says whether to try, and when to give up."""
    # Its reply is a first token, which the stall judge expects of a stream.
    needs = replace(call.needs, is_leg=True, prompt=replace(call.needs.prompt, stream=True))
    needs.credentials = b"".join(_AUTHORIZATION.findall(call.lines))
    lines = _ACCEPT_ENCODING.sub(b"", call.lines)
    with call.body.sibling() as body:
        body.data = prefill_body(call.body.data, call.route.api)
        leg = replace(call, lines=lines, rank=None, body=body, needs=needs)
        has_room = body.charge(len(body.data))
        while has_room and ticket.record.handle is None:
            lease = await ticket.acquire(needs)
            ticket.record.uncached = lease.uncached  # A decoder reports this backend's hits.
            sent = leg.under(lease.traceparent) if lease.traceparent else leg
            with (
                lease,
                UpstreamResponse(lease, sent, pool.origin(lease.endpoint), watch.answers) as answer,
            ):
                try:
                    await answer.start(None)
                    if lease.outcome is Outcome.SERVED:
                        await answer.read()
                finally:  # The reply may be here although the client has just left.
                    ticket.record.handle = _take_handle(answer)


def _take_handle(answer: UpstreamResponse) -> KvTransferParams | None:
    """To the ticket, a leg is served only if it gave a handle."""
    params = handle_in(b"".join(answer.held)) if answer.ended and answer.status == 200 else None
    if params:
        answer.lease.outcome = Outcome.SERVED
        return KvTransferParams(params, answer.backend, asyncio.get_running_loop().time())
    if answer.lease.outcome is Outcome.SERVED:
        answer.lease.outcome = Outcome.PASSED
    return None

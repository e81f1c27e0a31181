"""The prefill leg of a split request. Whatever goes wrong here, the decoder can do without it."""

import asyncio
import contextlib
import re

from msgspec.structs import replace

from lbproxy.disagg.transfer import Transfer, params_in, prefill_body
from lbproxy.dispatch.contract import KvTransferParams, Lease, Ticket
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.proxy.backends import Backends
from lbproxy.proxy.upstream_request import UpstreamRequest

_AUTHORIZATION = re.compile(rb"(?im)^authorization:.*\n")


async def prefill(
    backends: Backends, ticket: Ticket, request: UpstreamRequest, transfer: Transfer
) -> None:
    """Try prefill backends until one gives `transfer` its params, or the ticket gives up.

    Does nothing if it still has params, because an earlier decoder could not be reached.
    """
    # The stall judge should expect its answer as soon as a stream's first token.
    needs = replace(request.needs, is_leg=True, prompt=replace(request.needs.prompt, stream=True))
    needs.credentials = backends.credentials or b"".join(_AUTHORIZATION.findall(request.lines))
    with contextlib.suppress(ProxyError, ValueError), request.body.sibling() as body:
        body.data = prefill_body(request.body.data, request.route.api)
        leg = replace(request.for_proxy(body, needs), rank=None)
        has_room = body.charge(len(body.data))
        while has_room and transfer.params is None:
            with await ticket.acquire(needs) as lease:
                await _ask(backends, lease, leg, transfer)


async def _ask(backends: Backends, lease: Lease, leg: UpstreamRequest, transfer: Transfer) -> None:
    response, answer = backends.response(lease, leg), b""
    try:
        with response:
            await response.start(backends.credentials)
            answer = await response.read()
    finally:  # The answer may be here although the client has just left.
        answer = answer or b"".join([piece.raw for piece in response.parser.released])
        # To the ticket, a leg is served only if it gave params.
        if lease.outcome is Outcome.SERVED and (params := params_in(answer)):
            now = asyncio.get_running_loop().time()
            transfer.params = KvTransferParams(params, response.backend, now)
            transfer.source, transfer.uncached = response.backend, lease.uncached
        elif lease.outcome in (Outcome.SERVED, Outcome.CUT):
            lease.outcome = Outcome.PASSED

"""Tries backends until one has an answer worth passing on. This is the only loop that retries."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from lbproxy.disagg.prefill import prefill
from lbproxy.disagg.transfer import Transfer
from lbproxy.dispatch.contract import Lease, Ticket
from lbproxy.dispatch.outcomes import Outcome, Stage
from lbproxy.errors import ProxyError
from lbproxy.proxy.backends import Backends
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.proxy.upstream_response import OnComments, UpstreamResponse


class AttemptFailed(Exception):
    """Raised by `prepare` or `deliver`, before any output, to have another backend tried."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Attempts:
    """One request's attempts. Its ticket decides where each goes, and whether there may be more."""

    __slots__ = ("_backends", "_ticket", "count", "latest", "lease", "uncached")

    def __init__(self, backends: Backends, ticket: Ticket) -> None:
        self._backends, self._ticket = backends, ticket
        self.count = 0
        self.lease: Lease | None = None
        self.latest: UpstreamResponse | None = None
        """The attempt under way, or else the one whose answer counts."""
        self.uncached = 0
        """The prompt tokens that had to be prefilled for it, by the scheduler's guess."""

    async def run(
        self,
        request: UpstreamRequest,
        deliver: Callable[[UpstreamResponse], Awaitable[None]],
        on_comments: OnComments | None = None,
        prepare: Callable[[Lease], Awaitable[UpstreamRequest]] | None = None,
    ) -> UpstreamResponse:
        """Call `deliver` with the first answer that begins, and return that answer once it ends.

        If none begins, return the failed one that tells the client most, or raise `ProxyError`.
        `prepare` makes what is sent, anew for each backend. `on_comments` gets the keep-alive
        comments that come before any output.
        """
        ticket, backends = self._ticket, self._backends
        failed: UpstreamResponse | None = None
        transfer: Transfer | None = None
        try:
            while True:
                try:
                    lease = self.lease = await ticket.acquire(request.needs)
                except ProxyError:
                    if failed is None:
                        raise
                    self.latest = failed
                    return failed
                with lease:
                    try:
                        sent = await prepare(lease) if prepare else request
                        if lease.splits:
                            transfer = transfer or Transfer()
                            await prefill(backends, ticket, sent, transfer)
                            sent = replace(sent, transfer=transfer) if transfer.params else sent
                        with self._begin(lease, sent) as response:
                            await response.start(backends.credentials, on_comments)
                            if response.parser.has_begun:
                                await deliver(response)
                                return response
                    except AttemptFailed as failure:
                        lease.outcome = failure.outcome
                        continue
                if lease.outcome is Outcome.EXHAUSTED:
                    raise response.error()
                failed = _more_telling(failed, response)
        finally:
            if transfer and transfer.params:
                ticket.return_transfer(transfer.params)

    def _begin(self, lease: Lease, request: UpstreamRequest) -> UpstreamResponse:
        self.count += 1
        if not request.needs.resumes:
            self.uncached = request.transfer.uncached if request.transfer else lease.uncached
        self.latest = self._backends.response(lease, request)
        return self.latest


def _more_telling(
    earlier: UpstreamResponse | None, later: UpstreamResponse
) -> UpstreamResponse | None:
    """A backend's own error tells the client more than a later failure to get any answer."""
    if later.lease.outcome.stage is Stage.NOT_SENT:
        return earlier
    is_lost = later.lease.outcome in (Outcome.DROPPED, Outcome.STALLED)
    has_error = earlier and earlier.lease.outcome not in (Outcome.DROPPED, Outcome.STALLED)
    return earlier if is_lost and has_error else later

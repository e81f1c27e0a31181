"""Gets a backend's answer to a call. This is the only loop that retries it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from lbproxy.disagg.prefill import prefilled
from lbproxy.dispatch.contract import CLIENT_ERRORS, Lease, Outcome, Ticket
from lbproxy.errors import ProxyError
from lbproxy.proxy.stall_monitor import StallMonitor
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.proxy.upstream_response import OnComment, UpstreamResponse, no_answer
from lbproxy.upstream.pool import Pool

_NOT_SENT = (Outcome.UNREACHABLE, Outcome.OVERRUN)


class Forwarder:
    def __init__(self, pool: Pool, watch: StallMonitor) -> None:
        self.pool, self._watch = pool, watch

    @asynccontextmanager
    async def attempt(
        self,
        ticket: Ticket,
        call: UpstreamRequest,
        *,
        adapt: Callable[[Lease], Awaitable[UpstreamRequest]] | None = None,
        on_comment: OnComment | None = None,
    ) -> AsyncIterator[UpstreamResponse]:
        """Try backends until one has an answer worth passing on, and hold its lease for the block.

        When the ticket allows no more tries, yield the last error that a backend gave, or else
        raise `ProxyError`. `adapt` makes what is sent, anew for each backend, once that is leased.
        `on_comment` hears of keep-alive comments that come before the first output.
        """
        record, last = ticket.record, None
        while True:
            try:
                lease = await ticket.acquire(call.needs)
            except ProxyError:
                if last is None:
                    raise
                break
            with lease:
                sent = await adapt(lease) if adapt else call
                record.backend, record.reason = lease.endpoint.name, lease.reason
                record.prefill_backend = None
                if lease.splits:
                    sent = await prefilled(ticket, sent, self.pool, self._watch)
                if lease.traceparent:
                    sent = sent.under(lease.traceparent)
                origin = self.pool.origin(lease.endpoint)
                record.attempts += 1
                if not (call.needs.resumes or sent.transfer):
                    record.uncached = lease.uncached
                with UpstreamResponse(lease, sent, origin, self._watch.answers) as answer:
                    await answer.start(on_comment)
                    if lease.outcome is Outcome.SERVED or lease.outcome is Outcome.PASSED:
                        yield answer
                        return
            if lease.outcome is Outcome.EXHAUSTED:
                raise ProxyError(503, "no_descriptors", "The proxy is out of connections.")
            # A backend's own answer tells the client more than a later failure to get one.
            has_answer = last is not None and last.verdict is not None
            if answer.verdict or not (has_answer or lease.outcome in _NOT_SENT):
                last = answer
        record.backend, record.reason = last.backend, last.lease.reason
        if last.verdict not in CLIENT_ERRORS:
            record.error = "backend_error"
        if last.verdict is None:
            raise no_answer(last.lease.outcome)
        yield last

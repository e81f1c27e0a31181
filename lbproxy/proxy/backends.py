"""This process's way to the backends."""

from lbproxy.dispatch.contract import Lease
from lbproxy.proxy.stall_monitor import StallMonitor
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.proxy.upstream_response import UpstreamResponse
from lbproxy.upstream.pool import Pool


class Backends:
    """Opens requests on leased backends, and puts each under the stall monitor's watch."""

    def __init__(self, pool: Pool, monitor: StallMonitor) -> None:
        self._pool, self._open = pool, monitor.responses
        self.credentials = b""
        """The header line with the proxy's key. It may change while a request waits."""

    def response(self, lease: Lease, request: UpstreamRequest) -> UpstreamResponse:
        """Nothing is sent until its `start`."""
        if lease.traceparent:
            request = request.under(lease.traceparent)
        return UpstreamResponse(lease, request, self._pool.origin(lease.endpoint), self._open)

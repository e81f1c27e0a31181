"""Ends a request that has taken longer than `LBPROXY_REQUEST_TIMEOUT`."""

import asyncio
import contextlib
from collections.abc import Callable

from lbproxy.dispatch.contract import Core
from lbproxy.errors import ProxyError
from lbproxy.proxy.client_response import ClientResponse

_MAX_CHECKS = 50  # In one time limit, while a pause stops the clock.
_ANSWER_SECONDS = 1.0  # A frozen core must not lift the limit.


async def enforce_deadline(
    limit: float, client: ClientResponse, core: Core, model: Callable[[], str | None]
) -> None:
    """Time for which an admin has paused the servers of the request's model does not count."""
    time = asyncio.get_running_loop().time
    started, left = time(), limit
    while left > 0:
        await asyncio.sleep(max(left, limit / _MAX_CHECKS))
        spent = time() - started
        left = limit - spent
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS):
                left += await core.seconds_paused(model(), spent)
    message = "The request took longer than the proxy allows."
    client.interrupt(ProxyError(504, "request_timeout", message))

"""Takes each request from aiohttp, finds its route, and sees that it is answered and recorded."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from aiohttp import web

from lbproxy.dispatch.contract import RequestRecord, Ticket
from lbproxy.errors import ProxyError
from lbproxy.observe.slices import CHUNK_BYTES, in_chunks
from lbproxy.proxy.client_response import ClientResponse
from lbproxy.proxy.config import Config
from lbproxy.proxy.exchange import Exchange, Services
from lbproxy.proxy.headers import request_id
from lbproxy.proxy.pages import get_page
from lbproxy.proxy.routes import Route
from lbproxy.proxy.server import Server


class Handler:
    """The one handler of all routes. It also ends the open requests at shutdown."""

    def __init__(self, config: Config, services: Services) -> None:
        self.config, self.services = config, services
        self.server = Server(self.handle, self._record_malformed, config.settings.idle_timeout)
        self.trace: Callable[[Ticket, web.BaseRequest], Ticket] | None = None
        """Wraps each ticket, if tracing is on."""
        self._time = asyncio.get_running_loop().time
        self._open: set[ClientResponse] = set()
        self._counting: set[asyncio.Task[None]] = set()
        self._emptied = asyncio.Event()
        self._is_closed = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        config, started_at, exchange, count = self.config, self._time(), None, None
        record = RequestRecord(request_id(request.headers), "other")
        client = ClientResponse(request, record.request_id)
        ticket = self.services.core.ticket(record)
        if self.trace:
            ticket = self.trace(ticket, request)
        self._open.add(client)
        self.server.idle.pop(request.protocol, None)
        try:
            with client:
                route = self._find_route(request, config, client)
                record.route = route.label if route and route.is_recorded else None
                if route is None:
                    client.send_whole(204, [], b"")
                elif not route.is_forwarded:
                    await self._send_page(request, route, config, client)
                elif self._is_closed:
                    raise _shutting_down()
                else:
                    exchange = Exchange(request, route, client, ticket, config, self.services)
                    await exchange.run(is_one_of_many=len(self._open) > 1)
            record.status, record.error = client.status, client.error
            record.duration = self._time() - started_at
            if exchange:
                exchange.fill_in(record, started_at)
                count = exchange.count_prompt(record) if record.error else None
        finally:
            if count:  # In a task of its own: aiohttp cancels this one when the connection closes.
                self._counting.add(task := asyncio.create_task(_close_after(count, ticket)))
                task.add_done_callback(self._counting.remove)
            else:
                ticket.close()
            self._open.remove(client)
            if self._is_closed and not self._open:
                self._emptied.set()
        if exchange and self._open:
            # As in `Exchange.run`: the answers that are due are then written together.
            await asyncio.sleep(0)
        if request.protocol.connected:
            self.server.idle[request.protocol] = None
        return client.response

    def _find_route(
        self, request: web.BaseRequest, config: Config, client: ClientResponse
    ) -> Route | None:
        """None for a browser's CORS preflight."""
        if config.cors:
            client.headers |= config.cors.headers(request)
            if request.method == "OPTIONS":
                return None
        return config.routes.find(request)

    async def _send_page(
        self, request: web.BaseRequest, route: Route, config: Config, client: ClientResponse
    ) -> None:
        if route.label == "/ready" and self.server.is_draining:
            raise _shutting_down()
        page = await get_page(request, route, config, self.services.core, self.services.buffer)
        body = page.body if len(page.body) <= CHUNK_BYTES else in_chunks(page.body)
        client.send_whole(page.status, [*page.headers.items()], body)

    def _record_malformed(self, error: ProxyError) -> None:
        self.services.core.ticket(RequestRecord("-", "other", error.status, error.code)).close()

    async def drain(self, notice: float, timeout: float) -> None:
        """Fail `/ready`, serve on for `notice` seconds, then wait for the open requests.

        Those still open after `timeout` seconds in all end with an error.
        """
        deadline = self._time() + timeout
        self.server.is_draining = True
        await asyncio.sleep(min(notice, timeout))
        self._is_closed = True
        self._emptied.clear()
        if self._open:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), max(0, timeout - notice))
        for client in self._open:
            client.interrupt(_shutting_down())
        if self._open:
            await self._emptied.wait()
        await asyncio.gather(*self._counting)
        await self.server.flush(deadline)


async def _close_after(count: Awaitable[int], ticket: Ticket) -> None:
    try:
        ticket.record.input_correction = await count
    finally:
        ticket.close()


def _shutting_down() -> ProxyError:
    return ProxyError(503, "shutting_down", "The proxy is shutting down.")

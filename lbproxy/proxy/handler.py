"""The one handler: admits each request, and sees that it is answered and recorded."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote

from aiohttp import web

from lbproxy.dispatch.contract import Core, PageRequest, RequestRecord, SecondsPaused, Ticket
from lbproxy.errors import ProxyError
from lbproxy.proxy.attempt import Forwarder
from lbproxy.proxy.body import Body, Buffer
from lbproxy.proxy.client_response import ClientResponse
from lbproxy.proxy.config import Config
from lbproxy.proxy.flows import direct, resumable
from lbproxy.proxy.headers import request_id
from lbproxy.proxy.routes import FORWARDED, RECORDED, Kind, Route
from lbproxy.proxy.server import Server
from lbproxy.proxy.upstream_request import UpstreamRequest, prompt_to_explain, read_fields
from lbproxy.resume.tape import Backlog, Tape
from lbproxy.tenants.policy import TenantPolicy
from lbproxy.workers.link import BEAT_SECONDS

_SHUTTING_DOWN = (503, "shutting_down", "The proxy is shutting down.")


class Handler:
    def __init__(self, config: Config, core: Core, forwarder: Forwarder, buffer: Buffer) -> None:
        self.config = config
        self.server = Server(self.handle, self._record_malformed, config.settings.idle_timeout)
        self._core, self._forwarder, self._buffer = core, forwarder, buffer
        self._backlog = Backlog(buffer)
        self.follow: Callable[[Ticket, web.BaseRequest], Ticket] | None = None
        """Wraps each ticket, if tracing is on."""
        self._open: set[ClientResponse] = set()
        self._emptied = asyncio.Event()
        self._draining = self._closed = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        config, record = self.config, RequestRecord(request_id(request.headers), "other")
        reply = ClientResponse(request, record, config.settings)
        self._open.add(reply)
        self.server.idle.pop(request.protocol, None)
        try:
            ticket = self._core.ticket(record)
            if self.follow:
                ticket = self.follow(ticket, request)
            with ticket, reply:
                await self._serve(request, config, ticket, reply)
        finally:
            self._open.remove(reply)
            if request.protocol.connected:
                self.server.idle[request.protocol] = None
            if self._closed and not self._open:
                self._emptied.set()
        if self._draining:
            reply.response.force_close()
        return reply.response

    async def _serve(
        self, request: web.BaseRequest, config: Config, ticket: Ticket, reply: ClientResponse
    ) -> None:
        if config.cors:
            reply.headers |= config.cors.headers(request)
            if request.method == "OPTIONS":
                ticket.record.route = None
                return reply.whole(204, [], b"")
        route = config.routes.find(request, reply.headers)
        ticket.record.route = route.label if route.kind in RECORDED else None
        if route.kind not in FORWARDED:
            reply.excused = _all_of_it if route.kind is Kind.ADMIN_CHANGE else None
            return await self._show_page(request, config, route, reply)
        if self._closed:
            raise ProxyError(*_SHUTTING_DOWN)
        with Body(self._buffer, config.access.tenant(request.headers)) as body:
            await body.read(request)
            call = await self._admit(request, config, route, body, reply)
            if len(self._open) > 1:
                # Requests that came together are all read, then all placed: each step's code then
                # stays in the CPU's caches, which saves a tenth of the time.
                await asyncio.sleep(0)
            if call.needs.prompt.stream:
                reply.keep_alive()
                if route.api and (mode := config.settings.resume) != "off":
                    tape = Tape(self._backlog)
                    return await resumable(
                        self._forwarder, call, ticket, reply, tape, exact=mode == "exact"
                    )
            return await direct(self._forwarder, call, ticket, reply)

    async def _admit(
        self,
        request: web.BaseRequest,
        config: Config,
        route: Route,
        body: Body,
        reply: ClientResponse,
    ) -> UpstreamRequest:
        """The decoded fields end with this call, and not with the stream."""
        fields, record = await read_fields(request, body), reply.record
        terms = (
            TenantPolicy(request, route, body, reply, config, self._core)
            if config.has_terms
            else None
        )
        if terms:
            await terms.impose(fields)
        call = UpstreamRequest.of(request, route, body, fields, record.request_id, config)
        if config.settings.request_timeout:
            reply.excused = partial(self._seconds_paused, call.needs.prompt.model)
        record.billed = call.needs.uses_engine
        if route.kind is Kind.STORED:
            record.read_id = call.needs.stored_id
        elif terms:
            await terms.charge(call.needs)
        return call

    async def _seconds_paused(self, model: str | None, of_last: float) -> float:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BEAT_SECONDS):
                return float(await self._core.ask(SecondsPaused(model, of_last)))
        return 0

    async def _show_page(
        self, request: web.BaseRequest, config: Config, route: Route, reply: ClientResponse
    ) -> None:
        """Answer a route that no backend serves."""
        if route.kind is Kind.STATUS and not self._core.responsive:
            raise ProxyError(503, "core_silent", "The proxy's scheduler does not answer.")
        if route.label == "/health":
            return reply.whole(200, [("Content-Type", "text/plain")], b"ok\n")
        if route.label == "/ready" and self._draining:
            raise ProxyError(*_SHUTTING_DOWN)
        asked = PageRequest(route.label, unquote(request.rel_url.raw_path))
        with Body(self._buffer, "") as body:
            if route.kind is Kind.MODELS:
                asked.tenant = config.access.tenant(request.headers)
                asked.credentials = config.access.credentials(request.headers)
            elif route.kind is not Kind.STATUS:
                config.access.require_admin(request.headers, route.kind is Kind.ADMIN_CHANGE)
                await body.read(request)
            if route.kind is Kind.EXPLAIN:
                asked.prompt = await prompt_to_explain(request, body, config)
            else:
                asked.body, asked.query = bytes(body.data), request.rel_url.raw_query_string
            page = await self._core.page(asked)
        return reply.whole(page.status, [*page.headers.items()], page.body)

    def _record_malformed(self, refusal: ProxyError) -> None:
        self._core.ticket(RequestRecord("-", "other", refusal.status, refusal.code)).close()

    async def drain(self, notice: float, timeout: float) -> None:
        """Fail `/ready`, serve on for `notice` seconds, then wait for the open requests.

        Those still open after `timeout` seconds in all end with an error.
        """
        deadline = asyncio.get_running_loop().time() + timeout
        self._draining = True
        await asyncio.sleep(min(notice, timeout))
        self._closed = True
        self._emptied.clear()
        if self._open:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._emptied.wait(), max(0, timeout - notice))
        for reply in self._open:
            reply.interrupt(*_SHUTTING_DOWN)
        if self._open:
            await self._emptied.wait()
        await self.server.flush(deadline)


async def _all_of_it(seconds: float) -> float:
    """An admin's call has a limit of its own: a wake-up may take longer than any request."""
    return seconds

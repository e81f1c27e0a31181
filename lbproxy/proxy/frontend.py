"""Admits each request, and sees that it is answered and recorded on every way out."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web
from multidict import CIMultiDict

from lbproxy.fleet.seam import Control, PageReply, PageRequest, Record, Ticket
from lbproxy.proxy.access import Access
from lbproxy.proxy.body import Bodies
from lbproxy.proxy.call import Call
from lbproxy.proxy.cors import Cors
from lbproxy.proxy.forward import Forwarder
from lbproxy.proxy.headers import request_id, session_hash, split_request_headers
from lbproxy.proxy.reply import Reply
from lbproxy.proxy.routes import Kind, Route, Routes
from lbproxy.routing.refusal import Refusal

log = logging.getLogger(__name__)

_FORWARDED = (Kind.PROMPT, Kind.PLAIN, Kind.STORED)
_SHUTTING_DOWN = (503, "shutting_down", "The proxy is shutting down.")


@dataclass(kw_only=True, eq=False)
class Frontend:
    control: Control
    pages: Callable[[PageRequest], Awaitable[PageReply]]
    routes: Routes
    access: Access
    cors: Cors | None
    bodies: Bodies
    forwarder: Forwarder
    prefix_chars: int
    request_timeout: float | None
    stream_keepalive: float

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._open: set[asyncio.Timeout] = set()
        self._idle = asyncio.Event()
        self._draining = self._closed = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        noted, lines = split_request_headers(request.raw_headers)
        record = Record(request_id(noted), "other")
        reply = Reply(request, record)
        if self.cors:
            if request.method == "OPTIONS":
                return self.cors.preflight(request, noted.get(b"origin"))
            reply.cors = True
            reply.added |= self.cors.headers(noted.get(b"origin"))
        call: Call | None = None
        ticket: Ticket | None = None
        keepalive: asyncio.Task[None] | None = None
        recorded, deadline = True, asyncio.timeout(self.request_timeout)
        try:
            route = self.routes.find(request.method, request.rel_url.raw_path)
            record.route = route.label
            if route.kind not in _FORWARDED:
                recorded = route.kind in (Kind.MODELS, Kind.ADMIN_CHANGE)
                response: web.StreamResponse = await self._page(request, route, noted, reply)
            else:
                tenant = self.access.tenant(noted)
                if self._closed:
                    raise Refusal(*_SHUTTING_DOWN)
                async with deadline:
                    self._open.add(deadline)
                    call = Call(request, lines, await self.bodies.read(request, noted), self.bodies)
                    call.prepare(
                        route, noted, tenant, record.request_id, self.access, self.prefix_chars
                    )
                    del noted, lines  # Thousands of open streams would each keep them.
                    if self.stream_keepalive and call.ask.prompt.stream:
                        keepalive = asyncio.create_task(reply.keep_alive(self.stream_keepalive))
                    ticket = self.control.ticket(call.ask)
                    response = await self.forwarder.forward(call, reply, ticket)
        except Refusal as refusal:
            response = reply.refuse(refusal)
        except TimeoutError:
            late = (504, "request_timeout", "The request took longer than the proxy allows.")
            response = reply.refuse(Refusal(*(_SHUTTING_DOWN if self._closed else late)))
        except (asyncio.CancelledError, ConnectionError):
            record.error = "client_left"
            raise asyncio.CancelledError from None  # aiohttp ends the connection quietly on this.
        except Exception:
            log.exception("Request %s failed in the proxy", record.request_id)
            response = reply.refuse(Refusal(500, "internal_error", "The proxy failed."))
        finally:
            if keepalive:
                keepalive.cancel()
            if call:
                call.drop_body()
            record.duration = self._loop.time() - reply.started
            if ticket:
                ticket.close(record)
            elif recorded:
                self.control.refused(record)
            self._open.discard(deadline)
            if self._closed and not self._open:
                self._idle.set()
        if self._draining or record.status == 408:
            response.force_close()
        return response

    async def drain(self, notice: float, timeout: float) -> None:
        """Fail `/ready`, serve on for `notice` seconds, then wait for the open requests.

        Those still open after `timeout` seconds in all end with an error.
        """
        self._draining = True
        await asyncio.sleep(min(notice, timeout))
        self._closed = True
        if self._open:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), max(0, timeout - notice))
        for deadline in self._open:
            if not deadline.expired():
                deadline.reschedule(0)
        if self._open:
            await self._idle.wait()

    async def _page(
        self, request: web.BaseRequest, route: Route, noted: dict[bytes, bytes], reply: Reply
    ) -> web.Response:
        if route.label == "/health":
            return reply.whole(200, CIMultiDict({"Content-Type": "text/plain"}), b"ok\n")
        if route.label == "/ready" and self._draining:
            raise Refusal(*_SHUTTING_DOWN)
        asked = PageRequest(request.rel_url.path.encode(errors="replace").decode())
        asked.affinity = session_hash(noted)
        if route.kind is Kind.MODELS:
            self.access.tenant(noted)
            asked.credentials = self.access.credentials(noted)
        elif route.kind is not Kind.STATUS:
            self.access.require_admin(noted, to_change=route.kind is Kind.ADMIN_CHANGE)
            asked.body = await self.bodies.read(request, noted)
        try:
            page = await self.pages(asked)
        finally:
            self.bodies.held -= len(asked.body)
        return reply.whole(page.status, CIMultiDict(page.headers), page.body)

"""Admits each request, and sees that it is answered and recorded on every way out."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import unquote

from lbproxy.core.contract import Control, PageReply, PageRequest, Record, Ticket
from lbproxy.proxy.access import Access
from lbproxy.proxy.body import Bodies
from lbproxy.proxy.call import Call
from lbproxy.proxy.cors import Cors
from lbproxy.proxy.forward import Forwarder
from lbproxy.proxy.headers import request_id, session_hash
from lbproxy.proxy.reply import Reply
from lbproxy.proxy.request import Request
from lbproxy.proxy.routes import Kind, Route, Routes
from lbproxy.routing.refusal import Refusal

log = logging.getLogger(__name__)

_FORWARDED = (Kind.PROMPT, Kind.UPLOAD, Kind.PLAIN, Kind.STORED)
_SHUTTING_DOWN = (503, "shutting_down", "The proxy is shutting down.")
_TOO_LATE = (504, "request_timeout", "The request took longer than the proxy allows.")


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
    request_timeout: float
    stream_keepalive: float

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._open: set[Request] = set()
        self._idle = asyncio.Event()
        self._draining = self._closed = False

    async def handle(self, request: Request) -> None:
        record = Record(request_id(request.noted), "other")
        reply = Reply(request, record, self._loop.time())
        call: Call | None = None
        ticket: Ticket | None = None
        timers: list[asyncio.Task[None] | asyncio.TimerHandle] = []
        recorded = True
        self._open.add(request)
        try:
            route = self._admit(request, reply)
            if route is None or route.kind not in _FORWARDED:
                recorded = route is not None and route.kind in (Kind.MODELS, Kind.ADMIN_CHANGE)
                await self._answer_ourselves(request, route, reply)
                return
            tenant = self.access.tenant(request.noted)
            if self.request_timeout:
                late = Refusal(*_TOO_LATE)
                timers.append(self._loop.call_later(self.request_timeout, request.interrupt, late))
            call = Call(request, await self.bodies.read(request), self.bodies)
            call.prepare(route, tenant, record.request_id, self.access, self.prefix_chars)
            if self.stream_keepalive and call.ask.prompt.stream:
                timers.append(asyncio.create_task(reply.keep_alive(self.stream_keepalive)))
            ticket = self.control.ticket(call.ask)
            await self.forwarder.forward(call, reply, ticket)
        except Refusal as refusal:
            reply.refuse(refusal)
        except asyncio.CancelledError:
            if request.error is None or request.client.task.uncancel():
                record.error = "client_left"
                raise
            reply.refuse(request.error)
        except Exception:
            log.exception("Request %s failed in the proxy", record.request_id)
            reply.refuse(Refusal(500, "internal_error", "The proxy failed."))
        finally:
            for timer in timers:
                timer.cancel()
            if call and call.body:
                call.drop_body()
            record.duration = self._loop.time() - reply.started
            if ticket:
                ticket.close(record)
            elif recorded:
                self.control.refused(record)
            self._open.remove(request)
            if self._closed and not self._open:
                self._idle.set()

    async def drain(self, notice: float, timeout: float) -> None:
        """Fail `/ready`, serve on for `notice` seconds, then wait for the open requests.

        Those still open after `timeout` seconds in all end with an error.
        """
        self._draining = True
        await asyncio.sleep(min(notice, timeout))
        self._closed = True
        self._idle.clear()
        if self._open:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), max(0, timeout - notice))
        for request in self._open:
            request.interrupt(Refusal(*_SHUTTING_DOWN))
        if self._open:
            await self._idle.wait()

    def _admit(self, request: Request, reply: Reply) -> Route | None:
        """None stands for a CORS preflight."""
        if self._draining:
            request.keep_alive = False
        if request.error:
            raise request.error
        if self.cors:
            reply.cors = self.cors.lines(request)
            if request.method == b"OPTIONS":
                return None
        route = self.routes.find(request)
        reply.record.route = route.label
        if self._closed and route.kind in _FORWARDED:
            raise Refusal(*_SHUTTING_DOWN)
        return route

    async def _answer_ourselves(self, request: Request, route: Route | None, reply: Reply) -> None:
        if route is None:
            return reply.own(204, {}, b"")
        if route.label == "/health":
            return reply.own(200, {"Content-Type": "text/plain"}, b"ok\n")
        if route.label == "/ready" and self._draining:
            raise Refusal(*_SHUTTING_DOWN)
        asked = PageRequest(unquote(request.path), affinity=session_hash(request.noted))
        if route.kind is Kind.MODELS:
            self.access.tenant(request.noted)
            asked.credentials = self.access.credentials(request.noted)
        elif route.kind is not Kind.STATUS:
            self.access.require_admin(request.noted, to_change=route.kind is Kind.ADMIN_CHANGE)
            asked.body = await self.bodies.read(request)
        try:
            page = await self.pages(asked)
        finally:
            self.bodies.held -= len(asked.body)
        return reply.own(page.status, page.headers, page.body)

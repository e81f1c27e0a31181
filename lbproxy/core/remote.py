"""A worker's side of the link: the same seam as in a single process."""

import asyncio
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from lbproxy.core import link
from lbproxy.core.contract import Ask, Grant, Outcome, PageReply, PageRequest, Record
from lbproxy.core.link import Link, Message
from lbproxy.fleet.stalls import Activity
from lbproxy.routing.refusal import Refusal


class RemoteControl:
    def __init__(self) -> None:
        self.link = Link(self._receive)
        self.abandon_listeners: list[Callable[[str, bool], None]] = []
        self.drain_listeners: list[Callable[[link.Drain], None]] = []
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._ids = count()
        self._loop = asyncio.get_running_loop()

    def ticket(self, ask: Ask) -> "RemoteTicket":
        return RemoteTicket(self, next(self._ids), ask)

    def refused(self, record: Record) -> None:
        self.link.send(link.Refused(record))

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        self.link.send(link.Report(dict(activity)))

    async def page(self, request: PageRequest) -> PageReply:
        reply: PageReply = await self.request(link.GetPage(next(self._ids), request))
        return reply

    async def request(self, message: link.Acquire | link.GetPage) -> Any:
        self._answers[message.id] = answer = self._loop.create_future()
        self.link.send(message)
        try:
            result = await answer
        finally:
            del self._answers[message.id]
        if isinstance(result, link.Denied):
            raise Refusal(result.status, result.code, result.message)
        return result

    def _receive(self, message: Message) -> None:
        match message:
            case link.Granted():
                self._answer(message.id, message.grant)
            case link.Page():
                self._answer(message.id, message.reply)
            case link.Denied():
                self._answer(message.id, message)
            case link.Abandon():
                for listener in self.abandon_listeners:
                    listener(message.backend, message.begun_too)
            case link.Drain():
                for drain in self.drain_listeners:
                    drain(message)

    def _answer(self, request: int, result: object) -> None:
        # If the client has left, the ticket's `Close` is on its way and will free the grant.
        if (answer := self._answers.get(request)) and not answer.done():
            answer.set_result(result)


class RemoteTicket:
    __slots__ = ("_ask", "_control", "_id")

    def __init__(self, control: RemoteControl, ticket_id: int, ask: Ask) -> None:
        self._control, self._id = control, ticket_id
        self._ask: Ask | None = ask

    async def acquire(self) -> Grant:
        ask, self._ask = self._ask, None
        grant: Grant = await self._control.request(link.Acquire(self._id, ask))
        return grant

    def first_token(self) -> None:
        self._control.link.send(link.FirstToken(self._id))

    def release(self, outcome: Outcome) -> None:
        self._control.link.send(link.Release(self._id, outcome))

    def close(self, record: Record) -> None:
        self._control.link.send(link.Close(self._id, record))

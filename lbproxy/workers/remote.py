"""A worker's side of the link: the same contract as in a single process."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

from lbproxy.dispatch.contract import (
    Lease,
    Needs,
    Outcome,
    PageReply,
    PageRequest,
    Question,
    RequestRecord,
    Ticket,
    Usage,
)
from lbproxy.errors import ProxyError
from lbproxy.fleet.fleet import Scope
from lbproxy.fleet.stalls import Activity
from lbproxy.workers import link
from lbproxy.workers.link import Link, Message


class RemoteCore:
    def __init__(self) -> None:
        self.link = Link(self._receive)
        self.abandon_listeners: list[Callable[[str, Scope, Sequence[str]], None]] = []
        self.drain_listeners: list[Callable[[link.Drain], None]] = []
        self.setup_listeners: list[Callable[[bytes], None]] = []
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._ids = count()
        self._loop = asyncio.get_running_loop()

    @property
    def responsive(self) -> bool:
        return self.link.missed_beats <= link.MAX_MISSED_BEATS

    def ticket(self, record: RequestRecord) -> "RemoteTicket":
        return RemoteTicket(self, next(self._ids), record)

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        self.link.send(link.Report(dict(activity)))

    async def page(self, request: PageRequest) -> PageReply:
        page: link.Page = await self.request(link.GetPage(next(self._ids), request))
        return page.reply

    async def ask(self, question: Question) -> Any:
        return (await self.request(link.Ask(next(self._ids), question))).answer

    async def request(self, message: link.Acquire | link.GetPage | link.Ask) -> Any:
        self._answers[message.id] = answer = self._loop.create_future()
        self.link.send(message)
        try:
            result = await answer
        finally:
            del self._answers[message.id]
        if isinstance(result, link.Denied):
            raise ProxyError(result.status, result.code, result.message, result.headers)
        return result

    def _receive(self, message: Message) -> None:
        match message:
            case link.Leased() | link.Page() | link.Told() | link.Denied():
                # If the client has left, the ticket's `Close` is on its way and will free a lease.
                if (answer := self._answers.get(message.id)) and not answer.done():
                    answer.set_result(message)
            case link.Abandon():
                for listener in self.abandon_listeners:
                    listener(message.backend, message.scope, message.answer_ids)
            case link.Configure():
                for configure in self.setup_listeners:
                    configure(message.setup)
            case link.Drain():
                for drain in self.drain_listeners:
                    drain(message)


class RemoteTicket(Ticket):
    __slots__ = ("_core", "_id")

    def __init__(self, core: RemoteCore, ticket_id: int, record: RequestRecord) -> None:
        self._core, self._id, self.record = core, ticket_id, record

    async def acquire(self, needs: Needs) -> Lease:
        terms: link.Leased = await self._core.request(link.Acquire(self._id, needs))
        lease = Lease(self, terms.lease, terms.endpoint, terms.reason, terms.uncached)
        lease.splits = terms.splits
        return lease

    def first_token(self, lease: int) -> None:
        self._core.link.send(link.FirstToken(self._id, lease))

    def release(self, lease: int, outcome: Outcome, usage: Usage | None) -> None:
        self._core.link.send(link.Release(self._id, lease, outcome, usage))

    def close(self) -> None:
        self._core.link.send(link.Close(self._id, self.record))

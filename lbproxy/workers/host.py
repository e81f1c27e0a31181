"""The scheduler's side of the link: acts for one worker, and cleans up after it."""

import asyncio
import logging

from lbproxy.dispatch.contract import Core, RequestRecord, Ticket
from lbproxy.errors import ProxyError
from lbproxy.workers import link
from lbproxy.workers.link import Link, Message

log = logging.getLogger(__name__)


class Host:
    def __init__(self, number: int, core: Core) -> None:
        self.link = Link(self._receive, self._give_up)
        self.listening, self.drained = asyncio.Event(), asyncio.Event()
        self.serving = False
        self._number, self._core = number, core
        self._tickets: dict[int, Ticket] = {}
        self._unanswered: dict[int, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()

    def release_all(self) -> None:
        for ticket_id in reversed(list(self._tickets)):  # Those still queued go first.
            self._close(ticket_id, RequestRecord("-", "other", error="worker_died"))
        self._core.report({}, self._number)
        self.drained.set()

    def _give_up(self) -> None:
        if self.serving:
            log.error("Worker %d is frozen", self._number)
            self.link.close()
        self.link.missed_beats = 0

    def _receive(self, message: Message) -> None:
        match message:
            case link.Acquire():
                if message.id not in self._tickets:
                    self._tickets[message.id] = self._core.ticket(RequestRecord("-", None))
                self._unanswered[message.id] = self._loop.create_task(self._answer(message))
            case link.Release():
                self._tickets[message.id].release(message.lease, message.outcome, message.usage)
            case link.Close():
                self._close(message.id, message.record)
            case link.FirstToken():
                self._tickets[message.id].first_token(message.lease)
            case link.Report():
                self._core.report(message.activity, self._number)
            case link.GetPage() | link.Ask():
                self._unanswered[message.id] = self._loop.create_task(self._answer(message))
            case link.Listening():
                self.serving = True
                self.listening.set()
            case link.Drained():
                self.drained.set()

    def _close(self, ticket_id: int, record: RequestRecord) -> None:
        if task := self._unanswered.pop(ticket_id, None):
            task.cancel()
        ticket = self._tickets.pop(ticket_id, None) or self._core.ticket(record)
        ticket.record = record
        ticket.close()

    async def _answer(self, message: link.Acquire | link.GetPage | link.Ask) -> None:
        answer: Message
        try:
            if isinstance(message, link.Acquire):
                lease = await self._tickets[message.id].acquire(message.needs)
                terms = (lease.number, lease.endpoint, lease.reason, lease.uncached, lease.splits)
                answer = link.Leased(message.id, *terms)
            elif isinstance(message, link.Ask):
                answer = link.Told(message.id, await self._core.ask(message.question))
            else:
                answer = link.Page(message.id, await self._core.page(message.request))
        except ProxyError as refusal:
            answer = link.Denied(
                message.id, refusal.status, refusal.code, refusal.message, refusal.headers
            )
        except Exception:  # Unanswered, the worker's client would wait for ever.
            log.exception("Cannot answer a worker")
            answer = link.Denied(message.id, 500, "internal_error", "The proxy failed.")
        del self._unanswered[message.id]
        self.link.send(answer)

"""The scheduler's side of the link: acts for one worker, and cleans up after it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from lbproxy.core import link
from lbproxy.core.contract import Control, PageReply, PageRequest, Record, Ticket
from lbproxy.core.link import Link, Message
from lbproxy.routing.refusal import Refusal

log = logging.getLogger(__name__)


class Host:
    def __init__(
        self, number: int, control: Control, pages: Callable[[PageRequest], Awaitable[PageReply]]
    ) -> None:
        self.link = Link(self._receive)
        self.listening, self.drained = asyncio.Event(), asyncio.Event()
        self._number, self._control, self._pages = number, control, pages
        self._tickets: dict[int, Ticket] = {}
        self._unanswered: dict[int, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()

    def release_all(self) -> None:
        for ticket_id in reversed(list(self._tickets)):  # Those still queued go first.
            self._close(ticket_id, Record("-", "other", error="worker_died"))
        self._control.report({}, self._number)
        self.drained.set()

    def _receive(self, message: Message) -> None:
        match message:
            case link.Acquire():
                if message.ask is not None:
                    self._tickets[message.id] = self._control.ticket(message.ask)
                self._unanswered[message.id] = self._loop.create_task(self._answer(message))
            case link.Release():
                self._tickets[message.id].release(message.outcome)
            case link.Close():
                self._close(message.id, message.record)
            case link.FirstToken():
                self._tickets[message.id].first_token()
            case link.Refused():
                self._control.refused(message.record)
            case link.Report():
                self._control.report(message.activity, self._number)
            case link.GetPage():
                self._unanswered[message.id] = self._loop.create_task(self._answer(message))
            case link.Listening():
                self.listening.set()
            case link.Drained():
                self.drained.set()

    def _close(self, ticket_id: int, record: Record) -> None:
        if task := self._unanswered.pop(ticket_id, None):
            task.cancel()
        self._tickets.pop(ticket_id).close(record)

    async def _answer(self, message: link.Acquire | link.GetPage) -> None:
        answer: Message
        try:
            if isinstance(message, link.Acquire):
                answer = link.Granted(message.id, await self._tickets[message.id].acquire())
            else:
                answer = link.Page(message.id, await self._pages(message.request))
        except Refusal as refusal:
            answer = link.Denied(message.id, refusal.status, refusal.code, refusal.message)
        except Exception:  # Unanswered, the worker's client would wait for ever.
            log.exception("Cannot answer a worker")
            answer = link.Denied(message.id, 500, "internal_error", "The proxy failed.")
        del self._unanswered[message.id]
        self.link.send(answer)

"""The core's end of the link: acts for one worker, and cleans up after it."""

import asyncio
import logging
from dataclasses import dataclass, field

from lbproxy.dispatch.contract import (
    Core,
    KvTransferParams,
    Needs,
    PageReply,
    PageRequest,
    RequestRecord,
    Ticket,
)
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.fleet.stalls import Activity
from lbproxy.tenants.charge import Charge
from lbproxy.workers.calls import CoreCalls, LeaseData, WorkerCalls
from lbproxy.workers.link import Link

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _OpenRequest:
    """A worker's request, and enough of its progress to bill it if the worker dies."""

    ticket: Ticket
    opened_at: float
    leased_at: float = 0.0
    acquiring: asyncio.Task[object] | None = None
    events: dict[int, int] = field(default_factory=dict)
    """By lease, as last reported."""


class Host(CoreCalls):
    """Passes one worker's calls on to the core."""

    def __init__(self, number: int, core: Core) -> None:
        self.link = Link(self, CoreCalls, WorkerCalls, self._give_up)
        self.worker: WorkerCalls = self.link.remote
        self.is_listening, self.is_drained = asyncio.Event(), asyncio.Event()
        self._number, self._core, self._is_serving = number, core, False
        self._requests: dict[int, _OpenRequest] = {}
        self._time = asyncio.get_running_loop().time

    def release_all(self) -> None:
        """The worker has ended. Record its open requests by what is known of them."""
        for number, request in reversed(list(self._requests.items())):  # The queued go first.
            record, now = request.ticket.record, self._time()
            record.error, record.duration = "worker_died", now - request.opened_at
            record.backend_seconds = now - request.leased_at if record.backend else 0
            record.output_estimate = sum(request.events.values())
            self.close(number, record)
        self._core.report({}, self._number)
        self.is_drained.set()

    def listening(self) -> None:
        self._is_serving = True
        self.is_listening.set()

    def drained(self) -> None:
        self.is_drained.set()

    def open(self, ticket: int, record: RequestRecord) -> None:
        self._requests[ticket] = _OpenRequest(self._core.ticket(record), self._time())

    async def charge(self, ticket: int, charge: Charge) -> dict[str, str]:
        return await self._still_open(ticket).ticket.charge(charge)

    async def may_be_refused(self, ticket: int) -> bool:
        return ticket not in self._requests or await self._requests[ticket].ticket.may_be_refused()

    async def acquire(self, ticket: int, needs: Needs) -> LeaseData:
        request = self._still_open(ticket)
        request.acquiring = asyncio.current_task()
        lease, record = await request.ticket.acquire(needs), request.ticket.record
        record.backend, record.reason = lease.endpoint.name, lease.reason
        record.billed, record.uncached = needs.uses_engine, lease.uncached
        record.attempts, request.leased_at = record.attempts + 1, self._time()
        return LeaseData(lease.number, lease.endpoint, lease.reason, lease.uncached, lease.splits)

    def first_token(self, ticket: int, lease: int) -> None:
        request = self._requests[ticket]
        request.ticket.first_token(lease)
        record, request.events[lease] = request.ticket.record, 1
        record.status, record.ttft = 200, record.ttft or self._time() - request.opened_at

    def release(self, ticket: int, lease: int, outcome: Outcome, calls_tool: bool | None) -> None:
        self._requests[ticket].ticket.release(lease, outcome, calls_tool)

    def return_transfer(self, ticket: int, params: KvTransferParams) -> None:
        self._requests[ticket].ticket.return_transfer(params)

    def close(self, ticket: int, record: RequestRecord) -> None:
        if (request := self._requests.pop(ticket, None)) is None:
            return self._core.ticket(record).close()
        if request.acquiring:
            request.acquiring.cancel()
        request.ticket.record = record
        return request.ticket.close()

    def report(self, activity: dict[str, Activity], output: list[tuple[int, int, int]]) -> None:
        self._core.report(activity, self._number)
        for ticket, lease, events in output:
            if request := self._requests.get(ticket):
                request.events[lease] = events

    async def page(self, request: PageRequest) -> PageReply:
        return await self._core.page(request)

    async def models_of_response(
        self, stored_id: str, tenant: str, credentials: bytes
    ) -> list[list[str]]:
        return await self._core.models_of_response(stored_id, tenant, credentials)

    async def has_model(self, model: str) -> bool:
        return await self._core.has_model(model)

    async def seconds_paused(self, model: str | None, of_last: float) -> float:
        return await self._core.seconds_paused(model, of_last)

    def _still_open(self, ticket: int) -> _OpenRequest:
        """An answered call starts a turn late, so the ticket's `close` can overtake it."""
        if ticket not in self._requests:
            raise ProxyError(499, "client_left", "The client has left.")
        return self._requests[ticket]

    def _give_up(self) -> None:
        if self._is_serving:
            log.error("Worker %d is frozen", self._number)
            self.link.close()
        self.link.missed_beats = 0

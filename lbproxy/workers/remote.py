"""A worker's end of the link: the same contract as in a single process."""

from collections.abc import Mapping
from itertools import count

from lbproxy.dispatch.contract import (
    KvTransferParams,
    Lease,
    Needs,
    PageReply,
    PageRequest,
    RequestRecord,
    Ticket,
)
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.fleet.stalls import Activity
from lbproxy.tenants.charge import Charge
from lbproxy.workers.calls import CoreCalls
from lbproxy.workers.link import MAX_MISSED_BEATS, Link


class RemoteCore:
    """The `Core`, as a worker reaches it."""

    def __init__(self, link: Link) -> None:
        self.calls: CoreCalls = link.remote
        self.output: list[tuple[int, int, int]] = []
        """The streams' progress since the last report."""
        self._link, self._numbers = link, count()

    @property
    def responsive(self) -> bool:
        return self._link.missed_beats <= MAX_MISSED_BEATS

    def ticket(self, record: RequestRecord) -> "RemoteTicket":
        return RemoteTicket(self, next(self._numbers), record)

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        output, self.output = self.output, []
        self.calls.report(dict(activity), output)

    async def page(self, request: PageRequest) -> PageReply:
        return await self.calls.page(request)

    async def models_of_response(
        self, stored_id: str, tenant: str, credentials: bytes
    ) -> list[list[str]]:
        return await self.calls.models_of_response(stored_id, tenant, credentials)

    async def has_model(self, model: str) -> bool:
        return await self.calls.has_model(model)

    async def seconds_paused(self, model: str | None, of_last: float) -> float:
        return await self.calls.seconds_paused(model, of_last)


class RemoteTicket(Ticket):
    """A ticket whose real self is in the core's process, from its first use on."""

    __slots__ = ("_core", "_is_open", "_number")

    def __init__(self, core: RemoteCore, number: int, record: RequestRecord) -> None:
        self._core, self._number, self.record, self._is_open = core, number, record, False

    async def charge(self, charge: Charge) -> dict[str, str]:
        return await self._core.calls.charge(self._opened(), charge)

    async def may_be_refused(self) -> bool:
        return await self._core.calls.may_be_refused(self._number)

    async def acquire(self, needs: Needs) -> Lease:
        """If the client leaves meanwhile, `close` frees whatever the core has leased."""
        data = await self._core.calls.acquire(self._opened(), needs)
        lease = Lease(self, data.number, data.endpoint, data.reason, data.uncached)
        lease.splits = data.splits
        return lease

    def first_token(self, lease: int) -> None:
        self._core.calls.first_token(self._number, lease)

    def note_output(self, lease: int, events: int) -> None:
        self._core.output.append((self._number, lease, events))

    def release(self, lease: int, outcome: Outcome, calls_tool: bool | None) -> None:
        self._core.calls.release(self._number, lease, outcome, calls_tool)

    def return_transfer(self, params: KvTransferParams) -> None:
        self._core.calls.return_transfer(self._number, params)

    def close(self) -> None:
        self._core.calls.close(self._number, self.record)

    def _opened(self) -> int:
        if not self._is_open:
            self._is_open = True
            self._core.calls.open(self._number, self.record)
        return self._number

"""What a worker and the core may ask of each other. This is the link's only definition.

An `async` method is answered, with its result or a `ProxyError`. A plain one is a one-way notice.
The annotations decide how arguments and results are decoded. `dispatch/contract.py` explains most
of these; here a ticket goes by its number.
"""

from typing import NamedTuple, Protocol

from lbproxy.dispatch.contract import KvTransferParams, Needs, PageReply, PageRequest, RequestRecord
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.fleet.fleet import Scope
from lbproxy.fleet.stalls import Activity
from lbproxy.tenants.charge import Charge
from lbproxy.upstream.endpoint import Endpoint


class LeaseData(NamedTuple):
    """A `Lease` without its ticket."""

    number: int
    endpoint: Endpoint
    reason: str
    uncached: int
    splits: bool


class CoreCalls(Protocol):
    """What a worker may ask of the core."""

    def listening(self) -> None: ...

    def drained(self) -> None: ...

    def open(self, ticket: int, record: RequestRecord) -> None:
        """The record so far stands in for the final one, should the worker die."""

    async def charge(self, ticket: int, charge: Charge) -> dict[str, str]: ...

    async def may_be_refused(self, ticket: int) -> bool: ...

    async def acquire(self, ticket: int, needs: Needs) -> LeaseData: ...

    def first_token(self, ticket: int, lease: int) -> None: ...

    def release(
        self, ticket: int, lease: int, outcome: Outcome, calls_tool: bool | None
    ) -> None: ...

    def return_transfer(self, ticket: int, params: KvTransferParams) -> None: ...

    def close(self, ticket: int, record: RequestRecord) -> None: ...

    def report(self, activity: dict[str, Activity], output: list[tuple[int, int, int]]) -> None:
        """`output` has a ticket, a lease and its events so far, for each stream that has moved."""

    async def page(self, request: PageRequest) -> PageReply: ...

    async def models_of_response(
        self, stored_id: str, tenant: str, credentials: bytes
    ) -> list[list[str]]: ...

    async def has_model(self, model: str) -> bool: ...

    async def seconds_paused(self, model: str | None, of_last: float) -> float: ...


class WorkerCalls(Protocol):
    """What the core may tell a worker."""

    def abandon(self, backend: str, scope: Scope, answer_ids: list[str]) -> None: ...

    def configure(self, setup: bytes) -> None: ...

    def drain(self, notice: float, timeout: float) -> None: ...

"""All that passes between a request's handler and the shared state.

It is plain data, a few awaited calls and one-way reports, so the two sides can be in one process or
in two.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol, Self

import msgspec

from lbproxy.dispatch.outcomes import Outcome
from lbproxy.fleet.stalls import Activity
from lbproxy.scheduler.prompt import Prompt
from lbproxy.tenants.charge import Charge
from lbproxy.upstream.endpoint import Endpoint
from lbproxy.vllm.usage import Usage

MAX_TRANSFER_AGE = 15.0  # Half the time for which vLLM keeps a prefill's blocks pinned.


class Needs(msgspec.Struct, gc=False, array_like=True):
    """What the core must know of a request to find it a backend."""

    prompt: Prompt
    uses_engine: bool = False
    """Whether a success shows the engine to work: a dead one still tokenizes."""
    lacks_model: bool = False
    """A readable body names no model, as opposed to a body that could not be read."""
    stored_id: str | None = None
    """The stored response that the request refers to."""
    credentials: bytes = b""
    """The header lines with which to look for that response."""
    queues: bool = True
    """False for a route that gives the engine no work, and so need not wait for room."""
    own_key: bool = False
    """The backend gets the proxy's key or none, so a 401 cannot be the caller's mistake."""
    resumes: bool = False
    """It continues an answer that was cut."""
    splittable: bool = False
    is_leg: bool = False
    """It asks for a prefill backend, for the decoder that the ticket has just leased."""
    names_transfer: bool = False
    """The body has `kv_transfer_params` of the caller's own, or cannot be searched for them."""
    bars_prefix_cache: bool = False
    """vLLM drops the tenant's salt on its route, so only a server without that cache may get it."""


class KvTransferParams(msgspec.Struct, gc=False, array_like=True):
    """A prefill backend's `kv_transfer_params`: where a decoder finds one prompt's blocks."""

    params: bytes
    source: str
    made_at: float


class RequestRecord(msgspec.Struct, gc=False, array_like=True):
    """A finished request, for logs and metrics. It has no text of a prompt and no key.

    The handler fills it in once, when the request has ended.
    """

    request_id: str
    route: str | None
    """None for a request that is not worth recording, such as a probe."""
    status: int = 499
    error: str | None = None
    backend: str | None = None
    reason: str | None = None
    attempts: int = 0
    ttft: float | None = None
    duration: float = 0.0
    backend_seconds: float = 0.0
    """For how long its last attempt was on its backend."""
    backend_message: str | None = None
    """The start of the backend's own error, for the dashboard. It is never logged."""
    output_estimate: int = 0
    """The tokens that the client was sent, if `usage` lacks them."""
    input_correction: int = 0
    """What the backend's tokenizer adds to the estimate of its input, if `usage` lacks that."""
    usage: Usage | None = None
    stored_id: str | None = None
    resumes: tuple[str, ...] = ()
    """What came of each cut."""
    prefill_backend: str | None = None
    asked: Prompt | None = None
    """Names the model and tenant of a request that is refused before it looks for a backend."""
    alias: str | None = None
    trace_id: str | None = None
    read_id: str | None = None
    """The stored response that it reads or cancels, whose usage is not this request's."""
    uncached: int = 0
    """The prompt tokens that the backend was expected to lack."""
    charge: Charge | None = None
    """What was taken from its tenant's limits on entry."""
    billed: bool = False
    estimated: Usage | None = None
    """The part of `usage` that no backend reported."""

    @property
    def is_broken(self) -> bool:
        """Whether it failed after a status that said all was well."""
        return self.status == 200 and self.error is not None and self.error != "client_left"


class PageRequest(msgspec.Struct, array_like=True):
    """A request that the proxy answers itself, from shared state."""

    route: str
    path: str
    body: bytes = b""
    credentials: bytes = b""
    prompt: Prompt | None = None
    tenant: str = ""
    query: str = ""


class PageReply(msgspec.Struct, array_like=True):
    """The answer to a `PageRequest`."""

    body: bytes
    status: int = 200
    headers: dict[str, str] = msgspec.field(
        default_factory=lambda: {"Content-Type": "application/json"}
    )


class Lease:
    """One backend for one attempt. Set its `outcome`; leaving its `with` block releases it."""

    __slots__ = (
        "calls_tool", "endpoint", "number", "outcome", "reason", "splits", "ticket", "traceparent",
        "uncached",
    )  # fmt: skip

    def __init__(
        self, ticket: "Ticket", number: int, endpoint: Endpoint, reason: str, uncached: int
    ) -> None:
        self.ticket, self.number, self.endpoint, self.reason = ticket, number, endpoint, reason
        self.uncached = uncached
        """The tokens that the backend will probably have to prefill."""
        self.splits = False
        """Whether to ask for a prefill leg."""
        self.outcome = Outcome.LEFT
        self.calls_tool: bool | None = None
        """Whether the answer ended in a tool call. None unless it reached its end."""
        self.traceparent: str | None = None

    def first_token(self) -> None:
        self.ticket.first_token(self.number)

    def note_output(self, events: int) -> None:
        self.ticket.note_output(self.number, events)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ticket.release(self.number, self.outcome, self.calls_tool)


class Ticket(ABC):
    """One request's account with the core. It may own several leases at once."""

    __slots__ = ("record",)
    record: RequestRecord

    @abstractmethod
    async def charge(self, charge: Charge) -> dict[str, str]:
        """Take the request from its tenant's limits. Return headers for it, or raise a 429."""

    @abstractmethod
    async def may_be_refused(self) -> bool:
        """False while it has a backend, or is in a wait that cannot end in a refusal."""

    @abstractmethod
    async def acquire(self, needs: Needs) -> Lease:
        """Get a backend that has not failed this request. Raises `ProxyError`."""

    @abstractmethod
    def first_token(self, lease: int) -> None: ...

    @abstractmethod
    def release(self, lease: int, outcome: Outcome, calls_tool: bool | None) -> None: ...

    def note_output(self, lease: int, events: int) -> None:  # noqa: B027
        """A worker reports this now and then, so that it can be billed if the worker dies."""

    def return_transfer(self, params: KvTransferParams) -> None:  # noqa: B027
        """No decoder was sent these, so the core has their blocks freed."""

    @abstractmethod
    def close(self) -> None:
        """Give up whatever is still leased or awaited, and file the record."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Core(Protocol):
    """The shared state, in this process or over a worker's link."""

    @property
    def responsive(self) -> bool: ...

    def ticket(self, record: RequestRecord) -> Ticket: ...

    async def page(self, request: PageRequest) -> PageReply:
        """Raises `ProxyError`."""

    async def models_of_response(
        self, stored_id: str, tenant: str, credentials: bytes
    ) -> list[list[str]]:
        """The models that can continue a stored response, as lists, the best first."""

    async def has_model(self, model: str) -> bool:
        """Whether a backend has listed a model of this name."""

    async def seconds_paused(self, model: str | None, of_last: float) -> float:
        """For how much of the last seconds an admin had the model's servers paused."""

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        """Report open requests by backend name, in place of the reporter's last report."""

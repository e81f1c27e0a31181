"""All that passes between a request's handler and the shared state.

It is plain data, a few awaited calls and one-way reports, so the two sides can be in one process or
in two.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum
from typing import Any, Protocol, Self

import msgspec

from lbproxy.fleet.stalls import Activity
from lbproxy.scheduler.prompt import Prompt
from lbproxy.upstream.endpoint import Endpoint


class Outcome(Enum):
    """How one attempt on one backend ended."""

    SERVED = "served"
    PASSED = "passed"  # An answer that says nothing of the backend's health, such as a redirect.
    LEFT = "left"  # The client went away, or its time ran out.
    EXHAUSTED = "exhausted"  # The proxy itself had no descriptor left.
    # After output had begun.
    CUT = "cut"
    HALTED = "halted"  # The backend ended it in good order, with an abort.
    # Before any output. `retries` says when the request may move.
    UNREACHABLE = "unreachable"
    OVERRUN = "overrun"  # Connecting timed out, as it does when an accept queue is full.
    DROPPED = "dropped"
    ERROR = "error"
    UNCLEAR = "unclear"  # An error event without a code: it may be anyone's fault.
    ABORTED = "aborted"
    BUSY = "busy"
    STALLED = "stalled"
    WRONG_MODEL = "wrong_model"
    NOT_FOUND = "not_found"  # A 404 that does not speak of the model.
    TOO_LONG = "too_long"
    DENIED = "denied"  # It does not take the key.
    REFUSED = "refused"  # Any other 4xx.


CLIENT_ERRORS = (
    Outcome.WRONG_MODEL, Outcome.NOT_FOUND, Outcome.TOO_LONG, Outcome.DENIED, Outcome.REFUSED,
)  # fmt: skip
MAX_HANDLE_AGE = 15.0  # Half of vLLM's lease, which only a decoder can renew.


class Needs(msgspec.Struct, gc=False, array_like=True):
    """What the core must know of a call to find it a backend."""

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


class KvTransferParams(msgspec.Struct, gc=False, array_like=True):
    """A prefill backend's `kv_transfer_params`: where a decoder finds one prompt's blocks."""

    params: bytes
    source: str
    made_at: float


class Usage(msgspec.Struct, gc=False, array_like=True):
    """Tokens, as far as an answer reports them."""

    prompt: int | None = None
    cached: int | None = None
    output: int | None = None


class RequestRecord(msgspec.Struct, gc=False, array_like=True):
    """A finished request, for logs and metrics. It holds no text of a prompt and no key."""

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
    events: int = 0
    usage: Usage | None = None
    stored_id: str | None = None
    resumes: tuple[str, ...] = ()
    """What came of each cut."""
    prefill_backend: str | None = None
    handle: KvTransferParams | None = None
    """One that has not been sent. If it is still here at the end, the core frees its blocks."""
    asked: Prompt | None = None
    """Names the model and tenant of a request that is refused before it looks for a backend."""
    alias: str | None = None
    trace_id: str | None = None
    read_id: str | None = None
    """The stored response that it reads or cancels, whose usage is not this request's."""
    uncached: int = 0
    """The prompt tokens that the backend was expected to lack."""
    charged: int = 0
    """The tokens taken from its tenant's allowance on entry."""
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
    body: bytes
    status: int = 200
    headers: dict[str, str] = msgspec.field(
        default_factory=lambda: {"Content-Type": "application/json"}
    )


class Admit(msgspec.Struct, gc=False, array_like=True, tag=True):
    """Charges a request to its tenant. Answered with the `x-ratelimit-` headers, or a 429."""

    tenant: str
    tokens: int


class ModelsOfResponse(msgspec.Struct, array_like=True, tag=True):
    """Answered with the models that can continue a stored response, as lists, the best first."""

    stored_id: str
    tenant: str
    credentials: bytes


class SecondsPaused(msgspec.Struct, gc=False, array_like=True, tag=True):
    """Answered with how much of the last seconds an admin had the model's servers paused."""

    model: str | None
    of_last: float


Question = Admit | ModelsOfResponse | SecondsPaused


class Lease:
    """One backend for one attempt. Set its `outcome`; leaving its `with` block releases it."""

    __slots__ = (
        "endpoint", "number", "outcome", "reason", "splits", "ticket", "traceparent", "uncached",
        "usage",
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
        self.usage: Usage | None = None
        self.traceparent: str | None = None

    def first_token(self) -> None:
        self.ticket.first_token(self.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ticket.release(self.number, self.outcome, self.usage)


class Ticket(ABC):
    """One request's account with the core. It may own several leases at once."""

    __slots__ = ("record",)
    record: RequestRecord

    @abstractmethod
    async def acquire(self, needs: Needs) -> Lease:
        """Get a backend that has not failed this request. Raises `ProxyError`."""

    @abstractmethod
    def first_token(self, lease: int) -> None: ...

    @abstractmethod
    def release(self, lease: int, outcome: Outcome, usage: Usage | None) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Give up whatever is still leased or awaited, and file the record."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Core(Protocol):
    @property
    def responsive(self) -> bool: ...

    def ticket(self, record: RequestRecord) -> Ticket: ...

    async def page(self, request: PageRequest) -> PageReply:
        """Raises `ProxyError`."""

    async def ask(self, question: Question) -> Any:
        """Raises `ProxyError`."""

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        """Report open requests by backend name, in place of the reporter's last report."""

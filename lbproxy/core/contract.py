"""All that passes between a request's handler and the shared state.

It is plain data, one awaited call and one-way reports, so the two sides can be in one process or
in two.
"""

from collections.abc import Mapping
from enum import Enum
from typing import Protocol

import msgspec

from lbproxy.fleet.stalls import Activity
from lbproxy.routing.prompt import Prompt
from lbproxy.upstream.endpoint import Endpoint


class Outcome(Enum):
    """How one attempt on one backend ended."""

    SERVED = "served"
    PASSED = "passed"  # An answer that says nothing of the backend's health, such as a 400.
    LEFT = "left"  # The client went away, or its time ran out.
    CUT = "cut"  # The backend failed after output had begun.
    EXHAUSTED = "exhausted"  # The proxy itself had no descriptor left.
    # These leave the request free to move.
    UNREACHABLE = "unreachable"
    DROPPED = "dropped"
    ERROR = "error"
    UNCLEAR = "unclear"  # An abort, or an error event without a code: it may be anyone's fault.
    BUSY = "busy"
    STALLED = "stalled"
    WRONG_MODEL = "wrong_model"


class Ask(msgspec.Struct, gc=False, array_like=True):
    prompt: Prompt
    uses_engine: bool = False
    """Whether a success shows the engine to work: a dead one still tokenizes."""
    lacks_model: bool = False
    """A readable body names no model, as opposed to a body that could not be read."""
    stored_id: str | None = None
    """The stored response that the request refers to."""
    credentials: bytes = b""
    """The header lines with which to look for that response."""


class Grant(msgspec.Struct, gc=False, array_like=True):
    endpoint: Endpoint
    reason: str
    unlisted: bool
    """The backend's models are unknown, so its 404 is not the last word."""


class Record(msgspec.Struct, gc=False, array_like=True):
    """A finished request, for logs and metrics. It holds no text of a prompt and no key."""

    request_id: str
    route: str
    status: int = 499
    error: str | None = None
    backend: str | None = None
    reason: str | None = None
    attempts: int = 0
    ttft: float | None = None
    duration: float = 0.0
    events: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    stored_id: str | None = None


class PageRequest(msgspec.Struct, array_like=True):
    """A request that the proxy answers itself, from shared state."""

    path: str
    body: bytes = b""
    credentials: bytes = b""
    affinity: int | None = None


class PageReply(msgspec.Struct, array_like=True):
    body: bytes
    status: int = 200
    headers: dict[str, str] = msgspec.field(
        default_factory=lambda: {"Content-Type": "application/json"}
    )


class Ticket(Protocol):
    """One request's dealings with the scheduler."""

    async def acquire(self) -> Grant:
        """Get a backend, or the next one after a failure. Raises `Refusal`."""

    def first_token(self) -> None: ...

    def release(self, outcome: Outcome) -> None: ...

    def close(self, record: Record) -> None:
        """The last call, on every way out. It gives up whatever is still held or awaited."""


class Control(Protocol):
    def ticket(self, ask: Ask) -> Ticket: ...

    def refused(self, record: Record) -> None:
        """Report a request that never got a ticket."""

    def report(self, activity: Mapping[str, Activity], reporter: int = 0) -> None:
        """Report open requests by backend name, in place of the reporter's last report."""

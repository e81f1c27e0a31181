"""A client's request as it arrives."""

import asyncio
from typing import Protocol

from lbproxy.routing.refusal import Refusal
from lbproxy.upstream.outbox import Outbox


class Client(Protocol):
    """What a handler needs of the connection."""

    transport: asyncio.Transport
    task: asyncio.Task[None]
    outbox: Outbox
    backed_up: bool

    async def more_body(self, deadline: float) -> None: ...

    async def drain(self) -> None: ...


class Request:
    __slots__ = (
        "body_parts", "body_size", "client", "complete", "error", "handling", "headers", "http11",
        "keep_alive", "lines", "method", "noted", "target",
    )  # fmt: skip

    def __init__(self, client: Client) -> None:
        self.client = client
        self.method = self.target = self.lines = b""
        self.noted: dict[bytes, bytes] = {}
        """The headers that the proxy acts on, by lower-case name."""
        self.headers: list[tuple[bytes, bytes]] = []
        """Those that go upstream as they are. Once all have come, they are moved to `lines`."""
        self.body_parts: list[bytes] = []
        self.body_size = 0
        self.http11 = True
        self.keep_alive = self.complete = self.handling = False
        self.error: Refusal | None = None

    @property
    def path(self) -> str:
        """Still percent-encoded."""
        return self.target.partition(b"?")[0].decode(errors="replace")

    def interrupt(self, error: Refusal) -> None:
        """Have the handler end the request with this error, whatever it is waiting for."""
        if self.error is None:
            self.error = error
            if self.handling:
                self.client.task.cancel()

"""Reads request bodies, within limits on size, time and total memory."""

import asyncio

from lbproxy.proxy.request import Request
from lbproxy.routing.refusal import Refusal

MIN_BYTES_PER_SECOND = 8 << 10  # Past the timeout, a body must have arrived at least this fast.
_JOINED_ASIDE_BYTES = 4 << 20


class Bodies:
    def __init__(self, max_size: int, max_total: int, timeout: float) -> None:
        self._max_size, self._max_total, self._timeout = max_size, max_total, timeout
        self.held = 0
        """Bytes in memory. Whoever reads a body subtracts its length when done with it."""

    async def read(self, request: Request) -> bytes:
        if not request.complete:
            await self._wait_for_all(request)
        parts, request.body_parts = request.body_parts, []
        if request.body_size < _JOINED_ASIDE_BYTES:
            body = b"".join(parts)
        else:
            body = await self._join_aside(parts, request.body_size)
        self._check(len(body), len(body))
        self.held += len(body)
        return body

    async def _join_aside(self, parts: list[bytes], size: int) -> bytes:
        """Touching that much new memory is slow, and a large join releases the GIL."""
        self._check(size, size)
        self.held += size
        try:
            return await asyncio.to_thread(b"".join, parts)
        finally:
            self.held -= size

    async def _wait_for_all(self, request: Request) -> None:
        declared = int(request.noted.get(b"content-length", b"0")[-20:])  # Zeros may pad it.
        self._check(declared, declared)
        if request.http11 and request.noted.get(b"expect", b"").lower() == b"100-continue":
            request.client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        time, counted = asyncio.get_running_loop().time, 0
        start = time()
        try:
            while not request.complete:
                self._check(request.body_size, request.body_size - counted)
                self.held += request.body_size - counted
                counted = request.body_size
                earned = min(time(), start + counted / MIN_BYTES_PER_SECOND)
                await request.client.more_body(earned + self._timeout)
        finally:
            self.held -= counted

    def _check(self, size: int, more: int) -> None:
        if size > self._max_size:
            message = f"The request body is larger than the limit of {self._max_size} bytes."
            raise Refusal(413, "body_too_large", message)
        if self.held + more > self._max_total:
            raise Refusal(503, "buffer_full", "The proxy holds too many requests. Try again soon.")

"""Reads request bodies, within limits on size, time and total memory."""

import asyncio
from typing import Protocol, Self

from aiohttp import HttpVersion11, web

from lbproxy.errors import ProxyError
from lbproxy.workers.buffer_ledger import BufferLedger

MIN_BYTES_PER_SECOND = 8 << 10  # Past the timeout, a body must have arrived at least this fast.
TENANT_SHARE = 7 / 8  # Of the room that the others leave, so that there is always some for them.
# One join is faster than a growing buffer, but for a moment it takes twice the memory.
_MAX_JOINED_PIECES = 8


class Borrower(Protocol):
    """Uses the buffer's spare room until a body needs it."""

    def give_up(self) -> None:
        """Free what it keeps, and call `Buffer.take_back`."""


class Buffer:
    """Counts the bytes that requests keep in memory, and lends out the room that they leave."""

    def __init__(
        self, size: int, max_body: int, timeout: float, ledger: BufferLedger | None = None
    ) -> None:
        self.max_body, self.timeout = max_body, timeout
        self._size, self._used, self._lent = size, 0, 0
        self._ledger = ledger
        # A worker cannot call in another's loans, so together they may take only half.
        self._max_lent = size // (2 * ledger.workers) if ledger else size
        self._by_tenant: dict[str, int] = {}
        self._loans: dict[Borrower, int] = {}

    def has_room(self, tenant: str, more: int, charged: int = 0) -> bool:
        """For a body that has `charged` bytes so far. A tenant's only body may take it all."""
        own = self._by_tenant.get(tenant, 0)
        room = self._own_size() - self._used + own
        return own + more <= (room * TENANT_SHARE if own > charged else room)

    def count(self, tenant: str, more: int) -> None:
        self._used += more
        if own := self._by_tenant.pop(tenant, 0) + more:
            self._by_tenant[tenant] = own
        while self._loans and self._used + self._lent > self._own_size():
            next(reversed(self._loans)).give_up()  # The youngest has the least to lose.
        if self._ledger:
            self._ledger.publish(self._used + self._lent)

    def lend(self, borrower: Borrower, size: int) -> bool:
        """Make its loan this large, if there is room."""
        more = size - self._loans.get(borrower, 0)
        if self._lent + more > min(self._max_lent, self._own_size() - self._used):
            return False
        self._lent += more
        self._loans[borrower] = size
        if self._ledger:
            self._ledger.publish(self._used + self._lent)
        return True

    def take_back(self, borrower: Borrower) -> None:
        self._lent -= self._loans.pop(borrower, 0)
        if self._ledger:
            self._ledger.publish(self._used + self._lent)

    def _own_size(self) -> int:
        return self._size - self._ledger.others() if self._ledger else self._size


class Body:
    """A request's body, and its account with the buffer. Both end with its `with` block."""

    __slots__ = ("_buffer", "_charged", "data", "tenant")

    def __init__(self, buffer: Buffer, tenant: str) -> None:
        self._buffer, self.tenant, self._charged = buffer, tenant, 0
        self.data: bytes | bytearray = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.data = b""  # A traceback may keep this object for long.
        if self._charged:
            self._buffer.count(self.tenant, -self._charged)

    def charge(self, more: int) -> bool:
        """Count more bytes, or fewer. Return False if that is more than the buffer has room for."""
        fits = more <= 0 or self._buffer.has_room(self.tenant, more, self._charged)
        self._buffer.count(self.tenant, more)
        self._charged += more
        return fits

    def sibling(self) -> "Body":
        """An empty one, for an edited copy."""
        return Body(self._buffer, self.tenant)

    def replace(self, data: bytes | bytearray) -> None:
        """With an edited copy, which is kept whatever room there is."""
        self.charge(len(data) - len(self.data))
        self.data = data

    def drop(self) -> bytes | bytearray:
        self.charge(-len(self.data))
        data, self.data = self.data, b""
        return data

    async def read(self, request: web.BaseRequest) -> None:
        if request.headers.get("transfer-encoding", "chunked").lower() != "chunked":
            raise ProxyError(
                501, "not_implemented", "The only transfer coding supported is chunked."
            )
        if request.content.is_eof():
            self.data = request.content.read_nowait()
            self._check(len(self.data), self.charge(len(self.data)))
        else:
            await self._read_as_it_comes(request)

    async def _read_as_it_comes(self, request: web.BaseRequest) -> None:
        buffer, content = self._buffer, request.content
        declared = int(request.headers.get("content-length", "0")[-20:])  # Zeros may pad it.
        self._check(declared, buffer.has_room(self.tenant, declared))
        expects = request.headers.get("expect", "").lower() == "100-continue"
        if expects and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        time, pieces, size = asyncio.get_running_loop().time, list[bytes](), 0
        self.data, start = bytearray(), time()
        try:
            while not content.at_eof():
                if not (piece := content.read_nowait()):
                    earned = min(time(), start + size / MIN_BYTES_PER_SECOND)
                    async with asyncio.timeout_at(earned + buffer.timeout):
                        piece = await content.readany()
                size += len(piece)
                self._check(size, self.charge(len(piece)))
                pieces.append(piece)
                if self.data or len(pieces) > _MAX_JOINED_PIECES:
                    self.data += b"".join(pieces)
                    pieces.clear()
        except TimeoutError:
            raise ProxyError(408, "body_timeout", "The body stopped arriving.") from None
        self.data = self.data or b"".join(pieces)

    def _check(self, size: int, fits: bool) -> None:
        if size > (limit := self._buffer.max_body):
            message = f"The request body is larger than the limit of {limit} bytes."
            raise ProxyError(413, "body_too_large", message)
        if not fits:
            raise ProxyError(
                503, "buffer_full", "The proxy is buffering too many requests. Try again soon."
            )

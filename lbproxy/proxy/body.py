"""Reads request bodies, within limits on size, time and total memory."""

import asyncio

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from lbproxy.routing.refusal import Refusal

MIN_BYTES_PER_SECOND = 8 << 10  # Past the timeout, a body must have arrived at least this fast.


class Bodies:
    def __init__(self, max_size: int, max_total: int, timeout: float) -> None:
        self._max_size, self._max_total, self._timeout = max_size, max_total, timeout
        self.held = 0
        """Bytes in memory. Whoever reads a body subtracts its length when done with it."""

    async def read(self, request: web.BaseRequest, noted: dict[bytes, bytes]) -> bytes:
        content = request.content
        try:
            if content.is_eof():  # The usual case, and it needs no timer.
                body = content.read_nowait()
                self._check(len(body), len(body))
                self.held += len(body)
                return body
            declared = int(noted.get(b"content-length", 0))
            self._check(declared, declared)
            expects = noted.get(b"expect", b"").lower() == b"100-continue"
            if expects and request.version >= HttpVersion11 and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            return await self._read_in_parts(request)
        except (HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "bad_body", "The request body's framing is broken.") from None

    async def _read_in_parts(self, request: web.BaseRequest) -> bytes:
        loop, parts, size = asyncio.get_running_loop(), [], 0
        start = loop.time()
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                while part := await request.content.readany():
                    self._check(size + len(part), len(part))
                    parts.append(part)
                    size += len(part)
                    self.held += len(part)
                    earned = min(loop.time(), start + size / MIN_BYTES_PER_SECOND)
                    if earned + self._timeout > (deadline.when() or 0) + self._timeout / 16:
                        deadline.reschedule(earned + self._timeout)
        except BaseException as error:
            self.held -= size
            if isinstance(error, TimeoutError):
                raise Refusal(408, "body_timeout", "The request body stopped arriving.") from None
            raise
        return b"".join(parts)

    def _check(self, size: int, more: int) -> None:
        if size > self._max_size:
            message = f"The request body is larger than the limit of {self._max_size} bytes."
            raise Refusal(413, "body_too_large", message)
        if self.held + more > self._max_total:
            raise Refusal(503, "buffer_full", "The proxy holds too many requests. Try again soon.")

"""The client's side of a request.

A stream is written straight to the client's transport, sparing a task switch per event. That
relies on aiohttp's `prepare` sending the headers at once and its `write_eof` sending only the last
chunk.
"""

import asyncio

from aiohttp import HttpVersion11, web
from multidict import CIMultiDict

from lbproxy.fleet.seam import Record
from lbproxy.proxy.errors import error_body, error_event, error_headers
from lbproxy.routing.refusal import Refusal

_BACKED_UP_BYTES = 64 << 10
_EVENT_STREAM = "text/event-stream; charset=utf-8"


class Reply:
    __slots__ = (
        *("_chunked", "_events", "_loop", "_request", "_transport", "_written_at", "added"),
        *("cors", "record", "started", "stream"),
    )

    def __init__(self, request: web.BaseRequest, record: Record) -> None:
        self._request, self.record = request, record
        self._loop = asyncio.get_running_loop()
        self.started = self._written_at = self._loop.time()
        self.added = {"x-request-id": record.request_id}
        self.cors = False  # If set, the proxy alone decides which origins are allowed.
        self.stream: web.StreamResponse | None = None
        """Set once a status has been sent and cannot be taken back."""
        self._chunked = self._events = False

    def whole(self, status: int, headers: CIMultiDict[str], body: bytes) -> web.Response:
        self.record.status = status
        return web.Response(status=status, headers=self._with_ours(headers), body=body)

    async def open(self, status: int, headers: CIMultiDict[str], *, events: bool) -> None:
        if self.stream is not None:
            return
        if events:
            headers.popall("Content-Length", None)  # Comments and an error may be added.
        if "Content-Length" not in headers:
            headers["X-Accel-Buffering"] = "no"
        if (transport := self._request.transport) is None or transport.is_closing():
            raise ConnectionResetError
        self.record.status, self._events, self._transport = status, events, transport
        self.stream = web.StreamResponse(status=status, headers=self._with_ours(headers))
        if "Content-Length" not in headers:
            self._chunked = self._request.version >= HttpVersion11
            if not self._chunked:
                self.stream.force_close()  # For HTTP/1.0, the close marks the end.
        await self.stream.prepare(self._request)

    def write(self, data: bytes) -> bool:
        """Return True if the client has fallen behind, and should be waited for."""
        transport = self._transport
        if transport.is_closing():
            return False
        transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)
        self._written_at = self._loop.time()
        return transport.get_write_buffer_size() > _BACKED_UP_BYTES

    async def drain(self) -> None:
        await self._request.writer.drain()

    async def keep_alive(self, silence: float) -> None:
        """Until cancelled, send a comment whenever nothing has been sent for that long."""
        while self._events or self.stream is None:
            if (wait := self._written_at + silence - self._loop.time()) > 0.001:
                await asyncio.sleep(wait)
                continue
            try:
                await self.open(200, CIMultiDict({"Content-Type": _EVENT_STREAM}), events=True)
            except ConnectionError:
                return
            self.write(b": keep-alive\n\n")
            self._written_at = self._loop.time()

    def refuse(self, refusal: Refusal) -> web.StreamResponse:
        """Answer with an error, or cut an answer that has begun so that it cannot pass as whole."""
        self.record.error, path = refusal.code, self._request.rel_url.raw_path
        if self.stream is None:
            headers = CIMultiDict(error_headers(refusal))
            return self.whole(refusal.status, headers, error_body(refusal, path))
        if self._events:
            self.write(error_event(refusal, path))
        self._transport.close()  # Flushes, and leaves out the last chunk.
        return self.stream

    def _with_ours(self, headers: CIMultiDict[str]) -> CIMultiDict[str]:
        if self.cors:
            for name in [name for name in headers if name.lower().startswith("access-control-")]:
                headers.popall(name, None)
            if "origin" not in headers.get("Vary", "").lower():
                headers.add("Vary", "Origin")
        headers.extend(self.added)
        return headers

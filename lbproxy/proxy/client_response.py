"""The client's side of a request: its head, its body, and the proxy's own errors."""

import asyncio
import logging
import socket
import struct
from collections.abc import AsyncIterator, Callable
from typing import Self, cast

from aiohttp import HttpVersion11, web

from lbproxy.errors import ProxyError
from lbproxy.proxy.client_connection import ClientConnection, LastResponse
from lbproxy.vllm.apis import api_for_errors
from lbproxy.vllm.sse import encode_json

log = logging.getLogger(__name__)

HeaderList = list[tuple[str, str]]


class ClientResponse:
    """What one client is sent. Whatever ends its `with` block, it leaves aiohttp a `response`."""

    __slots__ = (
        "_connection", "_interruption", "_request", "_task", "_transport", "error", "has_begun",
        "headers", "is_chunked", "is_silent", "is_stream", "is_whole", "placement", "response",
        "status",
    )  # fmt: skip
    response: web.StreamResponse

    def __init__(self, request: web.BaseRequest, request_id: str) -> None:
        self._request, self._connection = request, cast(ClientConnection, request.protocol)
        self._transport = cast(asyncio.Transport, self._connection.transport)
        self._task = cast(asyncio.Task[None], asyncio.current_task())
        self._interruption: ProxyError | None = None
        self.headers = {"x-request-id": request_id}
        """The proxy's own, which go on whatever answer there is."""
        self.placement: Callable[[], HeaderList] | None = None
        """Gives the headers that name the backend, which may change until the head is sent."""
        self.status = 499
        self.error: str | None = None
        self.has_begun = False  # A status has been sent, and cannot be taken back.
        self.is_whole = False  # The answer's last byte has been sent.
        self.is_chunked = self.is_stream = self.is_silent = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        """A cancellation ends here too: in aiohttp's task, its traceback would keep every frame."""
        if isinstance(error, ProxyError):
            self._send_error(error)
        elif error and self._interruption:
            self._task.uncancel()
            if not self.is_whole:
                self._send_error(self._interruption)
        elif isinstance(error, (asyncio.CancelledError, ConnectionError)):
            # Some clients hang up as soon as they have the last event.
            self.error, self.response = None if self.is_whole else "client_left", web.Response()
            self._connection.force_close()
        elif error:
            log.error(
                "Request %s failed in the proxy", self.headers["x-request-id"], exc_info=error
            )
            self._send_error(ProxyError(500, "internal_error", "The proxy failed."))
        if error:
            error.__traceback__ = None
        self.placement = None  # It refers back to us, and would wait for a collection.
        return True

    def interrupt(self, error: ProxyError) -> None:
        """End the request with this error, whatever it is waiting for."""
        if self._interruption is None:
            self._interruption = error
            self._task.cancel()

    def send_whole(
        self, status: int, headers: HeaderList, body: bytes | AsyncIterator[bytes]
    ) -> None:
        kind = web.Response if self._request.content.is_eof() else LastResponse
        self.response = kind(status=status, headers=self._head(status, headers), body=body)
        self.is_whole = True
        if self._connection.server.is_draining:
            self.response.force_close()

    async def begin(
        self, status: int, headers: HeaderList, is_stream: bool, length: bytes | None = None
    ) -> None:
        """Send the head of an answer whose body follows in pieces, unless one has been sent."""
        if self.has_begun:
            return
        self.is_stream, self.has_begun = is_stream, True
        self.is_chunked = length is None and self._request.version == HttpVersion11
        headers.append(
            ("Content-Length", length.decode()) if length else ("x-accel-buffering", "no")
        )
        self.response = web.StreamResponse(status=status, headers=self._head(status, headers))
        # For HTTP/1.0, the close marks the end. During a drain, the head must announce it.
        if not (length or self.is_chunked) or self._connection.server.is_draining:
            self.response.force_close()
        await self.response.prepare(self._request)
        # A stream may last for minutes, and needs neither these nor the connection's idle timer.
        self.response.headers.clear()
        self._connection.keep_alive(True)

    @property
    def takes_keep_alive(self) -> bool:
        return not self.is_whole and (self.is_stream or not self.has_begun)

    async def write(self, data: bytes) -> None:
        if data and self.write_now(data):
            await self.drain()

    def write_now(self, data: bytes) -> bool:
        return self.write_chunk(b"%x\r\n%b\r\n" % (len(data), data) if self.is_chunked else data)

    def write_chunk(self, chunk: bytes) -> bool:
        """Write to the transport itself, between aiohttp's head and its last chunk.

        Return True if the client has fallen behind.
        """
        if self._transport.is_closing():
            return False
        self._transport.write(chunk)
        self.is_silent = False
        return self._connection.writing_paused

    async def drain(self) -> None:
        await self._request.writer.drain()

    def _head(self, status: int, headers: HeaderList) -> HeaderList:
        self.status = status
        if "Vary" in self.headers:  # CORS is on, and the backend's own rules must not leak through.
            headers = [header for header in headers if not header[0].startswith("access-control-")]
        if self.placement:
            headers += self.placement()
        headers += self.headers.items()
        return headers

    def _send_error(self, error: ProxyError) -> None:
        """Answer with an error, or cut an answer that has begun so that it cannot pass as whole."""
        self.error, api = error.code, api_for_errors(self._request.rel_url.raw_path)
        if not self.has_begun:
            self.headers = _error_headers(error) | self.headers
            self.send_whole(error.status, [], encode_json(api.error_body(error)))
            return
        if self.is_stream:
            self.write_now(api.error_event(error))
        elif self._request.version != HttpVersion11 and not self._transport.is_closing():
            # With no framing and no events, only a reset tells this from the end.
            sock = self._transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._connection.force_close()  # Flushes, and leaves out the last chunk.


def _error_headers(error: ProxyError) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if error.status in (429, 503):
        headers["Retry-After"] = "1"
    elif error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return headers | error.headers

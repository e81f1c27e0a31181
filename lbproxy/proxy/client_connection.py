"""One client's connection.

This is the only module that touches aiohttp's private attributes, which is why `pyproject.toml`
pins its minor version. `tests/proxy/test_http.py` fails if they change.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol, cast

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from lbproxy.errors import ProxyError
from lbproxy.vllm.apis import OTHER
from lbproxy.vllm.sse import encode_json

MAX_HEAD_BYTES = 64 << 10
MAX_FRAMING_BYTES = 640 << 10  # Chunks' size lines and trailers: tiny chunks cost a call each.
_TOO_MANY_CHUNKS = (400, "bad_request", "The body comes in too many chunks.")
_UNREAD_BYTES = 32 << 10  # Reading pauses when twice this much of a body awaits its handler.


class Owner(Protocol):
    """What a connection needs of its server."""

    idle_timeout: float
    is_draining: bool
    on_malformed: Callable[[ProxyError], None]


class ClientConnection(web.RequestHandler):
    """aiohttp's protocol, with limits on heads, chunk framing and pipelining."""

    __slots__ = ("_body", "_overhead", "discards", "server")

    def __init__(self, server: Owner) -> None:
        super().__init__(
            cast(web.Server, server),
            loop=asyncio.get_running_loop(),
            keepalive_timeout=server.idle_timeout,
            access_log=None,  # type: ignore[arg-type]
            max_line_size=MAX_HEAD_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            lingering_time=0,  # `LastResponse` lingers without parsing what it drops.
            read_bufsize=_UNREAD_BYTES,
            auto_decompress=False,
        )
        # aiohttp would read 32 requests ahead, and their bodies would escape the buffer's limit.
        self._max_msg_queue_size, self._msg_queue_resume_size = 2, 1
        self._body: StreamReader = EMPTY_PAYLOAD  # Of the last request parsed.
        self._overhead = 0  # Bytes read for the head that is under way, or to frame the body.
        self.server, self.discards = server, False

    def data_received(self, data: bytes) -> None:
        """aiohttp limits each header but not their sum, and tells no body that parsing failed."""
        if self.discards:
            return
        body, parsed = self._body, len(self._messages)
        size, in_head = body.total_bytes, body.is_eof()
        super().data_received(data)
        if len(self._messages) > parsed:
            (message, self._body), self._overhead = self._messages[-1], 0
            if not body.is_eof():
                body.set_exception(self._refusal(getattr(message, "exc", None)))
        elif in_head:
            self._overhead += len(data)
            if self._overhead > MAX_HEAD_BYTES:
                super().data_received(b"\0")  # No head may hold that, so the parser gives up.
                self.discards = True
        elif body.is_eof():
            self._overhead = 0
        else:
            self._overhead += len(data) - (body.total_bytes - size)
            if self._overhead > MAX_FRAMING_BYTES:
                body.set_exception(ProxyError(*_TOO_MANY_CHUNKS))
                self.discards = True

    def connection_lost(self, exc: BaseException | None) -> None:
        self._body = EMPTY_PAYLOAD  # It refers back to us, and would wait for a collection.
        super().connection_lost(exc)

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """Answer what cannot be parsed. aiohttp's own answer and log line would quote keys."""
        if status != 400:
            return super().handle_error(request, status, exc, message)
        self.server.on_malformed(refusal := self._refusal(exc))
        body = encode_json(OTHER.error_body(refusal))
        return LastResponse(status=refusal.status, body=body, content_type="application/json")

    def _refusal(self, error: BaseException | None) -> ProxyError:
        if self.discards or isinstance(error, LineTooLong) or "Too many headers" in str(error):
            return ProxyError(431, "head_too_large", "The request's headers are too large.")
        return ProxyError(400, "bad_request", "The request is not valid HTTP/1.1.")


class LastResponse(web.Response):
    """The last answer to a client that may still be sending. A close would reset it, unanswered."""

    async def prepare(self, request: web.BaseRequest) -> None:
        self.force_close()
        await super().prepare(request)
        await self.write_eof()
        connection = request.protocol
        assert isinstance(connection, ClientConnection)
        if transport := connection.transport:
            connection.discards = True
            transport.resume_reading()
            if transport.can_write_eof():
                transport.write_eof()
            await asyncio.sleep(connection.keepalive_timeout)  # Cancelled when the client closes.

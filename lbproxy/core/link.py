"""The messages between a worker and the scheduler's process, and their framing."""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

import msgspec

from lbproxy.core.contract import Ask, Grant, Outcome, PageReply, PageRequest, Record
from lbproxy.fleet.stalls import Activity


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Listening(Message):
    pass


class Drained(Message):
    pass


class Acquire(Message):
    id: int
    ask: Ask | None  # Sent with a ticket's first request alone.


class FirstToken(Message):
    id: int


class Release(Message):
    id: int
    outcome: Outcome


class Close(Message):
    id: int
    record: Record


class Refused(Message):
    record: Record


class Report(Message):
    activity: dict[str, Activity]


class GetPage(Message):
    id: int
    request: PageRequest


class Granted(Message):
    id: int
    grant: Grant


class Page(Message):
    id: int
    reply: PageReply


class Denied(Message):
    id: int
    status: int
    code: str
    message: str


class Abandon(Message):
    backend: str
    begun_too: bool


class Drain(Message):
    notice: float
    timeout: float


_FromWorker = (
    Listening | Drained | Acquire | FirstToken | Release | Close | Refused | Report | GetPage
)
_ToWorker = Granted | Page | Denied | Abandon | Drain
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_FromWorker | _ToWorker).decode


class Link(asyncio.Protocol):
    """Each message is a 4-byte length and MessagePack. uvloop joins one turn's writes."""

    def __init__(self, on_message: Callable[[Message], None]) -> None:
        self.closed = asyncio.Event()
        self._on_message = on_message
        self._unread = bytearray()
        self._transport: asyncio.Transport | None = None

    async def open(self, end: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=end)

    def send(self, message: Message) -> None:
        if self._transport and not self._transport.is_closing():
            data = _encode(message)
            self._transport.write(len(data).to_bytes(4) + data)

    def close(self) -> None:
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while (end := start + 4 + int.from_bytes(unread[start : start + 4])) <= len(unread):
            self._on_message(_decode(unread[start + 4 : end]))
            start = end
        del unread[:start]

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

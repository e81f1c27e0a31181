"""The messages between a worker and the scheduler's process, and their framing."""

import asyncio
import socket
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any, cast

import msgspec

from lbproxy.dispatch.contract import (
    Needs,
    Outcome,
    PageReply,
    PageRequest,
    Question,
    RequestRecord,
    Usage,
)
from lbproxy.fleet.fleet import Scope
from lbproxy.fleet.stalls import Activity
from lbproxy.upstream.endpoint import Endpoint

BEAT_SECONDS = 1.0
MAX_MISSED_BEATS = 5


class Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    pass


class Listening(Message):
    pass


class Drained(Message):
    pass


class Beat(Message):
    pass


class Acquire(Message):
    id: int
    needs: Needs


class FirstToken(Message):
    id: int
    lease: int


class Release(Message):
    id: int
    lease: int
    outcome: Outcome
    usage: Usage | None


class Close(Message):
    id: int
    record: RequestRecord


class Report(Message):
    activity: dict[str, Activity]


class GetPage(Message):
    id: int
    request: PageRequest


class Ask(Message):
    id: int
    question: Question


class Told(Message):
    id: int
    answer: Any


class Leased(Message):
    id: int
    lease: int
    endpoint: Endpoint
    reason: str
    uncached: int
    splits: bool


class Page(Message):
    id: int
    reply: PageReply


class Denied(Message):
    id: int
    status: int
    code: str
    message: str
    headers: dict[str, str] | None = None


class Abandon(Message):
    backend: str
    scope: Scope
    answer_ids: list[str]


class Configure(Message):
    setup: bytes


class Drain(Message):
    notice: float
    timeout: float


_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytearray], Any] = msgspec.msgpack.Decoder(
    reduce(or_, Message.__subclasses__())
).decode


class Link(asyncio.Protocol):
    """Each message is a 4-byte length and MessagePack. uvloop joins one turn's writes."""

    def __init__(
        self, on_message: Callable[[Message], None], on_silence: Callable[[], None] | None = None
    ) -> None:
        self.closed = asyncio.Event()
        self._on_message, self._on_silence = on_message, on_silence
        self.missed_beats = 0  # Counted, not timed: a frozen process must not blame the other.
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
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._beat()

    def _beat(self) -> None:
        if self.missed_beats == MAX_MISSED_BEATS and self._on_silence:
            self._on_silence()
        if not self.closed.is_set():
            self.missed_beats += 1
            self.send(Beat())
            asyncio.get_running_loop().call_later(BEAT_SECONDS, self._beat)

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        self.missed_beats = 0
        while (end := start + 4 + int.from_bytes(unread[start : start + 4])) <= len(unread):
            self._on_message(_decode(unread[start + 4 : end]))
            start = end
        del unread[:start]

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

"""Carries method calls between a worker and the core's process, over a socket pair."""

import asyncio
import inspect
import logging
import socket
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from types import GenericAlias, SimpleNamespace
from typing import Any, NamedTuple, cast, get_type_hints

import msgspec

from lbproxy.errors import ProxyError

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0
MAX_MISSED_BEATS = 5
_BEAT, _RESULT, _ERROR = "", "=", "!"  # In place of a method's name.

_encode = msgspec.msgpack.Encoder().encode
# A method's name, a number that pairs a call with its answer, and the arguments or the result.
_decode_message = msgspec.msgpack.Decoder(tuple[str, int, msgspec.Raw]).decode
_decode_error = msgspec.msgpack.Decoder(tuple[int, str, str, dict[str, str]]).decode


class _Method(NamedTuple):
    """How to decode one method's arguments and, if it is answered, its result."""

    arguments: Callable[[msgspec.Raw], Any]
    result: Callable[[msgspec.Raw], Any] | None


@cache
def _methods(interface: type) -> dict[str, _Method]:
    methods = {}
    for name, function in vars(interface).items():
        if not name.startswith("_"):
            types = get_type_hints(function)
            result = msgspec.msgpack.Decoder(types.pop("return")).decode
            arguments = msgspec.msgpack.Decoder(GenericAlias(tuple, tuple(types.values()))).decode
            methods[name] = _Method(
                arguments, result if inspect.iscoroutinefunction(function) else None
            )
    return methods


class Link(asyncio.Protocol):
    """One end of the link. Each message is a 4-byte length and MessagePack.

    `local` implements the interface `serves`. `remote` has the methods of the interface `calls`.
    """

    def __init__(
        self, local: object, serves: type, calls: type, on_silence: Callable[[], None] | None = None
    ) -> None:
        self.closed = asyncio.Event()
        self.missed_beats = 0  # Counted, not timed: a frozen process must not blame the other.
        self.remote: Any = SimpleNamespace()
        for name, method in _methods(calls).items():
            if method.result:
                setattr(self.remote, name, partial(self._call, name, method.result))
            else:
                setattr(self.remote, name, partial(self._notify, name))
        self._local, self._served, self._on_silence = local, _methods(serves), on_silence
        self._numbers = count(1)
        self._awaited: dict[int, asyncio.Future[tuple[str, msgspec.Raw]]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._unread = bytearray()
        self._transport: asyncio.Transport | None = None
        self._loop = asyncio.get_running_loop()

    async def open(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._beat()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        self.missed_beats = 0
        while (end := start + 4 + int.from_bytes(unread[start : start + 4])) <= len(unread):
            self._receive(*_decode_message(unread[start + 4 : end]))
            start = end
        del unread[:start]

    def _notify(self, name: str, *arguments: object) -> None:
        self._send(name, 0, arguments)

    async def _call(
        self, name: str, decode: Callable[[msgspec.Raw], Any], *arguments: object
    ) -> Any:
        number = next(self._numbers)
        self._awaited[number] = answer = self._loop.create_future()
        self._send(name, number, arguments)
        try:
            kind, payload = await answer
        finally:
            del self._awaited[number]
        if kind == _ERROR:
            raise ProxyError(*_decode_error(payload))
        return decode(payload)

    def _receive(self, name: str, number: int, payload: msgspec.Raw) -> None:
        if name in (_RESULT, _ERROR):
            if (answer := self._awaited.get(number)) and not answer.done():
                answer.set_result((name, payload))
        elif name != _BEAT:
            call = partial(getattr(self._local, name), *self._served[name].arguments(payload))
            if number:
                self._answering.add(task := self._loop.create_task(self._answer(number, call)))
                task.add_done_callback(self._answering.discard)
            else:
                call()

    async def _answer(self, number: int, call: Callable[[], Any]) -> None:
        try:
            self._send(_RESULT, number, await call())
        except ProxyError as error:
            self._send(_ERROR, number, (error.status, error.code, error.message, error.headers))
        except Exception:  # Unanswered, the worker's client would wait for ever.
            log.exception("Cannot answer a worker")
            self._send(_ERROR, number, (500, "internal_error", "The proxy failed.", {}))

    def _send(self, name: str, number: int, payload: object) -> None:
        if self._transport and not self._transport.is_closing():
            data = _encode((name, number, payload))
            self._transport.write(len(data).to_bytes(4) + data)  # uvloop joins one turn's writes.

    def _beat(self) -> None:
        if self.missed_beats == MAX_MISSED_BEATS and self._on_silence:
            self._on_silence()
        if not self.closed.is_set():
            self.missed_beats += 1
            self._send(_BEAT, 0, None)
            self._loop.call_later(BEAT_SECONDS, self._beat)

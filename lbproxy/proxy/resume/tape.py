"""Keeps a request and its stream for as long as the buffer has room to spare."""

import contextlib
import re
import zlib
from collections.abc import Iterator
from itertools import chain

from lbproxy.proxy.answer import Sink
from lbproxy.proxy.body import Body, Buffer
from lbproxy.proxy.edit import with_field
from lbproxy.routing.refusal import Refusal

MAX_PACKED_BYTES = 1 << 20
MAX_BLOCKS = 256
_BLOCK_BYTES = 256 << 10  # About a thousand events, which pack to a thirtieth.
_LOAN_BYTES = 8 << 10  # Borrowed at a time, so that most events need no accounting.
_ASKS_FOR_IDS = re.compile(rb'"return_token_ids"\s*+:\s*+(?!false|null)')
_IDS = re.compile(rb'(token_ids": ?)\[[\d, ]*+\]')  # In a string, the quote would be escaped.


class Tape(Sink):
    """Passes everything on. `request` is empty once the buffer has had its room back."""

    __slots__ = ("_blocks", "_buffer", "_events", "_limit", "_sink", "hides_ids", "request")

    def __init__(self, buffer: Buffer, sink: Sink, hides_ids: bool) -> None:
        self._buffer, self._sink, self.hides_ids = buffer, sink, hides_ids
        self.request: bytes | bytearray = b""
        self._blocks: tuple[bytes, ...] = ()
        self._events, self._limit = bytearray(), 0

    @property
    def chunked(self) -> bool:
        return self._sink.chunked and not self.hides_ids

    def start(self, request: bytes | bytearray) -> None:
        self.request = request
        self._borrow()

    def stop(self) -> Iterator[bytes]:
        """Return the events, some with HTTP's framing. Their room stays lent, for a transcript."""
        kept = chain(map(zlib.decompress, self._blocks), [bytes(self._events)])
        self._blocks, self._events, self._limit = (), bytearray(), 0
        return kept

    def give_up(self) -> None:
        self._buffer.take_back(self)
        self.request = b""
        self.stop()

    def write(self, data: bytes) -> bool:
        if self._limit:
            self._events += data
            if len(self._events) > self._limit:
                self._borrow()
        return self._sink.write(_IDS.sub(_null, data) if self.hides_ids else data)

    def write_chunk(self, chunk: bytes) -> bool:
        if self._limit:
            self._events += chunk
            if len(self._events) > self._limit:
                self._borrow()
        return self._sink.write_chunk(chunk)

    async def drain(self) -> None:
        await self._sink.drain()

    def _borrow(self) -> None:
        if len(self._events) > _BLOCK_BYTES:
            self._blocks += (zlib.compress(self._events, 1),)
            self._events = bytearray()
        self._limit, packed = len(self._events) + _LOAN_BYTES, sum(map(len, self._blocks))
        is_too_long = packed > MAX_PACKED_BYTES or len(self._blocks) > MAX_BLOCKS
        if is_too_long or not self._buffer.lend(self, len(self.request) + packed + self._limit):
            self.give_up()


def ask_for_ids(body: Body) -> bool:
    """Return False if the caller has asked for them already, or the body cannot be changed."""
    if not _ASKS_FOR_IDS.search(body.data):
        with contextlib.suppress(Refusal):
            body.replace(with_field(body.data, "return_token_ids", True))
            return True
    return False


def _null(ids: re.Match[bytes]) -> bytes:
    return ids[1] + b"null"

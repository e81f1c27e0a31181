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
_LOAN_BYTES = 16 << 10  # Borrowed at a time, so that most events need no accounting.
_PIECE_BYTES = 48  # What Python adds to each piece in a list.
_ASKS_FOR_IDS = re.compile(rb'"return_token_ids"\s*+:\s*+(?!false|null)')
_IDS = re.compile(rb'(token_ids": ?)\[[\d, ]*+\]')  # In a string, the quote would be escaped.


class Tape(Sink):
    """Passes everything on. `request` is empty once the buffer has had its room back."""

    __slots__ = (
        "_blocks", "_buffer", "_limit", "_pieces", "_sink", "_size", "hides_ids", "request",
    )  # fmt: skip

    def __init__(self, buffer: Buffer, sink: Sink, hides_ids: bool) -> None:
        self._buffer, self._sink, self.hides_ids = buffer, sink, hides_ids
        self.request: bytes | bytearray = b""
        self._blocks: tuple[bytes, ...] = ()
        self._pieces: list[bytes] = []  # A growing bytearray's copies cost 5% of an event.
        self._size = self._limit = 0

    @property
    def chunked(self) -> bool:
        return self._sink.chunked and not self.hides_ids

    def start(self, request: bytes | bytearray) -> None:
        self.request = request
        self._borrow()

    def stop(self) -> Iterator[bytes]:
        """Return the events, some with HTTP's framing. Their room stays lent, for a transcript."""
        kept = chain(map(zlib.decompress, self._blocks), [b"".join(self._pieces)])
        self._clear()
        return kept

    def give_up(self) -> None:
        self._buffer.take_back(self)
        self.request = b""
        self._clear()

    def write(self, data: bytes) -> bool:
        if self._limit:
            self._pieces.append(data)
            self._size += len(data)
            if self._size > self._limit:
                self._borrow()
        return self._sink.write(_IDS.sub(_null, data) if self.hides_ids else data)

    def write_chunk(self, chunk: bytes) -> bool:
        if self._limit:
            self._pieces.append(chunk)
            self._size += len(chunk)
            if self._size > self._limit:
                self._borrow()
        return self._sink.write_chunk(chunk)

    async def drain(self) -> None:
        await self._sink.drain()

    def _clear(self) -> None:
        self._blocks, self._pieces, self._size, self._limit = (), [], 0, 0

    def _borrow(self) -> None:
        if self._size > _BLOCK_BYTES:
            self._blocks += (zlib.compress(b"".join(self._pieces), 1),)
            self._pieces, self._size = [], 0
        self._limit, packed = self._size + _LOAN_BYTES, sum(map(len, self._blocks))
        loan = len(self.request) + packed + self._limit + len(self._pieces) * _PIECE_BYTES
        is_too_long = packed > MAX_PACKED_BYTES or len(self._blocks) > MAX_BLOCKS
        if is_too_long or not self._buffer.lend(self, loan):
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

"""Keeps a request and its stream for as long as the buffer has room to spare.

A stream's events differ in a few bytes. So a record is a length in one byte, and what lies between
the head and the tail that they share. Any other piece is kept whole, after a `_HEADER`.
"""

import asyncio
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Protocol

from lbproxy.proxy.body import Buffer

MAX_BACKLOG_BYTES = 4 << 20  # The loop stands still while it is written.
MAX_PACKED_BYTES = 1 << 20
MAX_BLOCKS = 256
_BLOCK_BYTES = 256 << 10
_LOAN_BYTES = 16 << 10  # Borrowed at a time, so that most events need no accounting.
_SHARE_BYTES = _LOAN_BYTES // 4  # Of the backlog, for each tape: about 16 events.
_PIECE_BYTES = 64  # What Python adds to each piece in the backlog.
_LINGER_SECONDS = 1.0  # How long the backlog may keep a stream that has ended in memory.
_HEX_DIGITS = b"0123456789abcdef"
_WHOLE = 255
_HEADER = struct.Struct("<BIII")  # `_WHOLE`, its size, and the sizes of a new head and tail in it.


class Source(Protocol):
    tape: "Tape"


class Backlog:
    """The latest pieces of all streams. A piece is whole events, or one HTTP chunk of them.

    A stream's memory has left the processor's caches by its next event, and reaching its tape then
    would cost more than all the work on it. So all are written in one go, many events each.
    """

    __slots__ = ("_timer", "buffer", "pieces", "room", "sources")

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.sources: list[Source] = []
        self.pieces: list[bytes] = []
        self.room = _SHARE_BYTES
        self._timer: asyncio.TimerHandle | None = None

    def add(self, source: Source, piece: bytes) -> None:
        self.sources.append(source)
        self.pieces.append(piece)
        self.room -= len(piece) + _PIECE_BYTES
        if self.room < 0:
            self.flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        entries = zip(self.sources, self.pieces, strict=True)
        self.sources, self.pieces, self._timer = [], [], None
        self.room = min(self.buffer.borrowers * _SHARE_BYTES, MAX_BACKLOG_BYTES)
        Tape.write_each(entries)

    def flush_soon(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.flush)


class Tape:
    """`request` is empty once the buffer has had its room back."""

    __slots__ = (
        "_blocks", "_head", "_limit", "_model", "_records", "_shared", "_tail", "backlog",
        "request",
    )  # fmt: skip

    def __init__(self, backlog: Backlog) -> None:
        self.backlog = backlog
        self.request: bytes | bytearray = b""
        self._clear()

    def start(self, request: bytes | bytearray) -> None:
        self.request = request
        self._borrow()

    def stop(self) -> Iterator[bytes]:
        """Return the pieces, less their chunk sizes. Their room stays lent, for a transcript."""
        self.backlog.flush()
        blocks = chain(map(zlib.decompress, self._blocks), [bytes(self._records)])
        self._clear()
        return _pieces(blocks)

    def give_up(self) -> None:
        self.backlog.buffer.take_back(self)
        self.request = b""
        self._clear()

    @staticmethod
    def write_each(entries: Iterable[tuple[Source, bytes]]) -> None:
        for source, piece in entries:
            tape, chunk = source.tape, piece.lstrip(_HEX_DIGITS)
            middle = chunk.removeprefix(tape._head).removesuffix(tape._tail)
            records, size = tape._records, len(middle)
            if size + tape._shared == len(chunk) and size < _WHOLE:
                records.append(size)
                records += middle
            elif tape._limit:
                tape._write_whole(piece, chunk)
            if len(records) > tape._limit:
                tape._borrow()

    def _clear(self) -> None:
        self._blocks: tuple[bytes, ...] = ()
        self._records = bytearray()
        self._model = self._head = self._tail = b""
        self._limit, self._shared = 0, -1

    def _write_whole(self, piece: bytes, chunk: bytes) -> None:
        head = tail = 0
        if chunk.startswith(b"\r\n"):  # From now on, expect what it shares with the last such one.
            model, self._model, piece = self._model, chunk, chunk
            head = _common_length(model, chunk)
            tail = _common_length(model[head:][::-1], chunk[head:][::-1])
        if head:
            self._head, self._tail = chunk[:head], chunk[len(chunk) - tail :]
            self._shared = head + tail
        self._records += _HEADER.pack(_WHOLE, len(piece), head, tail)
        self._records += piece

    def _borrow(self) -> None:
        if len(self._records) > _BLOCK_BYTES:
            self._blocks += (zlib.compress(self._records, 1),)
            self._records = bytearray()
        self._limit, packed = len(self._records) + _LOAN_BYTES, sum(map(len, self._blocks))
        is_too_long = packed > MAX_PACKED_BYTES or len(self._blocks) > MAX_BLOCKS
        loan = len(self.request) + packed + self._limit
        if is_too_long or not self.backlog.buffer.lend(self, loan):
            self.give_up()


def _common_length(one: bytes, other: bytes) -> int:
    """Of their beginnings. `os.path.commonprefix` would loop over every byte in Python."""
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return size - (difference.bit_length() + 7) // 8


def _pieces(blocks: Iterable[bytes]) -> Iterator[bytes]:
    head = tail = b""
    for block in blocks:
        end = 0
        while end < len(block):
            if block[end] < _WHOLE:
                start, end = end + 1, end + 1 + block[end]
                yield head + block[start:end] + tail
            else:
                _, size, head_size, tail_size = _HEADER.unpack_from(block, end)
                start, end = end + _HEADER.size, end + _HEADER.size + size
                if head_size:
                    head, tail = block[start : start + head_size], block[end - tail_size : end]
                yield block[start:end]

"""Keeps a request and its stream, for as long as the body buffer has room to spare."""

from lbproxy.proxy.body import Buffer

MAX_BYTES = 64 << 20
_LOAN_BYTES = 16 << 10  # Borrowed at a time, so that most events need no accounting.
_PIECE_BYTES = 48  # What Python adds to each piece.


class StreamRecording:
    """A request's body, and the events that its client has been sent, as the backend wrote them."""

    __slots__ = ("_buffer", "_loan", "_room", "pieces", "request")

    def __init__(self, buffer: Buffer, request: bytes | bytearray) -> None:
        self.request = request
        """Empty once the recording has been given up."""
        self.pieces: list[bytes] = []
        """Each has whole events, and perhaps the framing of an HTTP chunk around them."""
        self._buffer, self._loan, self._room = buffer, len(request), 0
        self._borrow()

    def add(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self._room -= len(piece) + _PIECE_BYTES
        if self._room < 0:
            self._borrow()

    def give_up(self) -> None:
        self._buffer.take_back(self)
        self.request, self.pieces, self._room = b"", [], 0

    def _borrow(self) -> None:
        self._loan += _LOAN_BYTES - self._room
        self._room = _LOAN_BYTES
        is_wanted = self.request and self._loan - len(self.request) <= MAX_BYTES
        if not (is_wanted and self._buffer.lend(self, self._loan)):
            self.give_up()

"""However a reply is framed and split, the listener hears the same, and the truth about its end."""

from itertools import accumulate, pairwise

from hypothesis import given
from hypothesis import strategies as st

from lbproxy.upstream.connection import MAX_HEAD_BYTES, Connection

GET = b"GET / HTTP/1.1\r\n\r\n"


class Wire:
    """Both the transport and the outbox under a connection and the listener above it."""

    def __init__(self):
        self.aborted, self.unsent, self.parked = False, 0, 0
        self.connection = Connection(self._park, self)
        self.connection.connection_made(self)

    def ask(self, head=GET):
        self.heads, self.body, self.endings = [], b"", []
        self.connection.send(head, b"", self)
        return self

    def feed(self, data, cuts=()):
        edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
        for start, end in pairwise(edges):
            if not self.aborted:
                self.connection.data_received(data[start:end])
        return self

    def _park(self, connection):
        self.parked += 1

    def post(self, transport, head, body):
        pass

    def resume_reading(self):
        pass

    def get_write_buffer_size(self):
        return self.unsent

    def abort(self):
        self.aborted = True

    def on_head(self, status, headers, fields):
        self.heads.append((status, headers))

    def on_data(self, data):
        self.body += data

    def on_end(self):
        self.endings.append("end")

    def on_break(self, stale):
        self.endings.append("stale" if stale else "break")


@st.composite
def replies(draw):
    status = draw(st.sampled_from([200, 302, 404, 503]))
    pieces = draw(st.lists(st.binary(min_size=1, max_size=40), max_size=6))
    values = draw(st.lists(st.from_regex(rb"[!-~]{1,12}", fullmatch=True), max_size=3))
    headers = [(b"x-note", value) for value in values]
    body = b"".join(pieces)
    if draw(st.booleans()):
        headers.append((b"content-length", b"%d" % len(body)))
        framed = body
    else:
        headers.append((b"transfer-encoding", b"chunked"))
        extension = draw(st.sampled_from([b"", b";a=b"]))
        framed = b"".join(b"%X%b\r\n%b\r\n" % (len(piece), extension, piece) for piece in pieces)
        framed += b"0\r\n" + draw(st.sampled_from([b"", b"X-Trailer: 1\r\n"])) + b"\r\n"
    interim = draw(st.sampled_from([b"", b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n"]))
    lines = b"".join(b"%b: %b\r\n" % (name.title(), value) for name, value in headers)
    return interim + b"HTTP/1.1 %d X\r\n%b\r\n%b" % (status, lines, framed), status, headers, body


cuts = st.lists(st.integers(0, 2000), max_size=40) | st.just(range(600))


@given(st.lists(replies(), min_size=1, max_size=3), cuts)
def test_replies_split_anywhere_are_heard_whole_and_leave_the_connection_reusable(sequence, cuts):
    wire = Wire()
    for data, status, headers, body in sequence:
        wire.ask().feed(data, cuts)
        assert (wire.heads, wire.body, wire.endings) == ([(status, headers)], body, ["end"])
    assert (wire.parked, wire.aborted) == (len(sequence), False)


@given(replies(), st.integers(0, 2000), cuts, st.booleans())
def test_a_reply_cut_anywhere_breaks_and_is_stale_only_if_reused_and_unanswered(
    reply, cut, cuts, reused
):
    data, _, _, body = reply
    wire = Wire()
    if reused:
        wire.ask().feed(data)
    received = data[: cut % len(data)]
    wire.ask().feed(received, cuts).connection.connection_lost(None)
    assert wire.endings == ["stale" if reused and not received else "break"]
    assert body.startswith(wire.body)
    assert wire.parked == reused


@given(st.binary(max_size=200), replies(), st.integers(0, 2000), cuts)
def test_noise_in_a_reply_ends_it_exactly_once(noise, reply, position, cuts):
    data = reply[0]
    position %= len(data)
    wire = Wire().ask().feed(data[:position] + noise + data[position:], cuts)
    wire.connection.connection_lost(None)
    assert len(wire.endings) == 1


@given(st.lists(st.sampled_from([b"a\n\n", b"\r\n", b"1\r\na\r\n", b"0\r\n\r\n", b"1"])), st.data())
def test_the_shortcut_is_offered_true_chunks_only_even_if_content_looks_like_one(pieces, data):
    wire = Wire().ask().feed(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n")
    taken = []

    def shortcut(chunk):
        start = chunk.index(b"\r\n") + 2
        taken.append(chunk[start:-2])
        wire.body += chunk[start:-2]
        return True

    wire.connection.shortcut = shortcut
    whole = data.draw(st.booleans())
    for piece in pieces:
        parts = [b"%x" % len(piece), b"\r\n", piece, b"\r\n"]
        edges = list(accumulate(map(len, parts)))
        cuts = [] if whole else data.draw(st.lists(st.sampled_from(edges) | st.integers(0, 12)))
        wire.feed(b"".join(parts), cuts)
    wire.feed(b"0\r\n\r\n")
    assert (wire.body, wire.endings) == (b"".join([b"x", *pieces]), ["end"])
    assert taken == pieces or not whole


@given(replies(), replies(), cuts)
def test_a_reply_that_nobody_asked_for_closes_the_connection(first, second, cuts):
    wire = Wire().ask().feed(first[0] + second[0], cuts)
    assert (wire.body, wire.endings, wire.aborted) == (first[3], ["end"], True)


def test_a_body_without_framing_ends_with_a_clean_close_but_not_with_a_reset():
    for error, ending in ((None, "end"), (ConnectionResetError(), "break")):
        wire = Wire().ask().feed(b"HTTP/1.0 200 OK\r\n\r\nabc")
        wire.connection.connection_lost(error)
        assert (wire.body, wire.endings, wire.parked) == (b"abc", [ending], 0)


def test_a_connection_is_not_reused_if_told_to_close_or_answered_early():
    told = Wire().ask().feed(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
    early = Wire().ask()
    early.unsent = 1000
    early.feed(b"HTTP/1.1 413 X\r\nContent-Length: 0\r\n\r\n")
    for wire in (told, early):
        assert (wire.endings, wire.parked, wire.aborted) == (["end"], 0, True)


def test_the_reply_to_head_ends_with_its_headers():
    wire = Wire().ask(b"HEAD / HTTP/1.1\r\n\r\n")
    assert wire.feed(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n").endings == ["end"]


def test_an_endless_head_breaks():
    wire = Wire().ask().feed(b"HTTP/1.1 200 OK\r\nX: " + b"a" * MAX_HEAD_BYTES)
    assert wire.endings == ["break"]

"""A tape gives back what it was given, from a fraction of the room."""

import json
from random import Random

import pytest

from lbproxy.proxy.body import Buffer
from lbproxy.resume.tape import MAX_PACKED_BYTES, Backlog, Tape
from tests.support.backend import recorded

WORDS = [" the", " a", "a", " a a", "", "\n", "ing", " 天空", '"', ",", " scattering", "-" * 90]


class Stream:
    def __init__(self, backlog):
        self.tape = Tape(backlog)
        self.tape.start(b"request")
        self.expected = []

    def send(self, events):
        self.tape.backlog.add(self, events)
        self.expected.append(events)

    def send_chunk(self, event):
        self.tape.backlog.add(self, b"%x\r\n%b\r\n" % (len(event), event))
        self.expected.append(b"\r\n%b\r\n" % event)


def events_with(capture, word):
    """Makes the capture's event for that word, with other text in its place."""
    event = next(each for each in recorded(capture).split(b"\n\n") if word in each) + b"\n\n"
    return lambda text: event.replace(word, json.dumps(text, ensure_ascii=False).encode())


CHAT_EVENT = events_with("chat_stream_usage.http", b'"Hello"')
MESSAGE_EVENT = events_with("messages_stream.http", b'" How"')


@pytest.mark.parametrize("seed", range(5))
def test_streams_that_share_a_backlog_each_get_their_own_pieces_back(seed):
    random, backlog = Random(seed), Backlog(Buffer(1 << 30, 1, 1))
    streams = [Stream(backlog) for _ in range(8)]
    makers = [
        lambda: CHAT_EVENT(random.choice(WORDS)),
        lambda: MESSAGE_EVENT(random.choice(WORDS)),
        lambda: CHAT_EVENT("x" * random.randrange(245, 265)),
        lambda: CHAT_EVENT("same"),
        lambda: bytes(random.choices(b"a\0\xff\r\n", k=random.randrange(4))),
    ]
    for _ in range(12_000):
        stream = streams[number := random.randrange(len(streams))]
        make = random.choice(makers) if random.random() < 0.05 else makers[number % len(makers)]
        if random.random() < (0.9 if number == 5 else 0.05):
            stream.send(b"data" + make() * random.randint(1, 3))
        else:
            stream.send_chunk(make())
        assert sum(map(len, backlog.pieces)) <= backlog.buffer._lent / 4
    assert streams[5].tape._blocks
    for stream in streams:
        assert list(stream.tape.stop()) == stream.expected


@pytest.mark.parametrize("event", [CHAT_EVENT, MESSAGE_EVENT], ids=["chat", "messages"])
@pytest.mark.parametrize("words", [WORDS[:-1], ["same"]], ids=["prose", "one word"])
def test_ten_thousand_tokens_fit_in_a_hundred_kilobytes(event, words):
    random, stream = Random(1), Stream(Backlog(Buffer(100_000, 1, 1)))
    for word in random.choices(words, k=10_000):
        stream.send_chunk(event(word))
    assert list(stream.tape.stop()) == stream.expected


@pytest.mark.parametrize(
    ("room", "piece", "count"),
    [
        (100_000, b":" * 1000, 200),
        (1 << 30, b":" + Random(1).randbytes(MAX_PACKED_BYTES), 1),
        (1 << 30, b":" * (257 << 10), 257),
    ],
    ids=["the buffer", "packed bytes", "blocks"],
)
def test_past_a_limit_a_tape_keeps_nothing_and_gives_its_room_back(room, piece, count):
    stream = Stream(Backlog(buffer := Buffer(room, 1, 1)))
    for _ in range(count):
        stream.send(piece)
    for word in WORDS:
        stream.send_chunk(CHAT_EVENT(word))
    assert (list(stream.tape.stop()), stream.tape.request, buffer._lent) == ([], b"", 0)

"""A replica follows another's requests as they are placed, held, sent and ended."""

from random import Random

import msgspec
import pytest

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.journal import Journal, News, Sent
from lbproxy.scheduler.load import Load
from lbproxy.scheduler.peer import Peer
from tests.scheduler.admission.test_admission import SIZE, going_on, opening
from tests.scheduler.harness import Harness, ask


class Pair:
    """`there` has a window on its backend, which lets one more request through. `here` listens."""

    def __init__(self, has_window=True):
        self.here, self.there = Harness(1), Harness(1)
        [self.ours], [self.theirs] = self.here.backends, self.there.backends
        self.journal = self.there.scheduler.placer.journal = Journal(lambda: None)
        self.peer = Peer(Splitter(self.here.scheduler), lambda _: self.ours)
        in_vllm = [self.there.send(opening(("short", n), 5)) for n in range(3)]
        for _ in range(2 * has_window):
            self.there.wait(2)
            self.there.scheduler.read_queue(self.theirs, 0, 3)
        for each in in_vllm:
            each.reservation.release()

    def publish(self, lost=()):
        message = msgspec.msgpack.encode([n for n in self.journal.take() if type(n) not in lost])
        self.peer.hear(msgspec.msgpack.decode(message, type=list[News]))
        self.here.scheduler.set_peer_load(self.ours, self.theirs.own_load)


def test_a_held_request_is_in_the_working_set_but_not_yet_in_the_cache():
    pair = Pair()
    first, second = [pair.there.send(opening(name)) for name in "ab"]
    pair.publish()
    assert second.waiting
    assert (pair.ours.cache.working_set, pair.ours.cache.lru.pinned) == (2 * SIZE, SIZE)
    assert pair.ours.peer_load == Load(2, 2 * SIZE, held_tokens=SIZE)
    first.reservation.first_token()
    pair.publish()
    assert (pair.ours.cache.lru.pinned, pair.ours.peer_load) == (2 * SIZE, Load(2, SIZE))


def test_what_a_replica_held_when_it_died_is_not_taken_for_cached():
    pair = Pair()
    sent, held = [pair.there.send(opening(name)).prompt for name in "ab"]
    pair.publish()
    pair.peer.keep_only(())
    cached = [pair.here.scheduler.index.match(each).cached_on(pair.ours) for each in (sent, held)]
    assert (cached, pair.ours.cache.lru.pinned) == ([SIZE, 0], 0)


def test_an_answer_shows_that_its_request_was_sent():
    pair = Pair()
    prompt = opening("a")
    pair.there.serve(prompt)
    pair.publish(lost=[Sent])
    assert pair.here.scheduler.index.match(prompt).cached_on(pair.ours) == SIZE


def test_a_request_that_was_held_is_timed_against_what_all_replicas_have_sent():
    fleet = (pair := Pair()).there
    fleet.scheduler.set_peer_load(pair.theirs, Load(2, 700, held_tokens=200))
    first, second, _ = [fleet.send(opening(name)) for name in "abc"]
    fleet.wait(1)
    first.reservation.first_token()
    assert (first.reservation.ahead, second.reservation.ahead) == (SIZE + 500, SIZE + 500)


def test_a_call_that_is_not_streamed_is_taken_to_prefill_after_the_others_prompts():
    harness = Harness(1)
    [backend] = harness.backends
    harness.scheduler.set_peer_load(backend, Load(9, 9 * SIZE))
    harness.send(ask("a", SIZE, stream=False))
    harness.wait(backend.prefill.seconds_for(9 * SIZE))
    assert backend.pending == SIZE
    harness.wait(backend.prefill.seconds_for(2 * SIZE))
    assert backend.pending == 0


@pytest.mark.parametrize(("held", "seems_slow"), [(0, False), (6000, True)])
def test_a_first_token_is_expected_after_the_prompts_that_others_have_sent(held, seems_slow):
    harness = Harness(2)
    busy = harness.backends[0]
    harness.scheduler.set_peer_load(busy, Load(4, 6000, held))
    for number in range(100):
        backend = harness.backends[number % 2]
        with harness.send(ask(number, 1500), only=[backend]).reservation as reservation:
            harness.wait(0.4 if backend is busy else 0.1)
            reservation.first_token()
    assert (harness.scheduler.placer.first_tokens.slowness(busy) > 1) == seems_slow


@pytest.mark.parametrize("seed", range(6))
def test_whatever_a_replica_does_the_other_sees_the_same_cache(seed):
    random, pair, requests = Random(seed), Pair(has_window=seed > 1), []
    for step in range(300):
        some = random.choice(requests[-8:]) if requests else None
        if some is None or random.random() < 0.3:
            is_new = some is None or random.random() < 0.3
            prompt = opening(step) if is_new else going_on(some.prompt)
            prompt.stream = random.random() < 0.5
            requests.append(pair.there.send(prompt))
        elif some.waiting:
            pair.there.scheduler.cancel(some.waiter)
            some.refusal = "left"
        elif some.reservation and random.random() < 0.5:
            some.reservation.first_token()
        elif some.reservation:
            some.reservation.prefilled = random.random() < 0.8
            some.reservation.release()
        if random.random() < 0.3:
            pair.publish()  # Or the two would measure different pauses.
            pair.there.wait(0.05)
            pair.here.wait(0.05)
            pair.publish()
            held = pair.there.scheduler.backpressure.waiters.values()
            assert pair.ours.peer_load.held_tokens == sum(each.pending_tokens for each in held)
            seen, real = pair.ours, pair.theirs
            assert (seen.load, seen.backlog) == (real.load, real.backlog)
            assert seen.cache.working_set == real.cache.working_set
            assert seen.cache.lru.pinned == real.cache.lru.pinned

"""A backend with a queue of its own is sent only what it can soon start."""

from math import inf
from random import Random

import pytest

from lbproxy.scheduler.backend import Standing
from lbproxy.scheduler.placement.adaptive import Adaptive
from lbproxy.scheduler.queue.backpressure import Backpressure
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.scenarios import batch_beside_chats
from lbproxy.tools.simulate.simulation import Simulation
from tests.scheduler.harness import Harness, ask


class Busy(Harness):
    """The first backend runs two requests, and has shown three more waiting on two readings."""

    def __init__(self, backends=1, sequences=1, **values):
        super().__init__(backends, **values)
        self.backend, self.number = self.backends[0], 0
        about = {"tenant": "batch", "sequences": sequences}
        self.sent = [self.send(ask(n, **about), only=[self.backend]) for n in range(5)]
        for each in self.sent[:2]:
            each.reservation.first_token()
        for other in self.backends[1:]:
            self.change(other, standing=Standing.OUT)
        self.read(2 * sequences, 3 * sequences)
        self.read(2 * sequences, 3 * sequences)

    def read(self, running, waiting):
        self.wait(2)
        self.scheduler.read_queue(self.backend, running, waiting)

    def ask(self, count=1, **attributes):
        self.number += count
        names = range(self.number - count, self.number)
        return [self.send(ask(("more", n), **{"tenant": "batch"} | attributes)) for n in names]

    def start_all(self):
        for each in self.sent:
            each.reservation.first_token()


def count_sent(requests):
    return sum(bool(each.reservation) for each in requests)


@pytest.mark.parametrize("stream", [True, False])
def test_a_batch_job_leaves_a_chat_its_first_token_and_keeps_its_throughput(stream, monkeypatch):
    def play():
        policy, cluster = Settings.from_values({}).policy(), Cluster([EngineSpec()])
        workload = batch_beside_chats(1, 1, stream=stream)
        simulation = Simulation(workload, cluster, lambda c: Scheduler(policy, Adaptive(), c), 1)
        return simulation.run().figures()["tenants"]

    on = play()
    monkeypatch.setattr(Backpressure, "read", lambda *_: None)
    off = play()
    assert on["chat"]["ttft_p99"] < 2 < 10 < off["chat"]["ttft_p50"]
    assert on["batch"]["requests"] > 0.95 * off["batch"]["requests"]


@pytest.mark.parametrize("sequences", [1, 8])
def test_another_tenant_and_a_better_priority_pass_the_batch(sequences):
    fleet = Busy(sequences=sequences)
    batch = fleet.ask(3, sequences=sequences)
    fleet.start_all()
    [chat], [urgent] = fleet.ask(tenant="chat"), fleet.ask(priority=-1)
    assert (count_sent(batch), chat.waiting, urgent.waiting) == (1, True, True)
    batch[0].reservation.first_token()
    urgent.reservation.first_token()
    assert (count_sent(batch), chat.reservation.waited) == (1, 0)


def test_one_reading_of_a_burst_opens_no_window():
    harness = Harness(1)
    sent = [harness.send(ask(n)) for n in range(5)]
    for waiting in (0, 3, 0, 3):
        harness.scheduler.read_queue(harness.backends[0], 5 - waiting, waiting)
        sent.append(harness.send(ask(len(sent))))
    assert count_sent(sent) == 9


def test_a_queue_that_is_started_within_half_a_second_is_left_to_vllm():
    harness = Harness(1)
    for number in range(5):
        harness.send(ask(number))
    for _ in range(3):
        for number in range(20):
            harness.serve(ask(number))
        harness.wait(2)
        harness.scheduler.read_queue(harness.backends[0], 1, 4)
    assert harness.send(ask("next")).reservation


def test_the_window_also_covers_the_requests_that_are_on_their_way():
    fleet = Busy()
    waiting = fleet.ask(10)
    fleet.read(2, 1)  # Two have not arrived, so two more may wait there.
    assert count_sent(waiting) == 1


def test_the_wait_has_no_timeout_and_a_full_queue_sends_instead_of_refusing():
    fleet = Busy(queue_timeout=1, max_queue=2)
    sent = fleet.ask(4)
    fleet.wait(1000)
    assert [each.waiting for each in sent] == [True, True, False, False]
    assert (count_sent(sent), sent[0].waiter.may_be_refused) == (2, False)


def test_a_window_that_leaves_the_backend_short_of_work_grows_and_one_not_needed_closes():
    fleet = Busy()
    waiting, counts = fleet.ask(40), []
    fleet.start_all()
    while count_sent(waiting) < 40:
        fleet.read(5 + count_sent(waiting), 0)
        counts.append(count_sent(waiting))
    assert counts == [2, 4, 8, 16, 32, 40]
    fleet.read(45, 0)
    fleet.read(44, 0)
    assert count_sent(fleet.ask(100)) == 100


def test_metrics_that_a_long_step_leaves_unchanged_do_not_widen_the_window():
    fleet = Busy()
    waiting = fleet.ask(10)
    fleet.start_all()
    for _ in range(10):
        fleet.read(5, 0)
    assert count_sent(waiting) == 2


def test_a_backend_with_other_clients_gets_no_window():
    fleet = Busy()
    waiting = fleet.ask(3)
    fleet.read(2, 50)
    assert (count_sent(waiting), fleet.backend.cache.has_foreign_traffic) == (3, True)


@pytest.mark.parametrize("has_spare", [False, True])
def test_a_drain_moves_those_that_wait_or_else_serves_them(has_spare):
    fleet = Busy(2)
    waiting = fleet.ask(3)
    fleet.change(fleet.backends[1], standing=Standing.FIT if has_spare else Standing.OUT)
    fleet.change(fleet.backend, standing=Standing.OUT)
    assert [each.reservation.backend for each in waiting] == [fleet.backends[has_spare]] * 3


def test_a_pause_keeps_them_in_the_proxy():
    fleet = Busy()
    [waiting] = fleet.ask()
    fleet.change(fleet.backend, standing=Standing.OUT, paused_until=inf)
    fleet.wait(1000)
    assert (waiting.waiting, fleet.backend.load) == (True, 5)
    fleet.change(fleet.backend, standing=Standing.FIT, paused_until=fleet.clock.time())
    assert waiting.reservation


@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_all_are_answered_and_every_count_returns_to_zero(seed):
    random, fleet = Random(seed), Busy(2, max_backend_inflight=seed % 2 * 12)
    fleet.change(fleet.backends[1], standing=Standing.FIT)
    sent, kept = fleet.sent, 0
    for _ in range(400):
        some, backend = random.choice(sent[-30:]), random.choice(fleet.backends)
        match random.randrange(10):
            case 0 | 1 | 2:
                sent += fleet.ask(tenant=random.choice("xy"), stream=random.random() < 0.5)
            case 3 | 4 if some.reservation and some.prompt.stream:
                some.reservation.first_token()
            case 5 | 6 if some.reservation:
                some.reservation.release()
            case 6 if some.waiting:
                fleet.scheduler.cancel(some.waiter)
                some.refusal = "left"
            case 7 if random.random() < 0.2:
                fleet.change(backend, standing=random.choice([*Standing, *[Standing.FIT] * 4]))
            case _:
                fleet.wait(0.1)
                there = backend.load - fleet.scheduler.backpressure.waiting_for(backend)
                waiting = random.randint(0, there)
                fleet.scheduler.read_queue(backend, there - waiting, waiting)
        queues = fleet.scheduler.queue, fleet.scheduler.backpressure.queue
        assert sum(queue.count for queue in queues) == sum(each.waiting for each in sent)
        kept += bool(fleet.scheduler.backpressure.waiters)
    for _ in sent:
        for each in sent:
            each.reservation and each.reservation.release()
    assert (kept > 10, any(each.waiting for each in sent)) == (True, False)
    for b in fleet.backends:
        assert (b.load, b.backlog, b.unanswered, b.sequences, b.cache.lru.pinned) == (0,) * 5

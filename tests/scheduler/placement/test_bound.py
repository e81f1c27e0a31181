from collections import Counter

import pytest

from lbproxy.scheduler.backend import Standing
from lbproxy.scheduler.load import Load
from tests.scheduler.harness import Harness, ask


def test_with_fewer_requests_than_backends_none_has_more_than_one():
    harness = Harness(300, strategy="prefix-hash")
    for number in range(100):
        harness.send(ask("hot" if number % 4 == 0 else number))
    assert max(harness.loads) == 1


def test_the_threshold_is_a_floor_under_the_bound():
    harness = Harness(300, strategy="prefix-hash", min_load_threshold=8)
    for _ in range(25):
        harness.send(ask("hot"))
    assert sorted(harness.loads)[-4:] == [0, 7, 9, 9]


@pytest.mark.parametrize(("strategy", "slack"), [("prefix-hash", 0), ("adaptive", 8)])
def test_a_burst_on_one_prefix_is_counted_from_the_choice(strategy, slack):
    harness = Harness(8, strategy=strategy)
    for _ in range(200):
        harness.send(ask("hot", 4000))
    assert max(harness.loads) <= 1.25 * 200 / 8 + slack + 1


def test_an_overflow_says_so_and_names_the_first_choice():
    harness = Harness(4, strategy="prefix-hash")
    first, second = harness.open(ask("hot")), harness.open(ask("hot"))
    assert (first.reason, first.ring_steps) == ("ring", 0)
    assert (second.reason, second.ring_steps, second.first_choice) == ("overflow", 1, first.backend)


@pytest.mark.parametrize(
    "strategy", ["adaptive", "prefix-hash", "least-load", "round-robin", "weighted-random"]
)
def test_load_follows_the_weights(strategy):
    harness = Harness([1, 3], strategy=strategy)
    for number in range(400):
        harness.open(ask(number))
    assert 2.3 < harness.loads[1] / harness.loads[0] < 4


@pytest.mark.parametrize("strategy", ["adaptive", "prefix-hash", "round-robin", "weighted-random"])
def test_requests_one_at_a_time_follow_the_weights_too(strategy):
    harness = Harness([1, 3], strategy=strategy)
    served = Counter(harness.serve(ask(number)) for number in range(400))
    assert 250 < served[harness.backends[1]] < 350


def test_least_load_takes_turns_on_an_idle_fleet():
    harness = Harness(3, strategy="least-load")
    assert [harness.serve(ask("same")) for _ in range(6)] == harness.backends * 2


def test_a_backend_that_is_easing_in_gets_no_slack():
    harness = Harness(4)
    newcomer = harness.backends[0]
    harness.change(newcomer, weight=0.1, easing=True)
    harness.send(ask("hot", 8000), only=[newcomer]).reservation.release()
    for _ in range(40):
        harness.open(ask("hot", 8000))
    assert newcomer.load == 2


def test_the_load_of_other_replicas_counts_until_it_is_withdrawn():
    harness = Harness(2, strategy="prefix-hash")
    owner = harness.serve(ask("hot"))
    harness.scheduler.set_peer_load(owner, Load(10, 5000))
    assert harness.serve(ask("hot")) is not owner
    harness.scheduler.set_peer_load(owner, Load())
    assert (harness.serve(ask("hot")), owner.load, owner.backlog) == (owner, 0, 0)


def test_a_tied_request_passes_the_bound_but_not_the_cap():
    harness = Harness(8, strategy="prefix-hash", max_backend_inflight=3)
    sent = [harness.send(ask(number), only=harness.backends[:1]) for number in range(4)]
    assert (harness.loads[0], sent[0].reservation.reason, sent[3].waiting) == (3, "stored", True)
    assert harness.send(ask("another")).reservation


def test_an_adapter_goes_only_where_it_is_listed_also_once_added():
    harness = Harness(4)
    for backend in harness.backends:
        harness.change(backend, models={"base"})
    assert harness.send(ask(0, model="adapter")).refusal == (503, "no_backend")
    harness.change(harness.backends[2], models={"base", "adapter"})
    for number in range(30):
        harness.open(ask(number, model="adapter"))
    assert harness.loads == [0, 0, 30, 0]


def test_a_backend_on_trial_takes_one_request_and_the_reserve_is_the_last_resort():
    harness = Harness(2, strategy="least-load")
    on_trial, fit = harness.backends
    harness.change(on_trial, standing=Standing.TRIAL)
    for number in range(5):
        harness.open(ask(number))
    assert harness.loads == [1, 4]
    assert harness.send(ask("retry"), tried=[fit]).reservation.backend is on_trial

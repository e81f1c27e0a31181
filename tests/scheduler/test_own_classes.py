import pytest

from lbproxy import Backend, Choice
from tests.scheduler.harness import Harness, ask


class Raises:
    def choose(self, prompt, candidates):
        raise KeyError("oops")


class PicksAStranger:
    def choose(self, prompt, candidates):
        return Choice(Backend("stranger"), "mine")


class SplitsTheHeader:
    def choose(self, prompt, candidates):
        return Choice(candidates.least_loaded(), "a\r\nb")


class RanksByNothing:
    def place(self, prompt, uncached_tokens, now):
        return (0, "lane", None)


def test_the_example_strategy_follows_the_cache():
    harness = Harness(4, strategy="examples.own_strategy:SoonestToken")
    with harness.open(ask("same")) as first:
        assert first.reason == "backlog"
    again = harness.open(ask("same"))
    assert (again.backend, again.reason) == (first.backend, "cache")


def test_the_example_order_lets_a_stream_overtake():
    harness = Harness(1, max_backend_inflight=1, queue_order="examples.own_order:StreamsFirst")
    blocker = harness.open(ask("blocker"))
    silent, streamed = harness.send(ask("silent", stream=False)), harness.send(ask("streamed"))
    blocker.release()
    assert streamed.reservation and silent.waiting


@pytest.mark.parametrize("broken", [Raises, PicksAStranger, SplitsTheHeader])
def test_a_broken_strategy_costs_placement_and_is_logged_once(broken, caplog):
    harness = Harness(2, strategy=f"{__name__}:{broken.__name__}")
    reservations = [harness.open(ask(number)) for number in range(4)]
    assert ({reservation.reason for reservation in reservations}, harness.loads) == (
        {"strategy-error"},
        [2, 2],
    )
    assert len(caplog.records) == 1


def test_a_broken_order_falls_back_to_first_come_and_is_logged_once(caplog):
    harness = Harness(1, max_backend_inflight=1, queue_order=f"{__name__}:RanksByNothing")
    blocker = harness.open(ask("blocker"))
    first, second = harness.send(ask("first")), harness.send(ask("second"))
    blocker.release()
    assert first.reservation and second.waiting
    assert len(caplog.records) == 1

"""Past an offload tier, a resident keeps its place for as long as the tier has its blocks."""

from lbproxy.scheduler.prompt import TurnKind
from tests.scheduler.admission.test_admission import SIZE, going_on, opening
from tests.scheduler.harness import Harness

TIER = 44_000  # For four conversations.


class PastTheTier(Harness):
    """Four conversations have had a turn. Their next ones wait for a GPU that starts one by one."""

    def __init__(self):
        super().__init__(1)
        [self.backend] = self.backends
        cache = self.backend.cache
        cache.resize(TIER)
        cache.has_tier, cache.payoff.token_seconds = True, 0.001
        firsts = [self.open(opening(n, turn=TurnKind.TOOL)) for n in range(4)]
        self.in_vllm = [self.send(opening(("short", n), 5)) for n in range(3)]
        for each in reversed(firsts):  # The tier goes by their starts all the same.
            each.release()
        for _ in range(2):
            self.wait(2)
            self.scheduler.read_queue(self.backend, 0, 3)
        self.in_vllm = [self.send(opening("starts next", 5)), *self.in_vllm]
        self.residents = [self.send(going_on(each.entry.prompt)) for each in firsts]
        cache.overflows = True
        self.scheduler.admission.review(self.backend)
        assert all(each.waiting for each in self.residents)

    def start_all(self, *others):
        """Returns which of the residents were sent."""
        for _ in range(3):
            for each in (*self.in_vllm, *others, *self.residents):
                if each.reservation:
                    each.reservation.first_token()
        return [bool(each.reservation) for each in self.residents]


def test_nobody_leaves_for_a_newcomer_that_has_yet_to_wait():
    fleet = PastTheTier()
    newcomer = fleet.send(opening("new"))
    fleet.wait(10)
    assert (fleet.start_all(newcomer), newcomer.waiting) == ([True] * 4, True)


def test_one_that_has_waited_enters_and_only_the_resident_that_it_pushes_out_waits():
    fleet = PastTheTier()
    newcomer = fleet.send(opening("new"))
    fleet.wait(150)
    assert fleet.start_all(newcomer) == [False, True, True, True]
    assert newcomer.reservation.reason == "room"
    assert [*fleet.scheduler.admission.waiters] == [fleet.residents[0].waiter]


def test_a_typed_turn_enters_at_once_whatever_its_size():
    fleet = PastTheTier()
    typed = fleet.send(opening("typed", 2 * SIZE, turn=TurnKind.TYPED))
    fleet.wait(0)
    assert fleet.start_all(typed)[0] is False
    assert typed.reservation.waited == 0


def test_a_better_priority_takes_the_place_of_one_that_is_still_cached():
    fleet = PastTheTier()
    better = fleet.send(opening("better", priority=-1))
    fleet.wait(1)
    assert fleet.start_all() == [False, True, True, True]
    fleet.wait(60)
    assert better.reservation


def test_a_long_wait_as_a_resident_does_not_let_it_return_at_once():
    fleet = PastTheTier()
    newcomer = fleet.send(opening("new"))
    fleet.wait(300)
    fleet.start_all(newcomer)
    fleet.residents[1:] = [fleet.send(going_on(each.prompt)) for each in fleet.residents[1:]]
    fleet.wait(30)
    assert [*fleet.scheduler.admission.waiters] == [fleet.residents[0].waiter]

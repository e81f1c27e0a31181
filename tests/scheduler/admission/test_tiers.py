"""Past an offload tier, a resident keeps its place for as long as the tier has its blocks."""

from lbproxy.scheduler.admission.room import MIN_TURNS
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
        firsts = [self.open(opening(n, turn=TurnKind.TOOL, affinity=n)) for n in range(4)]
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


def test_a_newcomer_that_still_waits_for_the_gpu_holds_up_only_its_own_lane():
    fleet = PastTheTier()
    jobs = [fleet.send(opening(("job", n), priority=1)) for n in range(2)]
    fleet.wait(300)
    assert [*fleet.scheduler.admission.waiters] == [jobs[1].waiter]
    typed = fleet.send(opening("typed", turn=TurnKind.TYPED))
    fleet.wait(1)
    assert typed.waiter not in fleet.scheduler.admission.waiters


def test_a_resident_leaves_for_a_typed_turn_at_a_replica_that_has_no_line():
    fleet = PastTheTier()
    for each in fleet.residents:
        fleet.scheduler.backpressure.waiters[each.waiter].entry.residency.turns += MIN_TURNS
    fleet.scheduler.admission.enqueue_remote(opening("elsewhere", 2 * SIZE, turn=TurnKind.TYPED))
    fleet.wait(1)
    assert not all(fleet.start_all())


def test_a_summary_is_not_taken_for_an_evicted_turn():
    fleet = PastTheTier()
    fleet.start_all()
    fleet.scheduler.placer.working_set.pauses._learnt = 60  # Nobody expires meanwhile.
    fleet.residents[0].reservation.release()
    fleet.in_vllm += [fleet.send(opening(("more", n), 5)) for n in range(3)]
    summary = fleet.send(opening("summary", 3000, affinity=0))
    assert summary.waiter in fleet.scheduler.backpressure.waiters
    fleet.start_all(summary)
    assert summary.reservation


def test_a_turn_that_was_sent_twice_can_still_be_pushed_out():
    fleet = PastTheTier()
    twice = [fleet.send(each.prompt) for each in fleet.residents]
    for each in fleet.residents:
        fleet.scheduler.cancel(each.waiter)
    fleet.residents = twice
    newcomer = fleet.send(opening("new"))
    fleet.wait(150)
    assert fleet.start_all(newcomer) == [False, True, True, True]

"""Who waits for room in a cache, and who enters first."""

from random import Random

import pytest

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.backend import Standing
from lbproxy.scheduler.journal import Journal
from lbproxy.scheduler.peer import Peer
from lbproxy.scheduler.prompt import Prompt, TurnKind
from lbproxy.tools.simulate.workload import extend
from tests.scheduler.harness import Harness

SIZE = 10_000
PLACES = 4  # Conversations of that size that fit in one cache.


def opening(name, tokens=SIZE, after=None, **attributes):
    prompt = extend(after or Prompt(stream=True), name, tokens)
    for key, value in attributes.items():
        setattr(prompt, key, value)
    return prompt


def going_on(prompt):
    return opening("more", 1, after=prompt, affinity=prompt.affinity)


class Full(Harness):
    """Every cache overflows, and its residents have a turn open. Pauses last a second."""

    def __init__(self, backends=1, tenant_weights=None, priority=0, **values):
        super().__init__(backends, tenant_weights, **values)
        self.admission = self.scheduler.admission
        for backend in self.backends:
            backend.cache.resize(45_000)
            backend.cache.overflows, backend.cache.payoff.token_seconds = True, 0.001
            self.admission.review(backend)
        # So that none is ever idle.
        self.chats = [self.send(opening(b.name, 5), only=[b]) for b in self.backends]
        names = range(PLACES * backends)
        self.residents = [self.send(opening(n, priority=priority)) for n in names]
        self.wait(0.1)
        self.turn()

    def turn(self):
        """Every resident ends its turn, pauses, and asks again. Returns those made to wait."""
        for resident in self.residents:
            resident.reservation.release()
        self.wait(1)
        sent = [self.send(going_on(resident.prompt)) for resident in self.residents]
        self.residents = [each for each in sent if each.reservation]
        self.wait(0.1)
        return [each for each in sent if each.waiting]

    def vacate(self):
        self.residents.pop().reservation.release()
        self.wait(2)

    def order_of_entry(self, waiting):
        order = []
        while len(order) < len(waiting):
            self.vacate()
            [entered] = [each for each in waiting if each.reservation and each not in order]
            order.append(entered)
            self.residents.append(entered)
        return order


def test_residents_and_short_prompts_pass_a_newcomer_that_waits():
    fleet = Full(2)
    homes = [resident.reservation.backend for resident in fleet.residents]
    assert fleet.scheduler.why_wait(opening("new")) == "no cache has room for its conversation"
    newcomer = fleet.send(opening("new"))
    assert fleet.send(opening("question", 300)).reservation
    assert fleet.turn() == []
    assert [resident.reservation.backend for resident in fleet.residents] == homes
    assert newcomer.waiting
    assert "other conversations are waiting" in fleet.scheduler.why_wait(opening("next"))
    demand = fleet.admission.demand()[None]
    assert (demand.waiting, demand.ratio) == ([newcomer.waiter], pytest.approx(1, abs=0.01))
    fleet.vacate()
    assert (newcomer.reservation.backend, newcomer.reservation.reason) == (homes[-1], "room")


def test_a_turn_that_rewrites_its_tail_or_names_its_session_is_still_resident():
    fleet = Full()
    fleet.vacate()
    head = opening("head", 9500)
    first = fleet.send(opening("tail", 500, after=head, affinity=7))
    newcomer = fleet.send(opening("new"))
    assert fleet.send(opening("another of that client's", 3000, affinity=7)).waiting
    first.reservation.release()
    assert fleet.scheduler.why_wait(opening("another tail", 500, after=head)) is None
    assert fleet.scheduler.why_wait(opening("summary", 3000, affinity=7)) is None
    assert fleet.scheduler.why_wait(opening("summary", 3000, affinity=8))
    assert newcomer.waiting


def test_a_preamble_takes_its_room_once():
    harness, preamble = Harness(1), opening("tools", 5000)
    for name in range(3):
        harness.open(opening(name, 1000, after=preamble))
    assert harness.backends[0].cache.working_set == 8000


def test_a_hit_that_was_taken_for_a_miss_does_not_make_prefill_seem_quick():
    harness = Harness(1)
    [backend] = harness.backends
    backend.cache.resize(SIZE)
    for seconds in (1, 0.01, 0.01):
        for name in range(3):
            with harness.send(opening(name)).reservation as reservation:
                assert reservation.cached_tokens == 0
                harness.wait(seconds)
                reservation.first_token()
    assert backend.prefill.token_seconds() == pytest.approx(1 / SIZE)


def test_residents_make_way_for_one_that_has_waited_long_enough_and_get_back_in():
    fleet = Full()
    newcomer = fleet.send(opening("new"))
    while not (leavers := fleet.turn()):
        pass
    # 4.5 refills of 45 s, times the root of the 10,000 that wait over 45,000.
    assert fleet.clock.time() - newcomer.waiter.since == pytest.approx(95, abs=2)
    [leaver] = leavers
    assert fleet.turn() == []
    fleet.residents.append(newcomer)
    while leaver.waiting:
        fleet.turn()
    assert leaver.reservation.waited < 116


def test_a_better_priority_takes_a_place_at_once_and_a_worse_one_only_at_the_limit():
    fleet = Full(max_cache_wait=100, queue_timeout=1)
    batch, urgent = fleet.send(opening("b", priority=1)), fleet.send(opening("u", priority=-1))
    [leaver] = fleet.turn()
    fleet.turn()
    assert (bool(urgent.reservation), leaver.waiting) == (True, True)
    fleet.wait(97)
    assert batch.waiting
    fleet.wait(1)
    assert batch.reservation.waited == pytest.approx(100)


def test_a_turn_that_overtakes_the_end_of_the_one_before_gives_up_its_place_too():
    fleet = Full()
    fleet.send(opening("urgent", priority=-1))
    fleet.wait(0.2)
    resident = fleet.residents[0]
    assert fleet.send(going_on(resident.prompt)).waiting
    resident.reservation.release()
    assert fleet.backends[0].cache.working_set == pytest.approx(3 * SIZE, abs=10)
    assert fleet.admission.demand()[None].working_set == pytest.approx(5 * SIZE, abs=10)


def test_tenants_enter_by_their_weights():
    fleet = Full(tenant_weights={"gold": 3})
    tenants = ["plain"] * 8 + ["gold"] * 8
    waiting = [fleet.send(opening(("w", n), tenant=name)) for n, name in enumerate(tenants)]
    order = [each.prompt.tenant for each in fleet.order_of_entry(waiting)]
    assert order[:8].count("gold") == 6


def test_a_long_conversation_is_not_passed_for_ever_by_smaller_ones():
    fleet = Full()
    long = fleet.send(opening("long", 2 * SIZE))
    smaller = [fleet.send(opening(("w", n))) for n in range(3)]
    fleet.vacate()
    assert all(each.waiting for each in [long, *smaller])
    fleet.vacate()
    assert long.reservation


def test_a_request_that_is_sent_again_keeps_its_place_and_its_limit():
    fleet = Full(max_cache_wait=20)
    first, second = fleet.send(opening("first")), fleet.send(opening("second"))
    fleet.wait(1)
    third = fleet.send(opening("third"))
    for each in (first, second):
        fleet.scheduler.cancel(each.waiter)
    fleet.wait(5)
    second, first = fleet.send(opening("second")), fleet.send(opening("first"))
    fleet.vacate()
    assert (third.waiting, first.waiting + second.waiting) == (True, 1)
    fleet.wait(12.5)
    assert (third.waiting, first.waiting + second.waiting) == (True, 0)


@pytest.mark.parametrize("max_queue", [0, 2])
def test_with_no_room_to_wait_a_request_is_sent(max_queue):
    fleet = Full(max_queue=max_queue)
    sent = [fleet.send(opening(("w", n))) for n in range(5)]
    assert [bool(each.reservation) for each in sent] == [n >= max_queue for n in range(5)]


def test_those_that_wait_leave_half_of_a_small_buffer_to_the_residents():
    fleet = Full(max_buffer_size="64MiB")
    sent = [fleet.send(opening(("w", n), body_bytes=10 << 20)) for n in range(5)]
    assert [each.waiting for each in sent] == [True] * 3 + [False] * 2


def test_nobody_waits_for_a_backend_with_nothing_to_do():
    fleet = Full()
    newcomer = fleet.send(opening("new"))
    for each in fleet.residents + fleet.chats:
        each.reservation.release()
    fleet.wait(0.2)
    assert newcomer.reservation


def test_all_are_sent_once_admission_is_switched_off():
    fleet = Full()
    fleet.admission.enqueue_remote(opening("ahead, in another replica", priority=-1))
    sent = [fleet.send(opening(("w", n), priority=n)) for n in range(5)]
    fleet.admission.enabled = False
    fleet.wait(0.2)
    assert all(each.reservation for each in sent)


def test_an_adapter_that_is_unloaded_does_not_let_in_the_rest_of_its_line():
    fleet = Full()
    fleet.change(fleet.backends[0], models={"base", "adapter"})
    first, second = (fleet.send(opening(name, model=name)) for name in ("adapter", "base"))
    fleet.change(fleet.backends[0], models={"base"})
    fleet.wait(1)
    assert (first.refusal, second.waiting) == ((503, "no_backend"), True)


def test_a_replica_without_a_queue_counts_those_that_wait_in_others():
    fleet = Full(max_queue=0)
    fleet.admission.enqueue_remote(opening("theirs"))
    assert fleet.admission.demand()[None].working_set == pytest.approx(5 * SIZE, abs=10)


def test_a_retry_does_not_wait_and_a_barred_backend_stays_barred():
    fleet = Full(2)
    assert fleet.scheduler.place(opening("retry", 3000), admitted=True)
    roomy = fleet.residents[-1].reservation.backend
    sent = fleet.send(opening("new"), tried={roomy})
    fleet.vacate()
    assert sent.waiting
    fleet.wait(480)
    assert sent.reservation.backend is not roomy


def test_a_clients_retry_of_a_turn_that_died_with_its_backend_does_not_wait():
    fleet = Full(2)
    dead, other = fleet.backends
    cut, finished, *_ = (each for each in fleet.residents if each.reservation.backend is dead)
    newcomer = fleet.send(opening("new"))
    finished.reservation.ended_in_tool_call = True
    fleet.change(dead, standing=Standing.OUT)
    cut.reservation.release()
    finished.reservation.release()
    fleet.wait(5)
    assert fleet.send(going_on(finished.prompt)).waiting
    assert (fleet.send(cut.prompt).reservation.backend, newcomer.waiting) == (other, True)


def test_a_pause_keeps_the_line_and_an_outage_ends_it():
    fleet = Full()
    sent, [backend] = fleet.send(opening("new")), fleet.backends
    fleet.change(backend, standing=Standing.OUT, paused_until=float("inf"))
    fleet.wait(100)
    assert sent.waiter in fleet.admission.waiters
    fleet.change(backend, paused_until=fleet.clock.time())
    fleet.wait(1)
    assert sent.refusal == (503, "no_backend")


def test_replicas_keep_one_line():
    here, there = Full(), Full()
    journal = there.scheduler.placer.journal = Journal(lambda: None)
    peer = Peer(Splitter(here.scheduler), lambda _: here.backends[0])
    there.send(opening("theirs"))
    peer.hear(journal.take())
    ours = here.send(opening("ours"))
    here.vacate()
    assert ours.waiting
    there.vacate()
    peer.hear(journal.take())
    here.wait(2)
    assert (ours.waiting, here.admission.queue.count) == (True, 1)
    peer.keep_only(())
    here.wait(2)
    assert ours.reservation


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_all_are_answered_and_every_count_returns_to_zero(seed):
    random = Random(seed)
    fleet = Full(3, max_cache_wait=30, max_queue=12, max_backend_inflight=seed % 2 * 6)
    sent, waited = fleet.residents + fleet.chats, 0
    for step in range(400):
        some, backend = random.choice(sent[-30:]), random.choice(fleet.backends)
        match random.randrange(10):
            case 0 | 1:
                who = {"priority": random.randrange(2), "tenant": random.choice("xy")}
                who["turn"] = random.choice([TurnKind.TOOL, TurnKind.TYPED])
                who["affinity"] = random.choice([None, 1, 2])
                name, tokens = random.randrange(40), random.choice([5, 3000, SIZE, 50_000])
                sent.append(fleet.send(opening(name, tokens, **who)))
            case 2 | 3:
                sent.append(fleet.send(opening(step % 3, 500, after=some.prompt)))
            case 4 | 5 | 6 | 7 if some.reservation:
                some.reservation.prefilled = some.reservation.released or random.random() < 0.8
                some.reservation.ended_in_tool_call = random.choice([None, False, True])
                some.reservation.release()
            case 4 if some.waiting:
                fleet.scheduler.cancel(some.waiter)
                some.refusal = "left"
            case 8 if random.random() < 0.2:
                fleet.change(backend, standing=random.choice([*Standing, Standing.FIT]))
                fleet.scheduler.index.forget(backend)
            case _:
                fleet.wait(random.choice([0.1, 2]))
                if seed % 3 == 0:  # With a window, residents also leave as their turns come.
                    backend.cache.has_tier = seed % 2 == 0
                    sent_there = backend.load - fleet.scheduler.backpressure.waiting_for(backend)
                    fleet.scheduler.read_queue(backend, 0, sent_there)
        queued = fleet.admission.queue.count + fleet.scheduler.queue.count
        kept = len(fleet.scheduler.backpressure.waiters)
        assert queued == sum(each.waiting for each in sent) - kept <= 12
        waited += bool(fleet.admission.waiters)
    for _ in range(30):
        for each in sent:
            each.reservation and each.reservation.release()
        fleet.wait(100)
    assert (waited > 20, any(each.waiting for each in sent)) == (True, False)
    assert fleet.admission.demand()[None].working_set == 0
    for backend in fleet.backends:
        cache = backend.cache
        assert (cache.working_set, cache.leaving, cache.lru.pinned) == (0, 0, 0)

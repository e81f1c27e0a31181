"""A turn that a person typed goes ahead of tools' turns."""

import pytest

from lbproxy.scheduler.prompt import TurnKind
from tests.scheduler.admission.test_admission import SIZE, Full, going_on, opening
from tests.scheduler.harness import Harness

TOOL, TYPED = {"turn": TurnKind.TOOL}, {"turn": TurnKind.TYPED}


def finish(harness, prompt, *, calls_tool=False):
    with harness.open(prompt) as reservation:
        reservation.ended_in_tool_call = calls_tool


def with_tools(**values):
    """An agent has called a tool after each turn, which took a second."""
    harness, prompt = Harness(1, **values), opening("agent", **TOOL)
    for number in range(4):
        finish(harness, prompt, calls_tool=True)
        harness.wait(1)
        prompt = opening(number, 100, after=prompt, **TOOL)
    return harness


def verdicts(harness, pauses, kind=TurnKind.REPLY, tokens=1000, calls_tool=False):
    """Whether each turn after those pauses is taken for a person's."""
    prompt, found = opening("conversation", turn=TurnKind.OPENING), []
    for number, pause in enumerate(pauses):
        finish(harness, prompt, calls_tool=calls_tool)
        harness.wait(pause)
        prompt = opening(number, tokens, after=prompt, turn=kind)
        found.append(harness.scheduler.admission.is_typed(prompt))
    return found


def test_a_person_is_known_by_the_tools_of_the_conversation_or_by_slow_or_short_replies():
    assert all(verdicts(with_tools(), [0.1, 60], TurnKind.TYPED))
    assert all(verdicts(with_tools(), [60, 60]))
    assert all(verdicts(with_tools(), [0.1, 0.1], tokens=100))


def test_an_agent_that_sends_output_as_a_users_text_gains_nothing_even_by_slow_commands():
    assert not any(verdicts(with_tools(), [1, 60, 60, 1, 60, 60, 60]))
    assert not any(verdicts(with_tools(), [60, 60], TurnKind.TYPED, calls_tool=True))
    rewritten = opening("a history that was cut", turn=TurnKind.REPLY)
    assert not with_tools().scheduler.admission.is_typed(rewritten)


def test_nothing_goes_ahead_among_chats_alone_or_under_a_users_own_order():
    assert not any(verdicts(Harness(1), [60, 60], TurnKind.TYPED))
    own = with_tools(queue_order="examples.own_order:StreamsFirst")
    assert not any(verdicts(own, [60, 60], TurnKind.TYPED))


def order_of_service(harness, prompts):
    running = harness.open(opening("running", **TOOL))
    waiting, order = [harness.send(prompt) for prompt in prompts], []
    while len(order) < len(waiting):
        running.release()
        [number] = [n for n, each in enumerate(waiting) if each.reservation and n not in order]
        order.append(number)
        running = waiting[number].reservation
    return order


def test_it_passes_only_its_own_tenant_and_priority():
    prompts = [
        opening(0, priority=-1, **TOOL),
        opening(1, tenant="other", **TOOL),
        opening(2, **TOOL),
        opening(3, **TYPED),
    ]
    assert order_of_service(with_tools(max_backend_inflight=1), prompts) == [0, 1, 3, 2]


def test_a_tools_turn_is_overtaken_eight_times_at_most():
    harness = with_tools(max_backend_inflight=1)
    prompts = [opening(0, **TOOL), *(opening(n, **TYPED) for n in range(1, 12))]
    assert order_of_service(harness, prompts) == [*range(1, 9), 0, 9, 10, 11]


def full_of_tools():
    fleet = Full()
    fleet.scheduler.placer.working_set.pauses.note_turn(opening("any", **TOOL))
    return fleet


def test_it_enters_a_full_cache_at_once_past_those_that_wait_and_a_resident_then_leaves():
    fleet = full_of_tools()
    tool = fleet.send(opening("tool", 8000, **TOOL))
    typed = fleet.send(opening("typed", 8000, **TYPED))
    fleet.wait(0)
    assert (tool.waiting, typed.reservation.waited, len(fleet.turn())) == (True, 0, 1)


def test_one_that_is_too_large_for_that_claims_a_place_without_waiting_its_time():
    fleet = full_of_tools()
    assert fleet.turn() + fleet.turn() == []
    typed = fleet.send(opening("typed", **TYPED))
    fleet.wait(0)
    assert (typed.waiting, len(fleet.turn())) == (True, 1)
    assert typed.reservation.waited < 2


@pytest.mark.parametrize("tenant", ["default", "other"])
def test_a_stream_of_typed_turns_does_not_keep_a_tools_turn_out_of_the_cache(tenant):
    fleet = full_of_tools()
    tool = fleet.send(opening("tool", 3000, tenant=tenant, **TOOL))
    for number in range(9):
        assert tool.waiting or number == 8
        typed = fleet.send(opening(("typed", number), 3000, **TYPED))
        fleet.wait(0.1)
        if typed.reservation:
            typed.reservation.prefilled = False
            typed.reservation.release()
    assert tool.reservation


@pytest.mark.parametrize(("reading", "places"), [(60, 0), (0.5, 1)])
def test_a_finished_task_gives_up_its_place_if_people_take_longer_than_tools(reading, places):
    harness = with_tools()
    verdicts(harness, [reading] * 30, TurnKind.TYPED, tokens=10)
    harness.wait(60)
    cache = harness.backends[0].cache
    cache.overflows = True
    finish(harness, opening("goes on", **TOOL), calls_tool=True)
    finish(harness, opening("is done", **TOOL))
    assert cache.working_set == (1 + places) * SIZE


def test_while_others_wait_a_place_is_kept_no_longer_than_it_takes_to_refill_the_cache():
    fleet = Full()
    for _ in range(2):  # Every pause lasts 200 s.
        for resident in fleet.residents:
            resident.reservation.release()
        fleet.wait(200)
        fleet.residents = [fleet.send(going_on(each.prompt)) for each in fleet.residents]
    newcomer = fleet.send(opening("new"))
    fleet.residents[0].reservation.release()
    fleet.wait(60)
    assert newcomer.reservation.waited == pytest.approx(45, abs=1)


def test_time_in_the_queue_is_no_pause_and_costs_no_place():
    harness = with_tools(max_backend_inflight=1)
    working_set, prompt = harness.scheduler.placer.working_set, opening("kept", **TOOL)
    for number in range(10):
        finish(harness, prompt, calls_tool=True)
        blocker = harness.open(opening("short", 5))
        harness.wait(1)
        waiting = harness.send(prompt := opening(number, 10, after=prompt, **TOOL))
        harness.wait(30)
        working_set.expire()
        assert harness.backends[0].cache.working_set == prompt.tokens - 10
        blocker.release()
        waiting.reservation.ended_in_tool_call = True
        waiting.reservation.release()
    assert working_set.pauses.residency_seconds == pytest.approx(1.25)

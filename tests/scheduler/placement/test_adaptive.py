import json
from collections import Counter, deque
from random import Random

import pytest

from lbproxy.scheduler.load import Load
from lbproxy.vllm.prompt_hash import describe
from tests.scheduler.harness import Harness, ask, chat, text

SYSTEM = text("system", 5000)


@pytest.mark.parametrize("strategy", ["adaptive", "prefix-hash"])
@pytest.mark.parametrize("system", [None, SYSTEM], ids=["alone", "under a system prompt"])
def test_a_growing_conversation_stays_on_its_first_backend(strategy, system):
    harness = Harness(8, strategy=strategy)
    for name in range(6):
        turns, visited = [f"Hello, I am caller number {name:4}"], set()
        for turn in range(25):
            visited.add(harness.serve(chat(*turns, system=system)))
            turns += [text((name, turn, "a"), 10), text((name, turn), 3000 if turn % 6 == 0 else 5)]
        assert len(visited) == 1


@pytest.mark.parametrize("backends", [4, 100])
@pytest.mark.parametrize("first_token_at_once", [True, False])
def test_concurrent_chats_under_one_system_prompt_spread_and_stay_put(
    backends, first_token_at_once
):
    harness, random = Harness(backends), Random(1)
    chats = {name: [text(name, 20)] for name in range(10 * backends)}

    def speak(name):
        reservation = harness.send(chat(*chats[name], system=SYSTEM)).reservation
        chats[name] += [text(random.random(), 30), text(random.random(), 20)]
        if first_token_at_once:
            reservation.first_token()
        return reservation

    reservations = {name: speak(name) for name in chats}
    homes = {name: reservation.backend for name, reservation in reservations.items()}
    assert len(set(homes.values())) == backends
    assert max(harness.loads) <= 16
    for reservation in reservations.values():
        reservation.first_token()
    for name in random.choices(list(chats), k=400):
        reservations[name].release()
        reservations[name] = speak(name)
        reservations[name].first_token()
        assert reservations[name].backend is homes[name]


@pytest.mark.parametrize("backends", [4, 64])
def test_questions_one_after_another_prefill_their_document_once(backends):
    harness, document = Harness(backends), text("document", 10_000)
    reservations = []
    for number in range(100):
        with harness.open(chat(document + text(number, 50))) as reservation:
            reservations.append(reservation)
    assert len({reservation.backend for reservation in reservations}) == 1
    assert all(
        reservation.reason == "cache" and reservation.cached_tokens > 9700
        for reservation in reservations[1:]
    )


def test_many_samples_of_one_task_are_not_prefilled_everywhere():
    harness = Harness(8)
    for number in range(8 * 16):
        harness.open(ask(number))
    samples = [harness.send(ask("task", 6000)).reservation for _ in range(32)]
    assert len({reservation.backend for reservation in samples}) <= 3


@pytest.mark.parametrize("strategy", ["adaptive", "prefix-hash"])
def test_one_prompt_from_two_sdks_goes_to_one_backend(strategy):
    for number in range(20):
        question = f"Qué pasa, {number}?"
        plain = {"model": "m", "messages": [{"role": "user", "content": question}]}
        parts = {"messages": [{"content": [{"text": question, "type": "text"}], "role": "user"}]}
        bodies = json.dumps(plain), json.dumps(parts | {"model": "m"}, ensure_ascii=False, indent=2)
        prompts = [describe(json.loads(body), 256) for body in bodies]
        assert len({Harness(8, strategy=strategy).serve(prompt).name for prompt in prompts}) == 1


def test_a_short_prompt_avoids_a_long_prefill_that_request_counts_would_miss():
    harness = Harness(2)
    busy = harness.send(ask("long", 50_000)).reservation.backend
    for number in range(10):
        assert harness.open(ask(number)).backend is not busy


def test_only_uncached_tokens_are_pending_and_a_cached_prompt_counts_as_one():
    harness = Harness(1)
    backend = harness.serve(ask("same", 2000))
    harness.send(ask("same", 2000))
    assert backend.pending == 1
    harness.send(chat(text("same", 2000), text("answer", 100), text("more", 200)))
    assert backend.pending == 301


def test_a_session_hint_keeps_unrelated_prompts_together_and_sessions_apart():
    harness = Harness(8)
    homes = [
        {harness.open(ask((key, n), affinity=key << 59)).backend for n in range(4)}
        for key in range(16)
    ]
    assert all(len(home) == 1 for home in homes)
    assert len(set.union(*homes)) > 4


def test_a_request_with_no_prompt_goes_by_load():
    harness = Harness(3)
    reservations = [harness.open(chat()) for _ in range(6)]
    assert (harness.loads, {reservation.reason for reservation in reservations}) == (
        [2, 2, 2],
        {"load"},
    )


def serve_slowly(harness, names, seconds_on):
    served = Counter()
    for name in names:
        with harness.send(ask(name, 1500)).reservation as reservation:
            harness.wait(seconds_on(reservation.backend))
            reservation.first_token()
            served[reservation.backend] += 1
    return served


def test_a_slow_backend_is_avoided_until_it_recovers():
    harness = Harness(4)
    slow = harness.backends[0]
    assert serve_slowly(harness, range(200), lambda b: 0.4 if b is slow else 0.1)[slow] < 15
    serve_slowly(harness, range(200, 800), lambda _: 0.1)
    assert serve_slowly(harness, range(800, 1000), lambda _: 0.1)[slow] > 35


def test_one_stall_does_not_mark_a_backend_as_slow():
    harness = Harness(4)
    serve_slowly(harness, range(400), lambda _: 0.1)
    (stalled,) = serve_slowly(harness, ["stall"], lambda _: 100)
    assert serve_slowly(harness, range(400, 600), lambda _: 0.1)[stalled] > 35


@pytest.mark.parametrize("hits_from_elsewhere", [True, False])
def test_a_busier_owner_is_chosen_only_once_other_replicas_have_shown(hits_from_elsewhere):
    harness, random = Harness(2), Random(1)
    early = 0.2 if hits_from_elsewhere else 0
    serve_slowly(harness, range(200), lambda _: 0.01 if random.random() < early else 0.1)
    owner = harness.scheduler.preview(ask("new", 1500))[1].backend
    harness.scheduler.set_peer_load(owner, Load(1))
    assert (harness.serve(ask("new", 1500)) is owner) == hits_from_elsewhere


@pytest.mark.parametrize("strategy", ["adaptive", "round-robin", "weighted-random"])
def test_a_preview_foretells_the_choice_and_changes_nothing(strategy):
    harness = Harness(4, strategy=strategy)
    for number in range(20):
        foretold = {harness.scheduler.preview(ask(number % 7))[1] for _ in range(3)}
        reservation = harness.open(ask(number % 7))
        assert foretold == {(reservation.backend, reservation.reason)}


def test_conversations_that_outgrow_the_assumed_caches_stay_put():
    harness, random = Harness(4), Random(1)
    for backend in harness.backends:
        backend.cache.resize(20_000)
    chats = {name: [text(name, 4000)] for name in range(64)}
    homes, others, stayed = {}, deque(), []
    for _ in range(4):
        for name in random.sample(list(chats), len(chats)):
            others.append(reservation := harness.open(chat(*chats[name])))
            if len(others) > 8:
                others.popleft().release()
            stayed += [homes[name] is reservation.backend] if name in homes else []
            homes[name] = reservation.backend
            chats[name] += ["So.", "Go on."]
    assert sum(stayed) > 0.97 * len(stayed)

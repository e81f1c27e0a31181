"""The causes against a simulation that knows the truth. `-s` prints each scenario's accuracy."""

import random

import pytest

from tests.misses.fleet import Fleet, Habits, agents, words

PLAIN, CLOCK = Habits(), Habits(clock=True)
SHUFFLED, TRIMMED = Habits(shuffles=True), Habits(trims=True)
# The agents' habits, each cache's tokens, what befalls the fleet, and what must then be told.
SCENARIOS = {
    "plain agents": ([PLAIN], 10**7, [], {"new"}),
    "a clock at the top": ([CLOCK], 10**7, [], {"changed", "system"}),
    "shuffled tools": ([SHUFFLED], 10**7, [], {"changed", "tools"}),
    "a trimmed history": ([TRIMMED], 10**7, [], {"changed", "message:2"}),
    "a cache too small": ([PLAIN], 12_000, [], {"evicted"}),
    "a drain": ([PLAIN], 10**7, [Fleet.drain], {"moved"}),
    "a restart": ([PLAIN], 10**7, [Fleet.restart], {"reset"}),
    "all at once": (
        [PLAIN, CLOCK, PLAIN, SHUFFLED, PLAIN, TRIMMED],
        45_000,
        [Fleet.drain, Fleet.restart],
        {"changed", "evicted", "system", "tools"},
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_nine_tenths_of_uncached_tokens_get_their_true_cause(name):
    habits, cache_tokens, events, expected = SCENARIOS[name]
    fleet, crowd = Fleet(cache_tokens=cache_tokens), agents(1, 12, *habits)
    fleet.play(crowd, turns=7)
    busiest = sorted(fleet.backends, key=lambda backend: -backend.cache.written)
    for event, backend in zip(events, busiest, strict=False):
        event(fleet, backend)
    if events:  # Or the calm turns before would hide a wrong cause.
        fleet.start_counting()
    fleet.play(crowd, turns=3)

    total = fleet.truth.total()
    print(
        f"\n{name}: {fleet.accuracy:.1%}", {c: round(n / total, 2) for c, n in fleet.truth.items()}
    )
    assert fleet.accuracy >= 0.9
    assert expected <= {name for name, n in (fleet.told + fleet.places).items() if n > total / 20}
    if habits == [PLAIN]:
        assert not fleet.told["changed"]


def test_the_prediction_stands_in_where_backends_report_no_cached_tokens():
    fleet = Fleet(reports_cached=False)
    fleet.play(agents(1, 12, PLAIN, CLOCK, SHUFFLED, TRIMMED), turns=10)
    assert fleet.accuracy >= 0.9


@pytest.mark.parametrize("seen_from_the_start", [True, False])
def test_unrelated_chats_under_one_system_text_are_never_changed(seen_from_the_start):
    """Even if they greet, urge and thank in the same words, or began before the proxy did."""
    rng, fleet = random.Random(1), Fleet(cache_tokens=8_000)
    system = {"role": "system", "content": words(rng, 1000)}
    questions = ["Hi", "continue", "Thanks!", words(rng, 400), words(rng, 400)]
    chats = [[system] for _ in range(20)]
    for turn in range(6):
        for chat in chats:
            question = rng.choice([*questions, words(rng, rng.randint(5, 600))])
            chat.append({"role": "user", "content": question})
            if seen_from_the_start or turn > 2:
                fleet.send({"model": "m", "messages": list(chat)}).release()
            chat.append({"role": "assistant", "content": words(rng, rng.randint(5, 300))})
    assert fleet.told["new"] and not fleet.told["changed"]

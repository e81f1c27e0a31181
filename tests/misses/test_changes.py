"""Where a prompt is said to differ, on each API, and what is not called a change."""

import random

import pytest

from lbproxy.misses import changes
from tests.misses.fleet import Fleet, words

RNG = random.Random(1)
SYSTEM, DOCUMENT, OTHER = (words(RNG, 2000) for _ in range(3))
TURNS = [words(RNG, 300) for _ in range(9)]


def chat(turns, system=SYSTEM, **fields):
    messages = [
        {"role": ("user", "assistant")[number % 2], "content": text}
        for number, text in enumerate(turns)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages} | fields


def anthropic(turns, system):
    messages = chat([[{"type": "text", "text": text}] for text in turns], None)
    return messages | {"system": [{"type": "text", "text": system}]}


def responses(turns, system):
    items = [
        {"type": "function_call", "name": "f", "arguments": text}
        if number % 2
        else {"type": "function_call_output", "output": text}
        for number, text in enumerate(turns[1:], 1)
    ]
    return {"instructions": system, "input": [{"role": "user", "content": turns[0]}, *items]}


def told(*bodies):
    """Where the last body differs, and the share of its uncached tokens that are `changed`."""
    fleet = Fleet(backends=1)
    for body in bodies:
        miss = fleet.miss_of({"model": "m"} | body)
    if not (miss and miss.changed):
        return None
    return miss.change.place, round(miss.changed / (miss.changed + miss.new), 1)


CHANGES = {
    "options": (
        chat(TURNS[:5], reasoning_effort="low"),
        chat(TURNS[:7], reasoning_effort="high"),
        ("options", 0.9),
    ),
    "a clock, Messages": (
        anthropic(TURNS[:5], f"9:59 {SYSTEM}"),
        anthropic(TURNS[:7], f"10:00 {SYSTEM}"),
        ("system", 0.9),
    ),
    "a clock, Responses": (
        responses(TURNS[:5], f"9:59 {SYSTEM}"),
        responses(TURNS[:7], f"10:00 {SYSTEM}"),
        ("system", 0.9),
    ),
    "a clock at the system text's end": (
        chat(TURNS[:7], f"{SYSTEM} 9:59"),
        chat(TURNS[:9], f"{SYSTEM} 10:00"),
        ("system", 0.8),
    ),
    "a clock in a text without lines": (
        chat(["a"], "9:59 " + SYSTEM.replace("\n", " ")),
        chat(["b"], "10:00 " + SYSTEM.replace("\n", " ")),
        ("system", 1),
    ),
    "a clock before a plain prompt": (
        {"prompt": f"9:59 {SYSTEM} Why?"},
        {"prompt": f"10:00 {SYSTEM} And how so?"},
        ("message:0", 1),
    ),
    "a clock in the first message": (
        chat([f"9:59 {DOCUMENT}", *TURNS[1:5]]),
        chat([f"10:00 {DOCUMENT}", *TURNS[1:7]]),
        ("message:1", 0.8),
    ),
    "a fresh document in the system text": (
        chat(TURNS[:5], DOCUMENT),
        chat(TURNS[:7], OTHER),
        ("system", 0.4),
    ),
    "a summary in place of the first turns": (
        chat(TURNS[:7]),
        chat([OTHER, *TURNS[3:9]]),
        ("message:1", 0.3),
    ),
    "a shortened result": (
        chat(TURNS[:7]),
        chat([*TURNS[:2], "(dropped)", *TURNS[3:9]]),
        ("message:3", 0.7),
    ),
}
NO_CHANGES = {
    "another question on a document": (
        chat([DOCUMENT[:3000] + " Why?"], None),
        chat([DOCUMENT[:3000] + " And how so?" * 20], None),
    ),
    "another answer to the last turn": (chat(TURNS[:5]), chat([*TURNS[:3], OTHER, DOCUMENT])),
    "another application": (chat(["Hi"]), chat(["Hello"], OTHER)),
    "another caller's salt": (chat(TURNS[:1], cache_salt="a"), chat(TURNS[1:2], cache_salt="b")),
    "another model": (chat(TURNS[:3]), chat(TURNS[:5], model="n")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_placed_and_measured(name):
    earlier, later, expected = CHANGES[name]
    assert told(earlier, later) == expected


@pytest.mark.parametrize("name", NO_CHANGES)
def test_new_text_is_no_change(name):
    assert told(*NO_CHANGES[name]) is None


def test_a_conversation_that_the_index_has_forgotten_was_evicted():
    fleet = Fleet(backends=1, cache_tokens=4000)
    fleet.miss_of(chat(TURNS[:5]))
    fleet.scheduler.index._max_bytes = 0
    fleet.miss_of(chat([DOCUMENT], OTHER))
    miss = fleet.miss_of(chat(TURNS[:7]))
    assert (miss.largest, miss.changed) == ("evicted", 0)


def test_memory_is_bounded_and_holds_no_text(monkeypatch):
    monkeypatch.setattr(changes, "KEPT_TURNS", 5)
    monkeypatch.setattr(changes, "KEPT_SAMPLES", 50)
    fleet = Fleet()
    for _ in range(40):
        fleet.miss_of(chat([words(RNG, 400)], words(RNG, 400)))
    remembered = fleet.misses._changes
    assert 5 <= len(remembered.turns) <= 10 and 50 <= len(remembered.samples) < 120
    assert not fleet.misses._open
    assert "'" not in repr([remembered.turns._newer, remembered.samples._newer])

"""Placement over real sockets."""

import asyncio
import json
from collections import Counter

import pytest

from tests.support.backend import answer, hold
from tests.support.lab import chat

BY_PREFIX = ("adaptive", "prefix-hash")


async def open_at_once(lab, proxy, bodies):
    """Return how many each backend held while all were open."""
    calls = [proxy.begin(body) for body in bodies]
    requests = [await lab.arrival() for _ in calls]
    counts = Counter(request.backend.url for request in requests)
    assert await proxy.metric("backend_inflight") == len(calls)
    for request in requests:
        answer(request)
    assert {response.status for response in await asyncio.gather(*calls)} == {200}
    await proxy.reaches("backend_inflight", 0)
    return counts


async def test_a_hot_prefix_on_a_nearly_idle_fleet_makes_no_hot_spot(lab):
    backends = await lab.backends(300, behave=hold)
    proxy = await lab.proxy(backends, strategy="prefix-hash", health_interval=60)
    bodies = [chat("hot" if number % 4 == 0 else str(number)) for number in range(100)]
    assert set((await open_at_once(lab, proxy, bodies)).values()) == {1}


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_burst_on_one_prefix_fills_backends_to_the_bound_and_no_further(lab, workers):
    backends = await lab.backends(8, behave=hold)
    proxy = await lab.process(backends, strategy="prefix-hash", workers=workers)
    counts = await open_at_once(lab, proxy, [chat()] * 200)
    # The last request finds a bound of 1.25 * 200 / 8 = 31.25.
    assert sorted(counts.values(), reverse=True) == [32, 32, 31, 31, 31, 31, 12]
    assert await proxy.metric("requests_total", status="200") == 200
    assert await proxy.metric("route_decisions_total", reason="ring") == 32
    assert await proxy.metric("ring_steps_count") == 200


async def test_a_fifth_backend_takes_a_fifth_of_the_keys_and_no_other_key_moves(lab):
    backends = await lab.backends(5)
    four, five = [
        await lab.proxy(b, strategy="prefix-hash") for b in (backends[:4], backends[::-1])
    ]
    places = [(await four.where(chat(str(n))), await five.where(chat(str(n)))) for n in range(600)]
    moved = [after for before, after in places if before != after]
    assert set(moved) == {backends[4].url}
    assert 0.11 < len(moved) / len(places) < 0.29


@pytest.mark.parametrize("strategy", BY_PREFIX)
async def test_growing_conversations_spread_and_each_stays_put(lab, strategy):
    proxy, homes = await lab.proxy(await lab.backends(4), strategy=strategy), set()
    for number in range(12):
        messages, places = [{"role": "user", "content": f"Question {number}"}], set()
        for turn in range(6):
            places.add(await proxy.where({"model": "m", "messages": messages}))
            messages.append({"role": "assistant", "content": f"{number} {turn} " * 2000})
            messages.append({"role": "user", "content": "Go on."})
        assert len(places) == 1
        homes |= places
    assert len(homes) > 1


@pytest.mark.parametrize("strategy", BY_PREFIX)
async def test_equal_prefixes_share_a_backend_in_every_form_of_prompt(lab, strategy):
    proxy = await lab.proxy(await lab.backends(8), strategy=strategy)
    text, ids = "word " * 1000, list(range(2000))
    image = {"type": "image_url", "image_url": {"url": "data:,abc"}}
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    forms = [
        ("/v1/completions", lambda end: {"prompt": text + str(end)}),
        ("/v1/completions", lambda end: {"prompt": [text + str(end), "b"]}),
        ("/v1/completions", lambda end: {"prompt": [*ids, end]}),
        ("/v1/completions", lambda end: {"prompt": [[*ids, end]]}),
        ("/v1/responses", lambda end: {"instructions": text, "input": text + str(end)}),
        ("/v1/messages", lambda end: {"system": text, **chat(text + str(end))}),
        ("/v1/chat/completions", lambda end: chat([image, {"type": "text", "text": str(end)}])),
        (
            "/v1/chat/completions",
            lambda end: {"messages": [call, *chat(text + str(end))["messages"]]},
        ),
    ]
    for path, form in forms:
        assert len({await proxy.where({"model": "m", **form(n)}, path) for n in range(4)}) == 1


@pytest.mark.parametrize("strategy", BY_PREFIX)
async def test_an_affinity_hint_keeps_unrelated_prompts_together(lab, strategy):
    proxy = await lab.proxy(await lab.backends(8), strategy=strategy)
    places = {await proxy.where(chat(str(n)), headers={"x-session-id": "s"}) for n in range(8)}
    places |= {await proxy.where(chat(f"b{n}", prompt_cache_key="s")) for n in range(8)}
    assert len(places) == 1


@pytest.mark.parametrize("strategy", [*BY_PREFIX, "least-load", "round-robin", "weighted-random"])
async def test_an_explanation_names_the_next_choice_and_changes_nothing(lab, strategy):
    proxy = await lab.proxy(await lab.backends(4), strategy=strategy)
    for number in range(5):
        body = chat("a" * 3000 + str(number))
        first, again = [json.loads((await proxy.post(body, "/admin/explain")).body) for _ in "12"]
        assert first == again
        assert first["choice"] == first["candidates"][0]["backend"] == await proxy.where(body)
    assert await proxy.metric("route_decisions_total") == 5

"""The history in /admin/status. These tests need no outside program."""

import json

import pytest

from tests.support.lab import chat, until

LONG = chat("A long document. " * 500, stream=True)


@pytest.fixture(autouse=True)
def steps_end_on_demand(monkeypatch):
    monkeypatch.setattr("lbproxy.observe.history.STEP_SECONDS", 3600)


async def end_step(proxy, **options):
    proxy.core._history.sample()
    return json.loads((await proxy.get("/admin/status", **options)).body)


async def test_cache_counters_that_appear_or_reset_make_no_spike(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])

    async def step_after(queries, hits, started=100):
        backend.metrics = (
            f"process_start_time_seconds {started}\n"
            f"vllm:prefix_cache_queries_total {queries}\nvllm:prefix_cache_hits_total {hits}\n"
        )
        await proxy.reaches("backend_reported_prompt_tokens_total", queries)
        return (await end_step(proxy))["backends"][0]["history"][-1][1:3]

    await proxy.where(LONG)
    (predicted,) = (await end_step(proxy))["backends"]
    estimate = await proxy.metric("backend_predicted_prompt_tokens_total")
    assert (predicted["cache_source"], predicted["history"][0][:3]) == (
        "predicted",
        [1, estimate, 0],
    )
    assert await step_after(9_000_000, 8_000_000) == [0, 0]
    assert await step_after(9_001_000, 8_000_400) == [1000, 400]
    assert await step_after(500, 100) == [0, 0]
    assert await step_after(700, 150) == [200, 50]
    assert await step_after(90_000, 80_000, started=200) == [0, 0]

    backend.metrics = "process_start_time_seconds 200\n"
    (member,) = proxy.core.fleet.members.values()
    await until(lambda: member.stats.cache_queries is None)
    assert (await end_step(proxy))["backends"][0]["history"][-1] == [0, 0, 0, 0, 0]


async def test_the_fleet_keeps_the_history_of_a_backend_that_left(lab):
    backend, admin = await lab.backend(), {"Authorization": "Bearer key"}
    proxy = await lab.proxy([backend], admin_key="key")
    for _ in range(3):
        await proxy.where(LONG)
    await end_step(proxy, headers=admin)
    await proxy.post({"backend": backend.url}, "/admin/remove", headers=admin)

    status = await end_step(proxy, headers=admin)
    assert status["backends"] == status["ring"] == []
    assert [step[0] for step in status["history"]] == [3, 0]
    assert sum(status["reasons"].values()) == 3

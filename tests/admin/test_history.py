"""The history in /admin/status."""

from tests.support.backend import TOKEN, fail, hold
from tests.support.lab import chat, until
from tests.support.status import ADMIN, end_step, steps_end_on_demand  # noqa: F401

LONG = chat("A long document. " * 500, stream=True)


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
    backend = await lab.backend()
    proxy = await lab.proxy([backend], admin_key="key")
    for _ in range(3):
        await proxy.where(LONG)
    await end_step(proxy)
    await proxy.post({"backend": backend.url}, "/admin/remove", headers=ADMIN)

    status = await end_step(proxy)
    assert status["backends"] == status["ring"] == []
    assert [step[0] for step in status["history"]] == [3, 0]
    assert sum(status["reasons"].values()) == 3


async def test_a_retried_request_counts_once_for_the_fleet(lab):
    proxy = await lab.proxy(await lab.backends(2, behave=fail(500)))
    assert (await proxy.post()).status == 500
    status = await end_step(proxy)
    assert [backend["history"][0][0] for backend in status["backends"]] == [1, 1]
    assert status["history"][0][0] == 1


async def test_ttft_is_counted_at_the_first_token_and_only_then(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    call = proxy.begin(LONG)
    request = await lab.arrival()
    request.open_stream(TOKEN)
    await proxy.reaches("backend_pending_tokens", 0)
    assert (await end_step(proxy))["history"][-1][4] == 1
    request.end(b"data: [DONE]\n\n")
    await call
    assert (await end_step(proxy))["history"][-1][4] == 0

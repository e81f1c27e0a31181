"""The queue as clients see it. tests/scheduler covers its order in depth."""

import asyncio

import pytest

from tests.support.backend import TOKEN, answer, hold
from tests.support.lab import chat


async def enqueue(proxy, *calls):
    """Start each call once the one before it is waiting."""
    tasks = []
    for body, headers in calls:
        depth = await proxy.metric("queue_depth")
        tasks.append(proxy.begin(body, headers=headers))
        await proxy.reaches("queue_depth", depth + 1)
    return tasks


@pytest.fixture
async def full(lab):
    """Starts a proxy whose one slot is taken, and returns it with the request that took it."""
    calls = []

    async def start(headers=None, **settings):
        proxy = await lab.proxy(
            [await lab.backend(behave=hold)], max_backend_inflight=1, **settings
        )
        calls.append(proxy.begin(headers=headers))
        return proxy, await lab.arrival()

    yield start
    for call in calls:
        call.cancel()


async def test_a_full_queue_is_429_and_a_long_wait_503(full):
    proxy, _ = await full(max_queue=1, queue_timeout=1)
    (waiting,) = await enqueue(proxy, (chat(), {}))
    refused, late = await proxy.post(), await waiting
    assert [(r.status, r.headers["Retry-After"]) for r in (refused, late)] == [
        (429, "1"),
        (503, "1"),
    ]


async def test_a_client_that_leaves_the_queue_reaches_no_backend(lab, full):
    proxy, running = await full()
    leaving, staying = await enqueue(proxy, (chat("leaves"), {}), (chat("stays"), {}))
    leaving.cancel()
    await proxy.reaches("queue_depth", 1, model="m")
    running.backend.behave = answer
    running.reply()
    assert (await staying).status == 200
    assert [b"leaves" in request.body for request in running.backend.requests] == [False, False]


async def test_the_granted_priority_orders_the_queue_and_goes_to_vllm(lab, full, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text("[tenants.gold]\nbest_priority = -5\n")
    gold, plain = {"x-api-key": "g"}, {"x-api-key": "p", "x-tenant-id": "gold"}
    proxy, running = await full(plain, api_keys="gold:g,plain:p", tenants_file=tenants)
    calls = await enqueue(
        proxy,
        (chat(priority=-9), gold | {"X-Vllm-Priority": "3"}),
        (chat(priority=-9), plain),
        (chat(), gold | {"X-Vllm-Priority": "-9"}),
    )
    assert await proxy.metric("queue_depth", tenant="gold") == 2
    running.backend.behave = answer
    running.reply()
    await asyncio.gather(*calls)
    granted = [request.header("x-vllm-priority") for request in running.backend.requests]
    assert granted == [["0"], ["-5"], ["0"], ["3"]]


async def test_a_flooding_tenant_loses_its_place_to_another(full):
    proxy, _ = await full(max_queue=3)
    flood = await enqueue(proxy, *[(chat(), {"x-tenant-id": "flood"})] * 3)
    other = proxy.begin(headers={"x-tenant-id": "other"})
    assert (await flood[-1]).status == 429
    assert not any(call.done() for call in (other, *flood[:2]))
    for call in (other, *flood):
        call.cancel()


async def test_a_busy_model_does_not_block_another(lab):
    busy, free = await lab.backend(behave=hold), await lab.backend(models=["n"])
    proxy = await lab.proxy([busy, free], max_backend_inflight=1, max_queue=1)
    running = proxy.begin()
    await lab.arrival()
    (waiting,) = await enqueue(proxy, (chat(), {}))
    assert await proxy.where(chat(model="n")) == free.url
    running.cancel(), waiting.cancel()


async def test_the_prefill_budget_is_freed_by_a_token_not_by_headers_or_comments(lab):
    proxy = await lab.proxy([await lab.backend(behave=hold)], prefill_budget=1000)
    opening = asyncio.create_task(proxy.open(chat("a" * 3200, stream=True)))
    first = await lab.arrival()
    first.open_stream(b": keep-alive\n\n")
    await opening
    (second,) = await enqueue(proxy, (chat("b" * 3200), {}))
    first.chunks(TOKEN)
    answer(await lab.arrival())
    assert (await second).status == 200


async def test_a_request_waits_for_a_model_that_scales_from_zero(lab):
    backend = await lab.backend(started=False)
    proxy = await lab.proxy([f"{backend.url}?model=m"], no_backend_wait=60)
    assert (await proxy.get("/ready")).status == 200
    call = proxy.begin()
    await proxy.reaches("queue_depth", 1, model="m")
    await backend.start()
    assert (await call).status == 200
    assert await proxy.metric("queue_depth") == 0

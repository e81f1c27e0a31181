"""A backend's own queue, as its metrics show it, and who passes it, over real sockets."""

import pytest

from tests.scheduler.harness import text
from tests.scheduler.test_queue_through_proxy import enqueue
from tests.support.backend import answer, hold
from tests.support.lab import chat, until
from tests.vllm.test_turns import ASK, CALL, CHAT_CALL, CHAT_RESULT, OUTPUT, RESULT, USE, says


@pytest.fixture
async def busy(lab):
    """Starts a proxy whose backend has three requests, and has twice shown that two wait."""
    calls = []

    async def start(deferred=0):
        backend = await lab.backend(behave=hold)
        proxy = await lab.proxy([backend], health_interval=0.02, queue_timeout=0.001)
        calls.extend(proxy.begin(chat(f"job {n}")) for n in range(3))
        await until(lambda: len(backend.requests) == 3)
        backend.metrics = (
            "vllm:num_requests_running 1\nvllm:num_requests_waiting 2\n"
            f'vllm:num_requests_waiting_by_reason{{reason="deferred"}} {deferred}\n'
        )
        [member] = proxy.core.fleet.members.values()
        for _ in range(4):
            await until(lambda last=member.stats: member.stats is not last)
        return proxy, backend

    yield start
    for call in calls:
        call.cancel()


async def serve_all(backend, calls):
    """Return the bodies of the calls, in the order in which the backend got them."""
    backend.behave = answer
    for request in backend.requests[:2]:
        request.reply()
    assert {(await call).status for call in calls} == {200}
    return [request.body for request in backend.requests[3:]]


async def test_a_chat_passes_another_tenants_job_and_nobody_times_out(busy):
    proxy, backend = await busy()
    job = [(chat(f"job {n}", max_tokens=4000), {"x-tenant-id": "batch"}) for n in range(3, 7)]
    calls = await enqueue(proxy, *job, (chat("Hello"), {"x-tenant-id": "chat"}))
    order = await serve_all(backend, calls)
    assert [b"Hello" in body for body in order] == [False, True, False, False, False]


async def test_requests_that_vllm_has_deferred_are_no_queue(busy):
    proxy, backend = await busy(deferred=2)
    backend.behave = answer
    assert (await proxy.post()).status == 200


@pytest.mark.parametrize(
    ("path", "field", "tool_turn"),
    [
        ("/v1/chat/completions", "messages", [CHAT_CALL, CHAT_RESULT]),
        ("/v1/messages", "messages", [USE, says("user", RESULT)]),
        ("/v1/responses", "input", [CALL, OUTPUT]),
    ],
)
async def test_a_typed_turn_passes_tools_turns(busy, path, field, tool_turn):
    proxy, backend = await busy()
    calls = []
    for number, last in enumerate([[], [], [says("assistant", "Done."), says("user", "Thanks")]]):
        items = [ASK | {"content": text(number, 1000)}, *tool_turn, *last]
        calls.append(proxy.begin({"model": "m", "tools": [{"name": "bash"}], field: items}, path))
        await proxy.reaches("queue_depth", number + 1)
    order = await serve_all(backend, calls)
    assert [b"Thanks" in body for body in order] == [True, False, False]

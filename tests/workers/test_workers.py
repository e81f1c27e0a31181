"""Several processes behave as one. The tests of the bound and of stalls run with two as well."""

import asyncio
import json
import os
import signal
import subprocess

import pytest

from tests.support.backend import answer, hold
from tests.support.lab import chat, until


def children(pid):
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    rows = [line.split() for line in table.splitlines()]
    return {int(row[0]) for row in rows if int(row[1]) == pid and row[2][0] != "Z"}


@pytest.mark.parametrize("workers", [1, 2])
async def test_the_cap_the_queue_and_the_metrics_are_exact(lab, workers):
    backends = await lab.backends(2, behave=hold)
    proxy = await lab.process(backends, workers=workers, max_backend_inflight=3, max_queue=24)
    calls = [proxy.begin(chat(str(number), stream=True)) for number in range(40)]
    await proxy.reaches("requests_total", 10, status="429")
    assert await proxy.metric("queue_depth") == 24
    assert [await proxy.metric("backend_inflight", backend=b.url) for b in backends] == [3, 3]
    assert json.loads((await proxy.get("/admin/status")).body)["queue"]["depth"] == 24
    for _ in range(30):
        answer(await lab.arrival())
    assert sorted(r.status for r in await asyncio.gather(*calls)) == [200] * 30 + [429] * 10
    await proxy.reaches("requests_total", 30, status="200")
    assert (
        await proxy.metric("ttft_seconds_count")
        == await proxy.metric("route_decisions_total")
        == 30
    )
    assert await proxy.metric("backend_inflight") == 0


async def test_a_dead_worker_is_replaced_and_its_leases_are_released(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.process([backend], workers=2, max_backend_inflight=30)
    calls = [proxy.begin() for _ in range(40)]
    await proxy.reaches("queue_depth", 10)
    victim = min(children(proxy.process.pid))
    os.kill(victim, signal.SIGKILL)
    await until(lambda: len(children(proxy.process.pid) - {victim}) == 2)
    lost = await proxy.metric("errors_total", error="worker_died")
    assert 0 < lost < 40
    assert await proxy.metric("backend_inflight") + await proxy.metric("queue_depth") == 40 - lost
    backend.behave = answer
    for request in list(backend.requests):
        answer(request)
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert sum(isinstance(result, Exception) for result in results) == lost
    assert {r.status for r in await asyncio.gather(*(proxy.post() for _ in range(40)))} == {200}


async def test_workers_do_not_outlive_their_parent(lab):
    proxy = await lab.process([await lab.backend()], workers=2)
    proxy.process.kill()

    async def port_is_closed():
        try:
            (await proxy.raw(b""))[1].close()
        except ConnectionError:
            return True

    assert await until(port_is_closed)


HASTY = "from lbproxy.workers import link; link.BEAT_SECONDS = 0.3"


@pytest.fixture
def hasty(tmp_path):
    """Variables under which every process gives up on a silent one sooner."""
    (tmp_path / "sitecustomize.py").write_text(HASTY)
    return {"PYTHONPATH": str(tmp_path)}


async def test_a_frozen_worker_is_replaced(lab, hasty):
    proxy = await lab.process([await lab.backend()], workers=2, env=hasty)
    victim = min(children(proxy.process.pid))
    os.kill(victim, signal.SIGSTOP)
    answers = await asyncio.gather(*(proxy.post() for _ in range(20)))
    await until(lambda: victim not in children(proxy.process.pid))
    assert {response.status for response in answers} == {200}


async def test_health_fails_while_the_scheduler_is_frozen(lab, hasty):
    proxy = await lab.process([await lab.backend()], workers=2, env=hasty)
    workers = children(proxy.process.pid)

    async def health_is(status):
        return (await proxy.get("/health")).status == status

    proxy.process.send_signal(signal.SIGSTOP)
    await until(lambda: health_is(503))
    proxy.process.send_signal(signal.SIGCONT)
    await until(lambda: health_is(200))
    assert ((await proxy.post()).status, children(proxy.process.pid)) == (200, workers)


async def test_together_the_workers_buffer_no_more_than_the_limit(lab):
    backend, size = await lab.backend(behave=hold), 1 << 20
    proxy = await lab.process([backend], workers=4, max_body_size=size, max_buffer_size=2 * size)
    calls = []
    for sent in range(1, 25):  # Each on a connection of its own, so that they reach every worker.
        calls.append(proxy.begin(chat("a" * (size - 100)), headers={"x-tenant-id": str(sent)}))
        await until(lambda n=sent: len(backend.requests) + sum(c.done() for c in calls) == n)
    assert len(backend.requests) == 2
    for call in calls:
        call.cancel()

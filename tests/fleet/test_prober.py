"""Reads of one backend that overlap, and end in another order than they began."""

import asyncio

import pytest

from tests.support.lab import chat, until


async def two_reads(backend, page, read):
    """Start two reads of the page. Returns each one's task, and its request at the backend."""
    requests, tasks = [], []
    backend.pages[page] = requests.append
    for _ in range(2):
        tasks.append(asyncio.create_task(read()))
        await until(lambda: len(requests) == len(tasks))
    return list(zip(tasks, requests, strict=True))


async def followed_backend(lab):
    backend = await lab.backend()
    backend.metrics = "vllm:generation_tokens_total 1\n"
    proxy = await lab.proxy([backend], health_interval=600)
    (member,) = proxy.core.fleet.members.values()
    await until(lambda: member.stats)
    return backend, proxy, member, proxy.core.fleet.prober


@pytest.mark.parametrize("order", [1, -1], ids=["as sent", "reversed"])
async def test_an_older_scrape_that_ends_last_is_no_restart(lab, order):
    backend, proxy, member, prober = await followed_backend(lab)
    await proxy.where(body := chat("a" * 8000))
    reads = await two_reads(backend, "/metrics", lambda: prober.read_metrics(member, urgent=True))
    for (task, request), tokens in zip(reads[::order], (9, 5), strict=True):
        request.reply(body=b"vllm:generation_tokens_total %d\n" % tokens)
        await task
    await proxy.where(body)
    assert await proxy.metric("backend_predicted_cached_tokens_total") > 0
    assert member.stats.tokens == 9


async def test_an_older_list_of_models_does_not_undo_a_newer_one(lab):
    backend, _, member, prober = await followed_backend(lab)
    reads = await two_reads(backend, "/v1/models", lambda: prober.read_models(member, urgent=True))
    for (task, request), names in zip(reads[::-1], (["m", "tuned"], ["m"]), strict=True):
        request.reply(body={"data": [{"id": name} for name in names]})
        await task
    assert member.backend.models == {"m", "tuned"}


async def test_an_older_report_of_a_pause_does_not_undo_a_newer_one(lab):
    backend, _, member, prober = await followed_backend(lab)
    reads = await two_reads(backend, "/is_paused", lambda: prober.read_pause(member, 30))
    for (task, request), is_paused in zip(reads[::-1], (False, True), strict=True):
        request.reply(body={"is_paused": is_paused})
        await task
    assert not member.is_paused

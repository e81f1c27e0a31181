"""Whom a failed prefill blames, and how its blocks are freed."""

import asyncio

from lbproxy.upstream.pool import Origin
from tests.support.backend import fail
from tests.support.lab import until
from tests.support.pair import long_body


async def test_a_prompt_that_fails_on_every_prefill_backend_ejects_none(lab, pair):
    proxy = await pair.start(lab, prefillers=2)
    for backend in pair.prefillers:
        backend.behave = fail(500)
    for number in range(5):
        await proxy.where(long_body(mark=number))
    assert sum(len(backend.requests) for backend in pair.prefillers) == 10
    assert await proxy.metric("backend_up") == 3


async def test_blocks_are_freed_by_a_decoder_that_takes_any_models_name(lab, pair, monkeypatch):
    proxy, connecting, connect = await pair.start(lab), asyncio.Event(), Origin.connect
    pair.checks_model = False

    async def never_at_first(origin):
        if pair.pinned and origin.name == pair.decoders[0].url and not connecting.is_set():
            connecting.set()
            await asyncio.Future()
        return await connect(origin)

    monkeypatch.setattr(Origin, "connect", never_at_first)
    call = proxy.begin(long_body())
    await connecting.wait()
    call.cancel()
    await until(lambda: not pair.pinned)
    assert (pair.freed, pair.pulled, pair.misread) == (["h0"], [], [])

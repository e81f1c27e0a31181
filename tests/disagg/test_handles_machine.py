"""In whatever order things fail and clients leave, no handle is sent twice and no lease leaks."""

import asyncio
import os
import re
from random import Random

import pytest

from lbproxy.errors import ProxyError
from lbproxy.fleet.health import Health
from lbproxy.proxy.upstream_response import UpstreamResponse
from tests.support.backend import fail
from tests.support.lab import until
from tests.support.pair import APIS, handle_of, long_body

SEEDS = int(os.environ.get("SEEDS", "4"))


async def turns(random, most):
    for _ in range(random.randrange(most)):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_each_handle_is_sent_exactly_once(lab, pair, monkeypatch, seed):
    monkeypatch.setattr("lbproxy.disagg.pinned_blocks.LEASE_SECONDS", 0.5)
    random, arrived, on_end = Random(seed), set(), UpstreamResponse.on_end
    proxy = await pair.start(
        lab, 2, 3, split_threshold=100, max_backend_inflight=seed % 2 * 3, health_interval=60
    )
    fleet, replies, chores = proxy.core.fleet, proxy.relay.handler._open, set()
    pair.decoders[0].stop()  # For good, though the proxy is told otherwise.

    def note_arrival(response):
        on_end(response)
        body = b"".join(piece.raw for piece in response.parser.released)
        arrived.update(re.findall(r'"remote_request_id": "(h\d+)"', body.decode()))

    monkeypatch.setattr(UpstreamResponse, "on_end", note_arrival)

    async def leave(request):
        await turns(random, 9)
        for reply in replies:
            if [reply.headers["x-request-id"]] == request.header("x-request-id"):
                reply.interrupt(ProxyError(499, "left", "The client left."))

    async def act(request, behaviours):
        await turns(random, 4)
        await asyncio.gather(
            leave(request) if random.random() < 0.3 else turns(random, 1),
            behave(request, random.choice(behaviours)),
        )

    async def behave(request, behaviour):
        await turns(random, 3)
        behaviour(request)

    faults = [fail(500), fail(503), fail(400), lambda request: request.drop()]

    def as_prefiller(request):
        chores.add(asyncio.create_task(act(request, [*faults, *[pair.prefill] * 16])))

    def as_decoder(request):
        if request.json.get("model") != "m" or random.random() < 0.6:
            return pair.decode(request)
        pair.receive(request)
        behaviours = [*faults, pair.fail_transfer] if handle_of(request) else faults
        return chores.add(asyncio.create_task(act(request, behaviours)))

    for backends, behaviour in ((pair.prefillers, as_prefiller), (pair.decoders, as_decoder)):
        for backend in backends:
            backend.behave = behaviour

    async def client():
        for _ in range(25):
            member = random.choice(list(fleet.members.values()))
            member.health = Health()
            member.health.probe_answered(0)
            member.drained = member.backend.is_prefiller and random.random() < 0.1
            member.sync()
            api = random.choice(list(APIS))
            body = long_body(api, random.randrange(150), 300, stream=random.random() < 0.5)
            await asyncio.gather(proxy.post(body, APIS[api]), return_exceptions=True)

    await asyncio.gather(*(client() for _ in range(8)))
    await asyncio.gather(*chores)
    await until(lambda: not (replies or any(m.leases for m in fleet.members.values())))

    assert max(pair.received.values()) == 1
    assert not pair.misread
    assert arrived == pair.received.keys()
    assert len(pair.pulled) > 20
    assert pair.freed
    assert not fleet.splitter._prefilling
    for member in fleet.members.values():
        backend = member.backend
        assert (backend.inflight, backend.load, backend.pending, backend.backlog) == (0, 0, 0, 0)
        assert (backend.prefill.decoding, member.legs, member.health.doubts) == (0, 0, set())

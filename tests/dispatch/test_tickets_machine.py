"""Whatever the order of failures, departures and fleet changes, every count returns to 0."""

import asyncio
import contextlib
from random import Random

import pytest

from lbproxy.dispatch.contract import Needs, RequestRecord
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.errors import ProxyError
from lbproxy.fleet.health import STRIKES, Health, State
from lbproxy.scheduler.backend import Standing
from lbproxy.vllm.prompt_hash import describe
from tests.support.lab import chat

ENDINGS = (Outcome.SERVED, Outcome.PASSED, Outcome.LEFT, Outcome.EXHAUSTED)
SENT = (Outcome.DROPPED, Outcome.ERROR, Outcome.UNCLEAR, Outcome.BUSY, Outcome.STALLED, Outcome.CUT)


async def turns(random):
    for _ in range(random.randrange(4)):
        await asyncio.sleep(0)


async def attempts(ticket, needs, random, outcomes):
    while not outcomes or outcomes[-1] not in ENDINGS:
        with await ticket.acquire(needs) as lease:
            await turns(random)
            if random.random() < 0.2:  # A second lease at once, as a split request has.
                with await ticket.acquire(needs):
                    await turns(random)
            lease.outcome = random.choice([*Outcome, *[Outcome.SERVED] * 8])
            if needs.prompt.stream and lease.outcome is Outcome.SERVED:
                lease.first_token()
            outcomes.append(lease.outcome)
            await turns(random)


async def request(core, random, outcomes):
    prompt = describe(chat(str(random.randrange(9)) * 3000, stream=random.random() < 0.5), 256)
    with core.ticket(RequestRecord("-", "other")) as ticket, contextlib.suppress(ProxyError):
        await attempts(ticket, Needs(prompt, uses_engine=True), random, outcomes)


@pytest.mark.parametrize("seed", range(6))
async def test_tickets_leave_nothing_behind(lab, seed):
    random, backends = Random(seed), await lab.backends(4)
    proxy = await lab.proxy(backends, max_backend_inflight=seed % 3 * 2, no_backend_wait=seed % 2)
    fleet, tasks, histories = proxy.core.fleet, [], []
    members = list(fleet.members.values())
    targets = proxy.settings.backends
    for _ in range(600):
        member = random.choice(members)
        match random.randrange(12):
            case 0 if tasks:
                random.choice(tasks[-20:]).cancel()
            case 1:
                fleet.set_drained(member.endpoint.url, random.random() < 0.3)
            case 2 if random.random() < 0.1:
                await fleet.update({"static": random.sample(targets, 3)})
            case 3 | 4:
                member.health.probe_answered(float("inf"))
                member.sync()
            case _:
                histories.append([])
                tasks.append(asyncio.create_task(request(proxy.core, random, histories[-1])))
        await turns(random)
    for task in tasks:
        task.cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [result for result in results if isinstance(result, Exception)]
    assert sum(Outcome.SERVED in outcomes for outcomes in histories) > 5
    assert max(sum(outcome in SENT for outcome in outcomes) for outcomes in histories) <= 3
    assert fleet.scheduler.queue.count == fleet.scheduler.queue.bytes == 0
    for member in {*members, *fleet.members.values()}:
        backend = member.backend
        assert (backend.inflight, backend.load, backend.pending, backend.backlog) == (0, 0, 0, 0)
        assert (backend.prefill.decoding, member.health.doubts) == (0, set())


@pytest.mark.parametrize("seed", range(20))
def test_health_always_has_a_way_back(seed):
    random, health, now = Random(seed), Health(), 0.0
    events = [
        lambda: health.probe_answered(now),
        health.probe_missed,
        lambda: health.refused("no"),
        health.served,
        health.finished,
        lambda: health.cut(random.randrange(5), now),
        lambda: health.doubt(random.randrange(5)),
        lambda: health.settle(random.randrange(5), random.random() < 0.7, now, "why"),
        lambda: health.stalled(now),
        health.generated,
        lambda: health.probe_failed("502"),
        lambda: health.connect_timed_out(now),
        lambda: health.pause_reported(random.random() < 0.3),
        lambda: health.sleep_reported(random.random() < 0.3),
    ]
    for _ in range(300):
        now += random.random()
        random.choice(events)()
        assert health.standing is not Standing.FIT or len(health.doubts) < STRIKES
        assert bool(health.cause) == (health.state not in (State.STARTING, State.UP, State.TRIAL))
    health.sleep_reported(False)
    health.pause_reported(False)
    health.probe_answered(now + 60)
    health.generated()
    health.served()
    assert (health.state, health.standing, health.doubts) == (State.UP, Standing.FIT, set())

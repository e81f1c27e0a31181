"""The real scheduler before simulated engines, whose true size it has to find out."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest

from lbproxy.scheduler.placement.adaptive import Adaptive
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.cache import PrefixCache
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.scenarios import SCENARIOS
from lbproxy.tools.simulate.simulation import Simulation
from lbproxy.tools.simulate.swarm import Session, Step, swarm

CACHE = 100_000
SLOW = EngineSpec(CACHE, slowdown=5)


def session(random, stream):
    start = random.randint(6000, 10_000)
    sizes = range(start, start + 3000, 60)
    steps = [Step(None, 0, start, 30, 0, stream)]
    for number, size in enumerate(sizes[1:]):
        steps.append(Step(number, size, size, random.randint(10, 50), random.random(), stream))
    return Session(0, [step._replace(calls_tool=True) for step in steps])


def play(workload, cluster, given=CACHE, **settings):
    schedulers = []

    def make_scheduler(clock):
        policy = Settings.from_values(settings).policy()
        schedulers.append(Scheduler(policy, Adaptive(), clock))
        return schedulers[-1]

    simulation = Simulation(workload, cluster, make_scheduler, 1)
    caches = [backend.cache for scheduler in schedulers for backend in scheduler.backend_set]
    for each in caches:
        each.resize(given)
    return simulation.run().figures() | {"sizes": [each.tokens for each in caches]}


@cache
def agents(count, spec=SLOW, stream=True, replicas=1, shared=False, **options):
    random = Random(1)
    workload = swarm([session(random, stream) for _ in range(20)], count, 10, 1)
    cluster = Cluster([spec], replicas, shared=shared)
    return play(replace(workload, window=(190, 270)), cluster, **options)


@pytest.mark.parametrize(
    "case",
    [{}, {"stream": False}, {"given": 2 * CACHE}, {"given": None}, {"replicas": 2, "shared": True}],
    ids=str,
)
def test_past_the_cliff_taking_turns_keeps_the_throughput(case):
    off, on = agents(18, max_cache_wait="off"), agents(18, **case)
    assert off["hit_rate"] < 0.2 < 0.8 < on["hit_rate"]
    assert on["tokens_per_second"] > 2.5 * off["tokens_per_second"]
    assert (on["refused"], on["ttft_p50"] < 0.5, on["ttft_max"] < 120) == (0, True, True)
    assert on["sizes"] == pytest.approx([CACHE] * len(on["sizes"]), rel=0.2)


@pytest.mark.parametrize("limit", [{"max_backend_inflight": 4}, {"prefill_budget": 4000}], ids=str)
def test_admission_starts_under_a_limit_that_keeps_the_queue_in_the_proxy(limit):
    off, on = agents(18, max_cache_wait="off"), agents(18, **limit)
    assert (on["hit_rate"] > 0.8, on["refused"]) == (True, 0)
    assert on["tokens_per_second"] > 2 * off["tokens_per_second"]


@pytest.mark.parametrize("replicas", [1, 3])
def test_past_an_offload_tier_its_size_is_found_and_used(replicas):
    spec = replace(SLOW, offload_tokens=3 * CACHE)
    off = agents(45, spec, max_cache_wait="off")
    on = agents(45, spec, replicas=replicas, shared=True)
    assert off["hit_rate"] < 0.2 < 0.7 < on["hit_rate"]
    assert on["sizes"] == pytest.approx([3 * CACHE] * replicas, rel=0.25)


@pytest.mark.parametrize(
    "case",
    [
        {"count": 6},
        {"count": 6, "given": CACHE // 5},
        {"count": 18, "spec": replace(SLOW, offload_tokens=4 * CACHE)},
        {"count": 18, "replicas": 3},
        {"count": 18, "spec": replace(SLOW, slowdown=0.1)},
    ],
    ids=[
        "they fit",
        "the size is understated",
        "offload",
        "replicas that share nothing",
        "prefill is quicker than pauses",
    ],
)
def test_nobody_waits_for_a_cache_where_that_cannot_help(case):
    assert agents(**case) == agents(**case, max_cache_wait="off")


@pytest.mark.parametrize("name", ["unshared", "flood"])
def test_traffic_that_never_returns_does_not_wait_for_a_cache(name):
    workload, cluster = SCENARIOS[name].build(1, 2, 400).scaled(3), Cluster([EngineSpec(CACHE)] * 2)
    assert play(workload, cluster) == play(workload, cluster, max_cache_wait="off")


@pytest.mark.parametrize("name", ["documents", "tenants"])
def test_requests_that_share_a_popular_prefix_are_no_conversation(name):
    workload, cluster = (
        SCENARIOS[name].build(1, 2, 800).scaled(2),
        Cluster([EngineSpec(150_000)] * 2),
    )
    assert play(workload, cluster, 150_000) == play(
        workload, cluster, 150_000, max_cache_wait="off"
    )


def test_admission_gives_up_on_a_backend_that_never_hits(monkeypatch):
    pin = PrefixCache.pin
    monkeypatch.setattr(PrefixCache, "pin", lambda *args: pin(*args) and 0)
    random = Random(1)
    workload = swarm([session(random, True) for _ in range(20)], 8, 10, 1)
    late, cluster = replace(workload, window=(300, 400)), Cluster([SLOW])
    on, off = play(late, cluster), play(late, cluster, max_cache_wait="off")
    assert (on["sizes"], on["ttft_max"] < 1.2 * off["ttft_max"]) == ([CACHE], True)

"""The causes in the metrics and the log line, of a proxy before backends that cache."""

import json
import random
import re

import pytest

from lbproxy.misses.causes import CAUSES
from lbproxy.tools.simulate.cache import PrefixCache
from tests.misses.caching import Caching
from tests.misses.fleet import Habits, agents, words
from tests.support.backend import fail
from tests.support.lab import until
from tests.support.status import ADMIN, end_step, steps_end_on_demand  # noqa: F401


async def causes(proxy, requests, **labels):
    await proxy.reaches("billed_requests_total", requests, **labels)
    told = {c: await proxy.metric("uncached_tokens_total", cause=c, **labels) for c in CAUSES}
    prompt, cached = [
        await proxy.metric(f"{k}_tokens_total", **labels) for k in ("prompt", "cached")
    ]
    assert sum(told.values()) == prompt - cached
    return {cause: tokens / (prompt - cached) for cause, tokens in told.items() if tokens}


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_clock_is_named_though_each_turn_lands_elsewhere_or_is_retried(lab, workers):
    engines = [Caching(), Caching()]
    backends = [await lab.backend(behave=each) for each in (*engines, fail(429))]
    proxy = await lab.process(backends, workers=workers, strategy="round-robin")
    (agent,) = agents(1, 1, Habits(clock=True))
    for _ in range(6):
        await proxy.where(agent.request())

    assert (await causes(proxy, 6))["changed"] > 0.7
    uncached = sum(engine.queried - engine.found for engine in engines)
    assert await proxy.metric("uncached_tokens_total") == uncached
    assert await proxy.metric("changed_tokens_total", part="system") > 0.7 * uncached
    await until(lambda: proxy.log.count(" miss=") == 6)
    assert re.findall(r" miss=(\w+(?: changed_at=\S+)?)", proxy.log) == [
        "new",
        *["changed changed_at=system"] * 5,
    ]
    assert "attempts=2" in proxy.log and "miss_predicted" not in proxy.log


async def test_a_drain_is_moved_and_a_cleared_cache_is_reset(lab):
    engines = {each: await lab.backend(behave=each) for each in (Caching(), Caching())}
    proxy = await lab.proxy(engines.values(), admin_key="key")
    (agent,) = agents(1, 1, Habits())
    home = await proxy.where(agent.request())
    assert await proxy.where(agent.request()) == home
    assert await causes(proxy, 2) == {"new": 1}

    await proxy.post({"backend": home}, "/admin/drain", headers=ADMIN)
    await proxy.where(agent.request())
    assert (await causes(proxy, 3)).keys() == {"new", "moved"}

    for engine, backend in engines.items():
        engine.cache, backend.behave = PrefixCache(10**6), lambda request: request.reply(body={})
    assert (await proxy.post(b"", "/admin/fleet/reset_prefix_cache", headers=ADMIN)).status == 200
    for engine, backend in engines.items():
        backend.behave = engine
    await proxy.where(agent.request())
    assert (await causes(proxy, 4)).keys() == {"new", "moved", "reset"}


async def test_one_tenants_text_says_nothing_of_anothers(lab, tmp_path):
    (tenants := tmp_path / "t").write_text("version = 1\n[tenants.a]\n[tenants.b]\n")
    proxy = await lab.proxy([await lab.backend(behave=Caching())], tenants_file=tenants)
    (agent,) = agents(1, 1, Habits(clock=True))
    for tenant in "aab":
        await proxy.where(agent.request(), headers={"x-tenant-id": tenant})
    assert "changed" in await causes(proxy, 2, tenant="a")
    assert await causes(proxy, 1, tenant="b") == {"new": 1}


async def test_without_cached_tokens_the_backends_counters_show_evictions_as_predicted(lab):
    engine = Caching(tokens=6000, details=False)
    backend = await lab.backend(behave=engine)
    proxy, crowd = await lab.proxy([backend], max_cache_wait=0), agents(1, 1, Habits())
    crowd += agents(2, 1, Habits())
    (member,) = proxy.core.fleet.members.values()
    for _ in range(8):
        for agent in crowd:
            await proxy.where(agent.request())
        await proxy.core.fleet.prober.read_metrics(member, urgent=True)
        await end_step(proxy)
    assert (await causes(proxy, 16))["evicted"] > 0.5
    cached = await proxy.metric("cached_tokens_total")
    assert cached == await proxy.metric("estimated_tokens_total", kind="cached") > 0


async def test_nothing_is_kept_of_requests_that_have_no_tokens_to_explain(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend])
    queued = {"id": "resp_1", "object": "response", "status": "queued", "usage": None}
    body = {"model": "m", "input": words(random.Random(1), 1000), "background": True}
    for backend.behave in (fail(400), fail(500), lambda request: request.reply(body=queued)):
        await proxy.post(body, "/v1/responses")
    await proxy.reaches("requests_total", 3)
    assert not proxy.core.status._recorder._misses._open


def system_first(body):
    return body | {"messages": sorted(body["messages"], key=lambda m: m["role"] != "system")}


@pytest.mark.parametrize(("render", "cause"), [(system_first, "changed"), (dict, "evicted")])
async def test_a_late_system_message_is_blamed_only_where_the_template_moves_it(lab, render, cause):
    engine, rng = Caching(render=render), random.Random(1)
    proxy = await lab.proxy([await lab.backend(behave=engine)])
    messages = [{"role": "system", "content": words(rng, 500)}]
    for turn in range(4):
        if turn == 3:
            engine.cache = PrefixCache(10**6)
        for role, tokens in (("user", 1500), ("system", 20)):
            messages.append({"role": role, "content": words(rng, tokens)})
        await proxy.where({"model": "m", "messages": messages})
        messages.append({"role": "assistant", "content": words(rng, 20)})
    assert (await causes(proxy, 4)).keys() == {"new", cause}


async def test_the_json_line_marks_a_prediction(lab):
    proxy = await lab.process([await lab.backend(behave=Caching(details=False))], log_format="json")
    (agent,) = agents(1, 1, Habits(shuffles=True))
    for _ in range(2):
        await proxy.where(agent.request())
    await until(lambda: proxy.log.count('"miss"') == 2)
    line = json.loads(proxy.log.splitlines()[-1])
    assert (line["miss"], line["changed_at"], line["miss_predicted"]) == ("changed", "tools", True)

"""Admission, and what the index believes, over real sockets."""

import json

import pytest

from lbproxy.fleet.health import State
from lbproxy.vllm.pages import parse_metrics
from tests.scheduler.harness import text
from tests.support.agents import Agents, small_server, turn
from tests.support.backend import answer, fail
from tests.support.lab import chat, until


@pytest.mark.parametrize(("workers", "stream"), [(1, True), (2, False)])
async def test_conversations_take_turns_and_a_drain_sends_those_that_wait(lab, workers, stream):
    async with small_server() as url:
        proxy = await lab.process([url], workers=workers, queue_timeout=0.01)
        agents = Agents([proxy], stream)
        await until(lambda: proxy.metric("route_decisions_total", reason="room"))

        async def why():
            return json.loads((await proxy.post(turn("new"), "/admin/explain")).body)["wait"]

        assert "room" in (await until(why))["why"]
        await until(lambda: proxy.metric("cache_waiting", model="demo"))
        assert await proxy.metric("working_set_ratio", model="demo") > 1
        agents.going_on = False
        proxy.process.terminate()
        await agents.done
    assert set(agents.statuses) == {200}


async def predicted_hits(proxy, body):
    before = await proxy.metric("backend_predicted_cached_tokens_total")
    await proxy.where(body)
    return await proxy.metric("backend_predicted_cached_tokens_total") - before


async def test_prompts_that_are_refused_evict_nothing(lab):
    backend = await lab.backend()
    proxy, body = await lab.proxy([f"{backend.url}?cache_tokens=50000"]), chat(text("kept", 1000))
    await proxy.where(body)
    backend.behave = fail(400)
    for name in range(4):
        assert (await proxy.post(chat(text(name, 40_000)))).status == 400
    backend.behave = answer
    assert await predicted_hits(proxy, body) == 1000
    assert await predicted_hits(proxy, chat(text(0, 40_000))) == 0
    await proxy.where(chat(text("large", 40_000)))
    assert await predicted_hits(proxy, body) == 0


async def test_the_next_turn_goes_to_the_backend_that_served_and_not_to_one_that_refused(lab):
    backends = await lab.backends(2)
    proxy = await lab.proxy(backends)
    for name in range(3):
        body = chat(text(name, 2000))
        first = json.loads((await proxy.post(body, "/admin/explain")).body)["choice"]
        [refusing] = [backend for backend in backends if backend.url == first]
        refusing.behave = fail(503)
        served = await proxy.where(body)
        refusing.behave = answer
        body["messages"] += [{"role": "assistant", "content": "So."}, *chat()["messages"]]
        assert await proxy.where(body) == served != first


@pytest.mark.parametrize(
    ("before", "after", "hits"),
    [
        ("process_start_time_seconds 1000\n", "process_start_time_seconds 1000\n", 1000),
        ("process_start_time_seconds 1000\n", "process_start_time_seconds 2000\n", 0),
        ("", "", 0),
    ],
)
async def test_an_outage_voids_a_cache_unless_metrics_show_no_restart(lab, before, after, hits):
    backend = await lab.backend()
    backend.metrics = before
    proxy, body = await lab.proxy([backend]), chat(text("kept", 1000))
    member = proxy.core.fleet.by_name[backend.url]
    await until(lambda: member.stats)
    await proxy.where(body)
    backend.stop()
    await until(lambda: member.probes_while_down > 1)
    backend.metrics = after
    await backend.start()
    await until(lambda: member.health.state is State.UP)
    assert await predicted_hits(proxy, body) == hits


async def test_one_failed_probe_voids_nothing(lab):
    backend = await lab.backend()
    proxy, body = await lab.proxy([backend]), chat(text("kept", 1000))
    await proxy.where(body)
    backend.pages["/health"] = lambda request: (backend.pages.clear(), request.reply(503))
    await until(lambda: not backend.pages)
    reads = len(backend.reads)
    await until(lambda: len(backend.reads) > reads + 6)
    assert await predicted_hits(proxy, body) == 1000


def engines(*labels):
    line = 'vllm:cache_config_info{block_size="1",engine="%d",num_gpu_blocks="%d000"} 1\n'
    return "".join(line % (label, label) for label in labels)


async def test_rank_n_is_the_nth_label_and_ranks_past_the_last_get_nothing(lab, caplog):
    backend = await lab.backend()
    backend.metrics = engines(10, 9)
    proxy = await lab.proxy([f"{backend.url}?ranks=4"], strategy="round-robin")
    ranks = [proxy.core.fleet.by_name[f"{backend.url}#{rank}"] for rank in range(2)]
    assert {await proxy.where() for _ in range(8)} == {member.name for member in ranks}
    await until(lambda: ranks[0].stats)
    assert [member.backend.cache.tokens for member in ranks] == [9000, 10_000]
    assert caplog.text.count("it has 2 engines, not 4") == 1


async def test_engines_without_ranks_get_a_warning(lab, caplog):
    backend = await lab.backend()
    backend.metrics = engines(0, 1)
    await lab.proxy([backend])
    await until(lambda: "Give it ?ranks=2." in caplog.text)


def test_an_offload_tier_gives_its_size_and_its_hits_count():
    def page(queries, hits, external, size):
        return parse_metrics(
            f"{engines(5)}"
            f'vllm:kv_offload_config_info{{cpu_kv_cache_size_tokens="{size}",engine="5"}} 1.0\n'
            f'vllm:prefix_cache_queries_total{{engine="5"}} {queries}\n'
            f'vllm:prefix_cache_hits_total{{engine="5"}} {hits}\n'
            f'vllm:external_prefix_cache_hits_total{{engine="5"}} {external}\n'.encode()
        )

    earlier, later = page(100, 10, 5, None), page(1100, 110, 805, 20_000)
    assert (earlier.capacity, later.capacity) == (5000, 20_000)
    assert later.reading_since(earlier)[:2] == (1000, 900)
    assert later.reading_since(earlier).offloaded == later.external_hits - earlier.external_hits > 0

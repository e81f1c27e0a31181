import asyncio
import json

from lbproxy.vllm.pages import EngineStats, parse_metrics
from tests.support.backend import FIXTURES, fail
from tests.support.lab import chat, until

CARDS = json.loads((FIXTURES / "models_lora.json").read_text())["data"]


async def test_a_request_goes_only_where_its_model_is_also_one_added_at_run_time(lab):
    plain, adapted = await lab.backend(models=CARDS[:1]), await lab.backend(models=CARDS)
    proxy = await lab.proxy([plain, adapted], strategy="round-robin", health_interval=600)

    async def places(model):
        return {await proxy.where(chat(model=model)) for _ in range(4)}

    assert await places("smol") == {plain.url, adapted.url}
    assert await places("my-lora") == {adapted.url}
    plain.models.append("org/new")
    assert await places("org/new") == {plain.url}
    listed = json.loads((await proxy.get("/v1/models")).body)["data"]
    assert listed == [CARDS[1], {"id": "org/new", "object": "model"}, CARDS[0]]
    for path in ("/v1/models/org/new", "/v1/models/org%2Fnew"):
        assert json.loads((await proxy.get(path)).body)["id"] == "org/new"
    assert (await proxy.get("/v1/models/nope")).status == 404


async def test_unknown_models_are_404_and_cause_few_reads(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], health_interval=600)
    responses = await asyncio.gather(*(proxy.post(chat(model=f"x{n}")) for n in range(100)))
    assert {(r.status, json.loads(r.body)["error"]["param"]) for r in responses} == {(404, "model")}
    assert backend.requests == []
    assert sum(read.target == "/v1/models" for read in backend.reads) < 10


async def test_a_model_is_503_while_its_backends_are_down_or_some_list_is_unread(lab):
    other, only, unread = [await lab.backend(models=[n], started=n != "u") for n in "mnu"]
    proxy = await lab.proxy([other, only, unread])
    only.stop()
    assert [(await proxy.post(chat(model=name))).status for name in "mnu"] == [200, 503, 503]
    assert len(other.requests) == 1


async def test_a_failed_read_keeps_the_last_list(lab):
    other, backend = await lab.backend(), await lab.backend(models=["n"])
    proxy = await lab.proxy([other, backend])
    backend.pages["/v1/models"] = fail(500)
    await until(lambda: proxy.core.fleet.by_name[backend.url].models_status == 500)
    assert await proxy.where(chat(model="n")) == backend.url


async def test_a_request_without_a_model_needs_a_fleet_with_one_base_model(lab):
    alias = CARDS[0] | {"id": "alias"}
    backends = [await lab.backend(models=models) for models in (CARDS, [CARDS[0], alias], ["big"])]
    body = {"prompt": "Hi"}
    assert (await (await lab.proxy(backends[:2])).post(body)).status == 200
    refused = await (await lab.proxy(backends)).post(body)
    assert (refused.status, b"alias, big, smol." in refused.body) == (400, True)


async def test_each_data_parallel_rank_is_a_backend(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([f"{backend.url}?ranks=3"], strategy="round-robin")
    places = {await proxy.where(headers={"X-data-parallel-rank": "9"}) for _ in range(3)}
    assert places == {f"{backend.url}#{rank}" for rank in range(3)}
    assert sorted(r.header("x-data-parallel-rank") for r in backend.requests) == [
        ["0"],
        ["1"],
        ["2"],
    ]


def test_a_real_metrics_page_is_read():
    assert parse_metrics((FIXTURES / "metrics.txt").read_bytes()) == EngineStats(
        started_at=1798177331.31,
        engines=1,
        external_hits=0,
        running=2,
        waiting=4,
        cache_tokens=23_296,
        block_tokens=32,
        prefix_caching=True,
        tokens=7969 + 262,
        cache_queries=7969,
        cache_hits=1760,
        prefill_seconds=37.60904588999961,
        prefill_tokens=5953,
        pulled_tokens=0,
    )


def test_a_counter_that_also_has_its_deprecated_name_counts_once():
    page = b"vllm:gpu_prefix_cache_hits_total 32\nvllm:prefix_cache_hits_total 32\n"
    assert parse_metrics(page).cache_hits == 32


def test_metrics_are_summed_over_engines_or_taken_for_one_rank():
    page = b"".join(
        b'vllm:cache_config_info{block_size="16",engine="%d",num_gpu_blocks="%b"} 1\n' % pair
        for pair in enumerate((b"10", b"20", b"None"))
    )
    assert [parse_metrics(page, rank).cache_tokens for rank in (None, 1, 2)] == [480, 320, None]
    assert parse_metrics(b"<html>\nvllm:prompt_tokens_total NaN\n") == EngineStats()

"""The metrics page: its own port, bad files, and very many tenants."""

import asyncio
import re
import socket
from itertools import pairwise

import pytest

from lbproxy.observe.slices import CHUNK_BYTES, SLICE_SIZE
from lbproxy.serve import serve
from lbproxy.settings import Settings, SettingsError
from tests.support.lab import Proxy, chat, until

KEY = {"Authorization": "Bearer secret"}
USAGE = {"usage": {"prompt_tokens": 3, "completion_tokens": 1}}


@pytest.mark.parametrize("workers", [1, 2])
async def test_the_metrics_port_needs_no_key_and_serves_nothing_else(lab, workers):
    backend = await lab.backend(behave=lambda request: request.reply(body=USAGE))
    proxy = await lab.process([backend], api_keys="chat:secret", metrics_port=0, workers=workers)
    port = re.search(r"Metrics are on port (\d+)", proxy.log)[1]
    scraped = Proxy(f"http://127.0.0.1:{port}", lab.http)
    assert (await proxy.post(headers=KEY)).status == 200
    await scraped.reaches("prompt_tokens_total", 3, tenant="chat")
    assert (await scraped.post(headers=KEY)).status == 404
    assert (await scraped.get("/admin/status")).status == 404


async def test_a_metrics_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = Settings.from_values({"port": 0, "metrics_port": taken.getsockname()[1]})
        with pytest.raises(SettingsError, match="LBPROXY_METRICS_PORT: cannot listen"):
            await serve(settings)
    with pytest.raises(SettingsError, match="METRICS_PORT: must differ"):
        Settings.from_values({"metrics_port": 8080})


async def test_a_bad_file_shows_until_it_is_mended(lab, tmp_path):
    (tenants := tmp_path / "t").write_text(good := "version = 1\n[tenants.chat]\nweight = 2")
    proxy = await lab.proxy([await lab.backend()], tenants_file=tenants)
    (sample,) = [each for each in await proxy.samples() if each.name == "lbproxy_reload_failed"]
    assert (sample.labels, sample.value) == ({"file": "tenants_file"}, 0)
    for text, failed in (("version = 1\n[tenants", 1), (good, 0)):
        tenants.write_text(text)
        await proxy.reaches("reload_failed", failed)


async def test_a_models_name_stays_one_label(lab):
    name = 'a\\n"} 1\nlbproxy_forged{x="é'
    backend = await lab.backend(models=[name], behave=lambda request: request.reply(body=USAGE))
    proxy = await lab.proxy([backend])
    await proxy.post(chat(model=name))
    await until(lambda: proxy.metric("prompt_tokens_total", model=name))


async def test_a_scrape_of_many_tenants_lets_streams_flow_between_slices(lab):
    proxy = await lab.proxy([await lab.backend()])
    formatted, seen_by_a_stream = [], []

    class Name(str):
        def translate(self, table):
            formatted.append(self)
            return super().translate(table)

    for number in range(10 * SLICE_SIZE):
        proxy.core.status._recorder.bills.to_change(("m", Name(number))).prompt = number
    scrape = asyncio.create_task(proxy.core.metrics.page())
    while not scrape.done():
        seen_by_a_stream.append(len(formatted))
        await asyncio.sleep(0)
    assert max(later - earlier for earlier, later in pairwise(seen_by_a_stream)) == SLICE_SIZE
    assert b'lbproxy_prompt_tokens_total{model="m",tenant="99"} 99.0\n' in scrape.result()


async def test_a_page_of_several_chunks_arrives_whole(lab):
    proxy = await lab.proxy([await lab.backend()])
    for number in range(2000):
        proxy.core.status._recorder.bills.to_change(("m" * 100, str(number))).prompt = 1
    page = (await proxy.get("/metrics")).body
    assert len(page) > 2 * CHUNK_BYTES and page.count(b"\nlbproxy_prompt_tokens_total{") == 2000

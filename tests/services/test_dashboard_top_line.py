"""The top line says what clients are getting now, open requests included. In Chromium."""

import asyncio
import re
import signal
import time

import pytest
from playwright.async_api import expect

from lbproxy.misses.causes import CAUSES
from tests.misses.caching import Caching
from tests.misses.fleet import Habits, agents
from tests.services.browser import look, next_update, open_dashboard, row
from tests.support.backend import TOKEN, answer, fail, hold
from tests.support.lab import chat, until
from tests.support.status import end_step, status_of, steps_end_on_demand  # noqa: F401

pytestmark = [pytest.mark.services, pytest.mark.timeout(240)]


async def expect_top_line(page, tone, text):
    await expect(page.get_by_role("status")).to_have_text(text)
    await expect(page.locator("header")).to_have_class(tone)


@pytest.mark.parametrize("workers", [1, 2])
async def test_streams_that_flow_are_service_though_none_has_ended(lab, page, workers):
    backend = await lab.backend(behave=fail(500))
    proxy = await lab.process([backend], workers=workers)
    await proxy.post()
    await open_dashboard(page, proxy)
    await expect_top_line(page, "bad", "Every request is failing")

    async def flow(requests):
        while True:
            for request in requests:
                request.chunks(TOKEN)
            await asyncio.sleep(0.1)

    backend.behave = lambda request: request.open_stream(TOKEN)
    streams = [await proxy.open(chat(stream=True)) for _ in range(3)]
    flowing = asyncio.create_task(flow(backend.requests[-3:]))
    await expect_top_line(page, "good", "Clients are being served")
    assert (await status_of(proxy))["outcomes"]["lately"] == {
        **dict.fromkeys(("served", "failed", "refused", "left"), 0),
        "streaming": 3,
    }
    flowing.cancel()
    for stream in streams:
        stream.close()


@pytest.mark.parametrize("streams", [True, False])
async def test_a_fleet_that_hangs_is_red_with_how_many_wait(lab, page, streams):
    backends = await lab.backends(2)
    for backend in backends:
        backend.metrics = "vllm:generation_tokens_total 7\n"
    proxy = await lab.process(backends, health_interval=2)
    await proxy.where(chat(stream=True))
    await open_dashboard(page, proxy)
    await expect_top_line(page, "good", "Clients are being served")
    for backend in backends:
        backend.behave = hold
    calls, began = [proxy.begin(chat(str(n), stream=streams)) for n in range(5)], time.monotonic()
    waiting = re.compile(r"No token for \d+ s; 5 requests waiting for a first token$")
    await expect_top_line(page, "bad", waiting)
    print(f"Red after {time.monotonic() - began:.1f} s")
    await expect(page.locator("#findings")).to_contain_text("hanging")
    await look(page, "hang")
    for request in (each for backend in backends for each in backend.requests):
        if request.json["messages"][0]["content"].isdigit():
            answer(request)
    await asyncio.gather(*calls)
    await expect_top_line(page, "good", "Clients are being served")


async def test_long_calls_are_no_hang_while_the_engine_counts_tokens(lab, page, monkeypatch):
    monkeypatch.setattr("lbproxy.admin.status.liveness.HANG_SECONDS", 4)
    backend, counted = await lab.backend(behave=hold), iter(range(10**9))
    backend.pages["/metrics"] = lambda request: request.reply(
        body=b"vllm:generation_tokens_total %d\n" % next(counted)
    )
    proxy = await lab.proxy([backend])
    call = proxy.begin()
    await open_dashboard(page, proxy)
    for _ in range(4):
        await next_update(page)
    await expect_top_line(page, "idle", "1 request open, none answered lately")
    call.cancel()


@pytest.mark.parametrize("details", [True, False])
async def test_caches_that_thrash_are_named(lab, page, details):
    backend = await lab.backend(behave=Caching(tokens=6000, details=details))
    proxy = await lab.proxy([backend], max_cache_wait=0)
    (member,) = proxy.core.fleet.members.values()

    async def play(crowd):
        for _ in range(5):
            for agent in crowd:
                await proxy.where(agent.request())
            await proxy.core.fleet.prober.read_metrics(member, urgent=True)
            await end_step(proxy)

    await play(agents(0, 1, Habits(trims=True)))
    await open_dashboard(page, proxy)
    await expect_top_line(page, "good", "Clients are being served")
    await play([agents(seed, 1, Habits())[0] for seed in (1, 2, 3)])
    await expect_top_line(page, "warn", "Clients are being served; the caches are thrashing")
    await expect(page.locator("#findings")).to_contain_text(f"{backend.url} are thrashing")
    await expect(page.locator("#prefill p")).to_contain_text("the caches drop conversations")
    assert ("(Predicted.)" in await page.locator("#prefill p").inner_text()) != details


@pytest.mark.parametrize("width", [390, 1280])
async def test_the_largest_cause_of_prefill_is_named_with_its_cure(lab, page, tmp_path, width):
    habits = {"support": Habits(clock=True), "search": Habits(shuffles=True), "coding": Habits()}
    (tenants := tmp_path / "t").write_text(
        "version = 1\n" + "".join(f"[tenants.{name}]\n" for name in habits)
    )
    proxy = await lab.proxy([await lab.backend(behave=Caching())], tenants_file=tenants)
    for seed, (tenant, habit) in enumerate(habits.items()):
        (agent,) = agents(seed, 1, habit)
        for _ in range(12 - 3 * seed):
            await proxy.where(agent.request(), headers={"x-tenant-id": tenant})
    await end_step(proxy)
    await page.set_viewport_size({"width": width, "height": 844})
    await open_dashboard(page, proxy)

    tokens = [
        await proxy.metric("uncached_tokens_total", tenant="support", cause=c) for c in CAUSES
    ]
    await expect(page.locator("#prefill p")).to_have_text(
        f"Tenant support: {tokens[1] / sum(tokens):.0%} of prefill is repeated because the system "
        "text changes on every turn. Move what varies, such as a clock, into the last message."
    )
    await expect(page.locator("#prefill tbody tr")).to_contain_text(
        ["system text", "the tools or their order", "100% newNone."]
    )
    await look(page, f"prefill-{width}")


@pytest.mark.parametrize("guards_its_models", [True, False])
async def test_backends_that_refuse_the_proxys_key_are_not_the_callers_fault(
    lab, page, guards_its_models
):
    backends = await lab.backends(2, behave=fail(401))
    for backend in backends:
        backend.key = "right" if guards_its_models else None
    proxy = await lab.proxy(backends, backend_api_key="wrong", admin_key="key")
    for _ in range(3):
        await proxy.post()
    await open_dashboard(page, proxy)
    await expect_top_line(
        page, "bad", "Every backend refuses the proxy's key, LBPROXY_BACKEND_API_KEY"
    )
    await expect(row(page, backends[0])).to_contain_text("refusing the key")
    await expect(page.get_by_role("region", name="Failed")).to_contain_text("3 of 3")
    await look(page, "backend-key")


async def test_a_backend_that_has_restarted_is_up_at_once(lab, page):
    backend, other = await lab.backend(behave=hold), await lab.backend()
    proxy = await lab.proxy([backend, other], strategy="least-load")
    calls = []
    while len(backend.requests) < 2:
        other.behave = hold
        calls.append(proxy.begin())
        await lab.arrival()
    other.behave = answer
    backend.stop()
    await open_dashboard(page, proxy)
    state = row(page, backend).locator("td").nth(1)
    await expect(state).to_contain_text("down")
    await expect(state).to_contain_text("failed attempts")
    await backend.start()
    await proxy.reaches("backend_up", 2)
    await next_update(page)
    assert await state.inner_text() == "up"
    await expect_top_line(page, "good", "Clients are being served")
    for call in calls:
        call.cancel()


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_shutdown_shows_with_what_is_still_open(lab, page, workers):
    backend = await lab.backend(behave=hold)
    proxy = await lab.process([backend], workers=workers)
    calls = [proxy.begin() for _ in range(2)]
    requests = [await lab.arrival() for _ in calls]
    await open_dashboard(page, proxy)
    proxy.process.send_signal(signal.SIGINT)
    await expect_top_line(page, "warn", "The proxy is shutting down; 2 requests still open")
    await expect(page.locator("#findings")).to_contain_text("still open in 5 min end with an error")
    requests[0].reply()
    await expect_top_line(page, "warn", "The proxy is shutting down; 1 request still open")
    requests[1].reply()
    await expect_top_line(page, "bad", "Not updating: the proxy has shut down")
    await asyncio.gather(*calls)


async def test_a_canary_without_a_backend_shows(lab, page, tmp_path):
    (models := tmp_path / "m").write_text("version = 1\n[aliases]\nprod = { m = 3, next = 1 }")
    proxy = await lab.proxy([await lab.backend()], models_file=models)
    await open_dashboard(page, proxy)
    await expect_top_line(page, "warn", "No traffic; an alias's target has no backend")
    await expect(page.locator("#findings")).to_contain_text(
        "No backend serves next, which is meant to get 25% of the alias prod."
    )
    statuses = [(await proxy.post(chat(str(n), model="prod"))).status for n in range(20)]
    failed = 20 - statuses.count(200)
    await expect(page.locator("#aliases tr", has_text="next").locator("td")).to_contain_text(
        ["no backend", f"{failed} of 20", "100%"]
    )
    await expect_top_line(page, "bad", f"{5 * failed}% of requests are failing")


async def test_a_flood_of_429s_does_not_dilute_the_failures(lab, page, tmp_path):
    (tenants := tmp_path / "t").write_text("version = 1\n[tenants.batch]\nrequests_per_minute = 1")
    good, bad = await lab.backend(), await lab.backend(models=["n"], behave=fail(500))
    proxy = await lab.proxy([good, bad], tenants_file=tenants)
    await asyncio.gather(*(proxy.post(headers={"x-tenant-id": "batch"}) for _ in range(101)))
    await proxy.post(chat(model="n"))
    await open_dashboard(page, proxy)
    await expect_top_line(page, "bad", "50% of requests are failing")
    await expect(page.get_by_role("region", name="Failed")).to_contain_text("50%1 of 2")
    await expect(page.locator("#findings")).to_contain_text("At a limit: batch. 100 requests")


async def test_a_bad_file_and_a_misspelt_tenant_each_get_a_line(lab, page, tmp_path):
    (tenants := tmp_path / "t").write_text("version = 1\n[tenants.suport]\nweight = 2")
    proxy = await lab.proxy(
        [await lab.backend()], tenants_file=tenants, api_keys="support:secret", admin_key="key"
    )
    await open_dashboard(page, proxy)
    await expect(page.locator("#findings")).to_contain_text(
        re.compile("Check the settings.*suport")
    )
    tenants.write_text("version = 1\n[tenants")
    await expect_top_line(page, "warn", "No traffic; a settings file is bad")
    await expect(page.locator("#findings")).to_contain_text("LBPROXY_TENANTS_FILE failed to reload")
    tenants.write_text("version = 1\n[tenants.support]\nweight = 2")
    await expect(page.locator("#findings")).to_be_hidden()


async def test_traffic_that_it_did_not_send_is_named_here_and_in_the_log(lab, page):
    backend = await lab.backend()
    backend.metrics = (
        "vllm:prefix_cache_queries_total 0\nvllm:prefix_cache_hits_total 0\n"
        "vllm:num_requests_running 40\n"
    )
    proxy = await lab.process([backend])
    await open_dashboard(page, proxy)
    await expect(page.locator("#findings")).to_contain_text(
        f"Requests that this replica did not send are on {backend.url}"
    )
    await until(lambda: "has requests that this replica did not send" in proxy.log)
    backend.metrics = backend.metrics.replace("40", "0")
    await expect(page.locator("#findings")).to_be_hidden()

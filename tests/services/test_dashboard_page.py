"""The dashboard in headless Chromium."""

import asyncio
import itertools
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from tests.services.browser import look, open_dashboard, row
from tests.support.backend import TOKEN, fail, hold
from tests.support.lab import chat
from tests.support.pair import Pair, long_body
from tests.support.status import ADMIN, end_step, steps_end_on_demand  # noqa: F401

pytestmark = pytest.mark.services

MARKUP = '<img src=x onerror="window.ran=1">'


async def test_shows_states_load_history_and_reasons(lab, page):
    up, down = await lab.backend(), await lab.backend(started=False)
    proxy = await lab.proxy([up, down], strategy="prefix-hash", min_load_threshold=5)
    for _ in range(10):
        await proxy.where(chat("A long document. " * 500, stream=True))
    await end_step(proxy)
    up.behave = hold
    held = proxy.begin()
    request = await lab.arrival()
    await page.goto(f"{proxy.url}/admin")

    await expect(page.locator("#tiles")).to_contain_text("1 of 2")
    cells = await row(page, up).locator("td").all_inner_texts()
    assert [cell.strip() for cell in cells[1:4]] == ["up", "1 / 5", "2.0"]
    assert cells[4].startswith("≈") and 80 <= int(cells[4].strip("≈%\n")) <= 90
    assert cells[6].strip().endswith("ms")
    await expect(row(page, down)).to_contain_text("down")
    await expect(page.locator("#reasons")).to_contain_text("11 placements")
    await expect(page.locator("#ring path")).to_have_count(2)
    await row(page, up).hover()
    await expect(page.locator("#ring")).to_contain_text("of the keys")
    request.reply()
    held.cancel()


async def test_a_long_stream_shows_its_ttft_before_it_ends(lab, page):
    proxy = await lab.proxy([await lab.backend(behave=lambda request: request.open_stream(TOKEN))])
    response = await proxy.open(chat(stream=True))
    await end_step(proxy)
    await open_dashboard(page, proxy)
    await expect(page.get_by_role("region", name="Mean TTFT")).to_contain_text("ms")
    await expect(page.get_by_role("status")).to_have_text("Clients are being served")
    response.close()
    await expect(page.get_by_role("region", name="Mean TTFT")).to_contain_text("typed turns: ")


async def test_explains_text_and_json_without_calling_a_backend(lab, page):
    backends = await lab.backends(3)
    proxy = await lab.proxy(backends)
    text = "A long document. " * 500
    holder = await proxy.where(chat(text))
    await page.goto(f"{proxy.url}/admin/")
    for pasted, answer in [
        (text, f"It would go to {holder} (cache)"),
        ('{model: "demo", messages: [', "key must be a string at line 1 column 2"),
        ('{"model": "m",}', "trailing comma at line 1 column 15"),
        (json.dumps(chat(text)), f"It would go to {holder} (cache)"),
        (json.dumps(chat(model="absent")), "refused with 404: The model `absent` does not exist."),
    ]:
        await page.get_by_role("textbox", name="Prompt").fill(pasted)
        await page.get_by_role("button", name="Explain").click()
        await expect(page.locator("#explanation")).to_contain_text(answer)
    assert sum(len(backend.requests) for backend in backends) == 1


async def test_explains_every_candidate_on_request(lab, page):
    proxy = await lab.proxy([f"{(await lab.backend()).url}?ranks=93"], health_interval=60)
    await open_dashboard(page, proxy)
    await page.get_by_role("textbox", name="Prompt").fill("Hello")
    await page.get_by_role("button", name="Explain").click()
    await expect(page.locator("#explanation tbody tr")).to_have_count(8)
    await page.get_by_role("button", name="Show all 93 candidates").click()
    await expect(page.locator("#explanation tbody tr")).to_have_count(93)


async def test_a_cap_is_shown_with_one_row_for_a_tenant_and_in_the_explanation(lab, page):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], max_backend_inflight=1)
    calls = [proxy.begin()]
    await lab.arrival()
    calls += [proxy.begin(chat(priority=priority)) for priority in (1, 2, 3)]
    await proxy.reaches("queue_depth", 3)
    await open_dashboard(page, proxy)

    why = "backends are at their cap (MAX_BACKEND_INFLIGHT=1)"
    await expect(page.locator("#lanes td")).to_contain_text(
        ["default", "m", "3", "s", "3, up to", "1 to 3", why]
    )
    await expect(page.locator("#lanes tbody tr")).to_have_count(1)
    await expect(row(page, backend)).to_contain_text("at its cap of 1")
    await page.get_by_role("textbox", name="Prompt").fill("Hello")
    await page.get_by_role("button", name="Explain").click()
    await expect(page.locator("#explanation")).to_contain_text(f"wait, for up to 60 s: {why}")
    await expect(page.get_by_role("status")).to_contain_text("3 requests waiting")
    await look(page, "cap")
    for call in calls:
        call.cancel()


async def test_a_draining_backend_sorts_by_its_load(lab, page):
    first, second = sorted(await lab.backends(2, behave=hold), key=lambda each: each.port)
    proxy = await lab.proxy([f"{first.url}?model=a", f"{second.url}?model=b"], admin_key="key")
    calls = [proxy.begin(chat(model=model)) for model in "abbb"]
    await proxy.reaches("backend_inflight", 4)
    await proxy.post({"backend": second.url}, "/admin/drain", headers=ADMIN)
    await open_dashboard(page, proxy)
    rows = page.locator("#backends tr")
    await expect(rows).to_contain_text([first.url, second.url])
    await page.get_by_role("button", name="Load / bound").click()
    await expect(rows).to_contain_text([second.url, first.url])
    await expect(rows.first).to_contain_text("draining3 requests to finish")
    for call in calls:
        call.cancel()


async def test_tenants_and_aliases_appear_only_where_they_are_in_use(lab, page, tmp_path):
    stable, canary = await lab.backend(), await lab.backend(models=["n"], behave=fail(500))
    await open_dashboard(page, await lab.proxy([stable]))
    for unused in ("#tenants", "#aliases", "#splits", "#demo", "#lanes", "#errors", "#findings"):
        await expect(page.locator(unused)).to_be_hidden()

    (tenants := tmp_path / "t").write_text(
        "version = 1\n[tenants.batch]\nrequests_per_minute = 2\n"
        "[tenants.chat]\ntokens_per_minute = 50_000"
    )
    (models := tmp_path / "m").write_text("version = 1\n[aliases]\nprod = { m = 3, n = 1 }")
    proxy = await lab.proxy([stable, canary], tenants_file=tenants, models_file=models)
    for number in range(40):
        body = chat(f"{number}" * 500, model="prod", stream=True)
        await proxy.post(body, headers={"x-tenant-id": "chat"})
    for _ in range(5):
        await proxy.post(headers={"x-tenant-id": "batch"})
    await open_dashboard(page, proxy)
    batch = page.locator("#tenants tr", has_text="batch").locator("td")
    await expect(batch).to_contain_text(["batch", "left of 2 a minute", "no limit", "3"])
    await expect(page.locator("#findings")).to_contain_text("At a limit: batch. 3 requests refused")
    target = page.locator("#aliases tr", has_text="prod → n").locator("td")
    await expect(target).to_contain_text([f"{len(canary.requests)} of 40; meant for 25%", "100%"])
    await look(page, "terms")


async def test_a_split_fleet_shows_its_pools_and_why_prompts_were_not_split(lab, page):
    pair = Pair()
    prefill, decode = await lab.backend(behave=pair.prefill), await lab.backend(behave=pair.decode)
    proxy = await lab.proxy([f"{prefill.url}?role=prefill", decode], admin_key="key")
    for body in (long_body(mark="a"), long_body(mark="b"), chat()):
        await proxy.where(body)
    prefill.behave = fail(500)
    await proxy.where(long_body(mark="c"))
    await end_step(proxy)
    await open_dashboard(page, proxy)

    await expect(page.locator("#splits")).to_contain_text("computed the prompt50%")
    await expect(page.locator("#splits")).to_contain_text("the prefill leg failed25%")
    await expect(page.locator("#findings")).to_contain_text("Splits failed")
    await expect(page.get_by_role("region", name="Requests/s")).to_contain_text("0.8")
    await expect(row(page, prefill).locator(".tag")).to_have_text("prefill")
    await expect(row(page, prefill)).to_contain_text("failed attempts: error")
    await expect(page.locator("#caches h3")).to_have_count(2)
    await page.get_by_role("textbox", name="Prompt").fill(json.dumps(long_body(mark="d")))
    await page.get_by_role("button", name="Explain").click()
    await expect(page.locator("#explanation")).to_contain_text("A prefill backend would compute")
    await look(page, "split")
    await row(page, decode).get_by_role("button").click()
    await expect(page.get_by_role("dialog")).to_contain_text("the last decode backend")


async def test_a_paused_fleet_is_no_outage(lab, page):
    proxy = await lab.proxy(await lab.backends(2), admin_key="key")
    assert (await proxy.post(b"", "/admin/fleet/pause", headers=ADMIN)).status == 200
    call = proxy.begin()
    await open_dashboard(page, proxy)
    await expect(page.get_by_role("status")).to_have_text("The fleet is paused; 1 request waiting")
    await expect(page.locator("#lanes")).to_contain_text("the fleet is paused")
    await expect(page.locator(".bad:visible")).to_have_count(0)
    await page.get_by_role("textbox", name="Prompt").fill("Hello")
    await page.get_by_role("button", name="Explain").click()
    await expect(page.locator("#explanation")).to_contain_text("It would wait: the fleet is paused")
    await look(page, "paused")
    await proxy.post(b"", "/admin/fleet/resume", headers=ADMIN)
    assert (await call).status == 200
    await expect(page.get_by_role("status")).to_have_text("Clients are being served")


async def test_names_from_backends_and_clients_stay_text(lab, page):
    backend = await lab.backend(models=[MARKUP], behave=hold)
    proxy = await lab.proxy([backend], max_backend_inflight=1)
    headers = {"x-tenant-id": f"<b>{MARKUP}"}
    await proxy.post(chat(model=f"<i>{MARKUP}"), headers=headers)
    calls = [proxy.begin(chat(model=MARKUP), headers=headers) for _ in range(3)]
    await proxy.reaches("queue_depth", 2)
    proxy.core.status.events.add("warning", MARKUP)
    await open_dashboard(page, proxy)

    await expect(page.locator("#lanes td")).to_contain_text([f"<b>{MARKUP}", MARKUP, "2"])
    await expect(page.locator("#errors td")).to_contain_text([f"<i>{MARKUP}", f"<b>{MARKUP}"])
    for place in (row(page, backend), page.locator("#caches"), page.locator("#events")):
        await expect(place).to_contain_text(MARKUP)
    await expect(page.locator("#model option")).to_have_text([MARKUP])
    assert await page.locator("img").count() == 0
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


@pytest.mark.parametrize("width", [390, 800, 1280])
async def test_names_states_and_buttons_are_whole_and_apart_at_any_width(lab, page, width):
    models = [f"an-organisation/{'a-very-long-name-' * 3}{n}-instruct-fp8-dynamic" for n in "12"]
    backends = [await lab.backend(models=[model]) for model in models]
    backends[1].behave = fail(500)
    proxy = await lab.proxy(backends, admin_key="key")
    for model in models * 4:
        await proxy.post(chat("A long document. " * 500, model=model, stream=True))
        await end_step(proxy)
    await page.set_viewport_size({"width": width, "height": 844})
    await open_dashboard(page, proxy)
    await look(page, f"width-{width}")

    for backend, model in zip(backends, models, strict=True):
        await expect(row(page, backend)).to_contain_text(model)
        boxes = []
        for cell in await row(page, backend).locator("td").all():
            assert await cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth + 1")
            boxes.append(box := await cell.bounding_box())
            assert 0 <= box["x"] < box["x"] + box["width"] <= width
        assert not any(overlap(*pair) for pair in itertools.combinations(boxes, 2))
    await row(page, backends[0]).get_by_role("button", name="Drain").click()
    await look(page, f"width-{width}-confirm", whole=False)
    await page.get_by_role("button", name="Drain it").click()
    await expect(row(page, backends[0])).to_contain_text("drained")
    await expect(page.locator("#updated")).to_be_in_viewport()


def overlap(a, b):
    return all(
        min(a[at] + a[size], b[at] + b[size]) - max(a[at], b[at]) > 0.5
        for at, size in (("x", "width"), ("y", "height"))
    )


async def test_finds_one_backend_among_a_thousand(lab, page):
    ranked, down = await lab.backend(), await lab.backend(started=False)
    sources = [f"{ranked.url}?ranks=999&model=m", down]
    proxy = await lab.proxy(sources, health_interval=60, replication=8)
    await page.goto(f"{proxy.url}/admin/")

    rows = page.locator("#backends tr")
    await expect(page.locator("#tiles")).to_contain_text("999 of 1,000")
    await expect(page.locator("#map i")).to_have_count(1000)
    await expect(rows).to_have_count(12)
    await expect(rows.first).to_contain_text(down.url)  # Trouble comes first.
    await look(page, "thousand")
    await page.get_by_role("button", name="Show more").click()
    await expect(rows).to_have_count(112)
    await page.get_by_label("Filter").fill("#998")
    await expect(rows).to_contain_text([f"{ranked.url}#998"])
    await expect(rows).to_have_count(1)


async def test_works_under_a_path_prefix_and_reports_an_outage(lab, page):
    backend = await lab.backend()
    proxy, reachable, asked = await lab.proxy([backend]), True, []

    async def ingress(request):
        if not reachable:
            return web.Response(status=502, text="Bad gateway")
        reply = await proxy.get(request.match_info["rest"])
        return web.Response(body=reply.body, headers=reply.headers)

    app = web.Application()
    app.router.add_get("/llm{rest:.*}", ingress)
    page.on("request", lambda request: asked.append(request.url))
    async with TestServer(app) as server:
        await page.goto(str(server.make_url("/llm/admin/")))
        await expect(row(page, backend)).to_be_visible()
        reachable = False
        await expect(page.get_by_role("status")).to_have_text(
            "Not updating: something in front of the proxy answered in its place, with 502"
        )
        reachable = True
        await expect(page.get_by_role("status")).to_have_text("No traffic")
        assert all(url.startswith(str(server.make_url("/llm/admin/"))) for url in asked)

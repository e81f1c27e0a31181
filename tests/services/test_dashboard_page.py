"""The dashboard in headless Chromium."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import async_playwright, expect

from tests.services.programs import find
from tests.support.backend import hold
from tests.support.lab import chat

pytestmark = pytest.mark.services
expect.set_options(timeout=30_000)

OFFLINE = "gpu quic background-networking component-update sync"
MARKUP = '<img src=x onerror="window.ran=1">'


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        flags = [f"--disable-{name}" for name in OFFLINE.split()]
        browser = await playwright.chromium.launch(executable_path=find("chromium"), args=flags)
        page, errors = await browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
    assert not errors


def row(page, backend):
    return page.locator("#backends tr", has=page.get_by_text(backend.url, exact=True))


async def enter_key(page, key):
    await page.get_by_label("Admin key").fill(key)
    await page.get_by_role("button", name="Use").click()


async def test_shows_states_load_history_and_reasons(lab, page, monkeypatch):
    monkeypatch.setattr("lbproxy.observe.history.STEP_SECONDS", 3600)
    up, down = await lab.backend(), await lab.backend(started=False)
    proxy = await lab.proxy([up, down], strategy="prefix-hash", min_load_threshold=5)
    for _ in range(10):
        await proxy.where(chat("A long document. " * 500, stream=True))
    proxy.core._history.sample()
    up.behave = hold
    held = proxy.begin()
    request = await lab.arrival()
    await page.goto(f"{proxy.url}/admin")

    await expect(page.locator("#tiles")).to_contain_text("1 of 2")
    cells = await row(page, up).locator("td").all_inner_texts()
    assert [cell.strip() for cell in cells[1:4]] == ["● up", "1 / 5", "2.0"]
    assert cells[4].startswith("≈") and 80 <= int(cells[4].strip("≈%\n")) <= 90
    assert cells[5].strip().endswith("ms")
    await expect(row(page, down)).to_contain_text("down")
    await expect(page.locator("#reasons")).to_contain_text("11 placements")
    await expect(page.locator("#ring path")).to_have_count(2)
    await row(page, up).hover()
    await expect(page.locator("#ring")).to_contain_text("of the keys")
    request.reply()
    held.cancel()


async def test_asks_for_the_key_then_drains_and_undrains(lab, page):
    first, second = await lab.backends(2)
    proxy = await lab.proxy([first, second], admin_key="right")
    await page.goto(f"{proxy.url}/admin/")
    async with page.expect_response(lambda r: r.request.headers.get("authorization")) as refused:
        await enter_key(page, "wrong")
    assert (await refused.value).status == 401
    await page.get_by_role("button", name="Cancel").click()
    await page.get_by_role("button", name="Enter the admin key").click()
    await enter_key(page, "right")

    await row(page, first).get_by_role("button", name="Drain").click()
    await expect(row(page, first)).to_contain_text("drained")
    assert {await proxy.where(chat(str(n))) for n in range(20)} == {second.url}
    await page.reload()  # The key lasts.
    await row(page, first).get_by_role("button", name="Undrain").click()
    await proxy.reaches("backend_up", 1, backend=first.url)


async def test_explains_text_and_json_without_calling_a_backend(lab, page):
    backends = await lab.backends(3)
    proxy = await lab.proxy(backends)
    text = "A long document. " * 500
    holder = await proxy.where(chat(text))
    await page.goto(f"{proxy.url}/admin/")
    for pasted, answer in [
        (text, f"It would go to {holder} (cache)"),
        ('{"model": ', "must be a JSON object"),
        (json.dumps(chat(text)), f"It would go to {holder} (cache)"),
        (json.dumps(chat(model="absent")), "It goes nowhere"),
    ]:
        await page.get_by_label("Prompt").fill(pasted)
        await page.get_by_role("button", name="Explain").click()
        await expect(page.locator("#explanation")).to_contain_text(answer)
    assert sum(len(backend.requests) for backend in backends) == 1


async def test_names_from_backends_and_clients_stay_text(lab, page):
    backend = await lab.backend(models=[MARKUP], behave=hold)
    proxy = await lab.proxy([backend], max_backend_inflight=1)
    headers = {"x-tenant-id": f"<b>{MARKUP}"}
    calls = [proxy.begin(chat(model=MARKUP), headers=headers) for _ in range(3)]
    await proxy.reaches("queue_depth", 2)
    await page.goto(f"{proxy.url}/admin/")

    await expect(page.locator("#lanes td")).to_have_text([MARKUP, f"<b>{MARKUP}", "2"])
    await expect(row(page, backend)).to_contain_text(MARKUP)
    await expect(page.locator("#model option")).to_have_text([MARKUP])
    assert await page.locator("img").count() == 0
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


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
        await expect(page.get_by_role("status")).to_have_text("Not updating: Status 502")
        reachable = True
        await expect(page.get_by_role("status")).to_be_empty()
        assert set(asked) == {str(server.make_url(f"/llm/admin/{end}")) for end in ("", "status")}

"""The dashboard in Chromium, when things go wrong and an operator acts."""

import asyncio
import random
import signal

import pytest
from playwright.async_api import expect

from tests.services.browser import enter_key, look, next_update, open_dashboard, row
from tests.support.backend import answer, fail, hold
from tests.support.lab import chat
from tests.support.status import ADMIN, end_step, status_of, steps_end_on_demand  # noqa: F401

pytestmark = [pytest.mark.services, pytest.mark.timeout(240)]


async def drained(proxy):
    return {each["url"] for each in (await status_of(proxy))["backends"] if each["drained"]}


async def test_a_total_outage_leads_the_page_and_its_end_is_seen(lab, page):
    backends = await lab.backends(4)
    proxy = await lab.proxy(backends, strategy="round-robin")

    async def step_of_requests():
        for number in range(10):
            await proxy.post(chat(str(number), stream=True), headers={"x-tenant-id": "support"})
        await end_step(proxy)

    await step_of_requests()
    await open_dashboard(page, proxy)
    headline, findings = page.get_by_role("status"), page.locator("#findings")
    await expect(headline).to_have_text("Clients are being served")
    for backend in backends:
        backend.behave = fail(500)
    await step_of_requests()
    await expect(headline).to_have_text("50% of requests are failing")
    for _ in range(2):
        await step_of_requests()
    await expect(headline).to_have_text("Every request is failing")
    await expect(findings).to_contain_text("a backend answered with an error (500)")
    await expect(findings).to_contain_text("Model m. Tenant support.")
    await expect(page.get_by_role("region", name="Backends serving")).to_contain_text("0 of 4")
    await expect(page.get_by_role("region", name="Requests/s").locator("b")).to_have_text("2.0")
    assert sum(len(backend.requests) for backend in backends) > 40  # Retries were not counted.
    await expect(page.locator("#backends .good")).to_have_count(0)
    await expect(page.locator("#errors")).to_be_in_viewport()
    await look(page, "outage")

    for backend in backends:
        backend.stop()
    await expect(headline).to_have_text("No backend takes requests")
    await expect(page.locator("#events")).to_contain_text(f"Backend {backends[0].url} is down")
    await look(page, "all-down")
    for backend in backends:
        backend.behave = answer
        await backend.start()
    await proxy.reaches("backend_up", 4)
    for _ in range(3):
        await step_of_requests()
    await expect(headline).to_have_text("Clients are being served")


async def test_callers_keys_that_the_backends_refuse_lead_the_page(lab, page):
    backend = await lab.backend(behave=fail(401))
    proxy = await lab.proxy([backend])
    for _ in range(3):
        await proxy.post()
    await open_dashboard(page, proxy)
    await expect(page.get_by_role("status")).to_have_text("100% of requests are refused")
    await expect(page.locator("#findings")).to_contain_text(f"request (401). Backend {backend.url}")


async def test_clients_that_leave_are_trouble_only_when_most_do(lab, page):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend])

    async def leave(total):
        call = proxy.begin()
        await lab.arrival()
        call.cancel()
        await proxy.reaches("errors_total", total, error="client_left")

    await leave(1)
    await open_dashboard(page, proxy)
    await expect(page.locator("#errors")).to_be_hidden()
    for total in (2, 3):
        await leave(total)
    await expect(page.get_by_role("status")).to_have_text("100% of clients give up")
    await expect(page.locator("#errors")).to_contain_text("the client left before an answer")


async def test_a_backend_that_is_set_aside_or_dies_drained_shows_it(lab, page):
    def fails_first_attempts(request):
        if len(failing.requests) <= 3:
            request.reply(500)

    failing, slow = await lab.backend(behave=fails_first_attempts), await lab.backend(behave=hold)
    dying = await lab.backend()
    proxy = await lab.proxy([failing, slow, dying], admin_key="key", strategy="least-load")
    await proxy.post({"backend": dying.url}, "/admin/drain", headers=ADMIN)
    calls = []
    while len(failing.requests) < 3:
        calls.append(proxy.begin())
        await proxy.reaches("backend_inflight", len(calls), backend=slow.url)
    dying.stop()
    await open_dashboard(page, proxy)

    state = row(page, failing).locator("td").nth(1)
    await expect(state).to_have_text(
        "set asideit is used only as a last resort; failed attempts: error \u00d73"
    )
    await expect(row(page, dying).locator(".bad")).to_have_text("down, drained")
    await expect(row(page, dying)).to_contain_text("Connection refused")
    await look(page, "set-aside")
    for call in calls:
        call.cancel()


async def test_a_wrong_admin_key_is_called_wrong_and_the_right_one_lasts(lab, page):
    proxy = await lab.proxy(await lab.backends(2), admin_key="right")
    await page.goto(f"{proxy.url}/admin/")
    await expect(page.get_by_role("alert")).to_have_text("The admin key is required.")
    await enter_key(page, "wrong")
    await expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    await look(page, "wrong-key", whole=False)
    await page.get_by_role("button", name="Cancel").click()
    await page.get_by_role("button", name="Enter the admin key").click()
    await expect(page.get_by_role("alert")).to_have_text("The admin key is required.")
    await enter_key(page, " right ")
    await expect(page.locator("#backends tr")).to_have_count(2)
    await page.reload()
    await expect(page.locator("#backends tr")).to_have_count(2)


async def test_without_an_admin_key_none_is_asked_for(lab, page):
    backends = await lab.backends(2)
    await open_dashboard(page, await lab.proxy(backends))
    await row(page, backends[0]).get_by_role("button", name="Drain").click()
    await expect(page.locator("#toast")).to_contain_text(
        "needs LBPROXY_ADMIN_KEY, which is not set"
    )
    await expect(page.get_by_role("dialog")).to_have_count(0)


async def test_a_double_click_among_a_hundred_moving_rows_drains_one(lab, page):
    backends = await lab.backends(100, behave=hold)
    proxy = await lab.proxy(backends, admin_key="key", health_interval=1, replication=8)
    calls, rows = [], page.locator("#backends tr")

    async def shuffle_the_load():
        for call in calls:
            call.cancel()
        calls[:] = [proxy.begin(chat(str(random.random()))) for _ in range(300)]
        await next_update(page)
        return await rows.locator("td:first-child").all_inner_texts()

    await open_dashboard(page, proxy)
    await page.get_by_role("button", name="Show more").click()
    await page.get_by_role("button", name="Load / bound").click()
    assert await shuffle_the_load() != await shuffle_the_load()

    await rows.nth(5).get_by_role("button").hover()
    order = await shuffle_the_load()
    url, button = order[5].split()[0], rows.nth(5).get_by_role("button")
    await button.hover()
    place = await button.bounding_box()
    next(
        each for each in backends if each.url == order[1].split()[0]
    ).stop()  # Panels appear above.
    await proxy.post({"backend": order[2].split()[0]}, "/admin/remove", headers=ADMIN)
    await expect(page.locator("#findings")).to_contain_text("is down")
    assert await shuffle_the_load() == order
    assert await button.bounding_box() == pytest.approx(place, abs=1)

    await page.mouse.dblclick(place["x"] + 9, place["y"] + 9, delay=120)
    await expect(page.locator("#toast")).to_contain_text(url)
    await expect(button).to_have_text("Undrain")
    await next_update(page)
    assert await drained(proxy) == {url}
    assert await button.bounding_box() == pytest.approx(place, abs=1)
    await look(page, "hundred", whole=False)
    await page.mouse.move(0, 0)
    await expect(rows).to_have_count(99)
    for call in calls:
        call.cancel()


async def test_it_asks_before_all_ranks_and_before_the_last_backend(lab, page):
    ranked, single, other = [await lab.backend(models=model) for model in "mmn"]
    proxy = await lab.proxy([f"{ranked.url}?ranks=2", single, other], admin_key="key")
    await open_dashboard(page, proxy)
    dialog = page.get_by_role("dialog")
    await row(page, f"{ranked.url}#1").get_by_role("button").dblclick()
    await expect(dialog).to_contain_text("all 2 ranks")
    assert await page.locator("#backends button[aria-disabled=true]").count() == 4
    await dialog.get_by_role("button", name="Cancel").click()
    assert not await drained(proxy)
    for name, warning, told in [
        (f"{ranked.url}#0", "all 2 ranks", f"Drained {ranked.url}, all 2 ranks."),
        (single.url, "the last backend for m.", f"Drained {single.url}."),
        (other.url, "no request will be served", f"Drained {other.url}."),
    ]:
        await row(page, name).get_by_role("button").click()
        await expect(dialog).to_contain_text(warning)
        await dialog.get_by_role("button", name="Drain it").click()
        await expect(page.locator("#toast")).to_have_text(told)
    await expect(page.get_by_role("status")).to_have_text("No backend takes requests")


async def test_the_keyboard_alone_unlocks_sorts_drains_and_explains(lab, page):
    first, second = sorted(await lab.backends(2), key=lambda each: each.port)
    proxy = await lab.proxy([first, second], admin_key="key")
    focused, keyboard = page.locator(":focus"), page.keyboard

    async def tab_to(role, name):
        for _ in range(20):
            await keyboard.press("Tab")
            if await focused.and_(page.get_by_role(role, name=name, exact=True)).count():
                await expect(focused).to_have_css("outline-style", "solid")
                await expect(focused).to_be_enabled()
                return
        pytest.fail(f"Tab does not reach {name}")

    await page.goto(f"{proxy.url}/admin/")
    await expect(focused).to_have_accessible_name("Admin key")
    await keyboard.type("key\n")
    await expect(page.locator("main")).to_be_visible()
    await tab_to("button", "State")
    await keyboard.press("Space")
    await tab_to("button", f"Drain {second.url}")
    await keyboard.press("Enter")
    await expect(focused).to_have_accessible_name(f"Undrain {second.url}")
    late = await lab.backend(started=False)  # By their states, both would now come first.
    await proxy.post({"backend": late.url}, "/admin/add", headers=ADMIN)
    await expect(page.locator("#backends tr")).to_contain_text([first.url, second.url, late.url])
    await expect(focused).to_have_accessible_name(f"Undrain {second.url}")
    await look(page, "keyboard", whole=False)

    await keyboard.press("Shift+Tab")
    await keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("last backend")
    await keyboard.press("Enter")  # Cancel has the focus.
    await expect(focused).to_have_accessible_name(f"Drain {first.url}")
    assert await drained(proxy) == {second.url}
    await tab_to("textbox", "Prompt")
    await keyboard.type("Hello")
    await tab_to("button", "Explain")
    await keyboard.press("Enter")
    await expect(page.locator("#explanation")).to_contain_text(f"It would go to {first.url}")


async def test_a_frozen_proxy_is_told_from_a_live_one_before_any_call_times_out(lab, page):
    proxy, timed_out = await lab.process([await lab.backend()]), asyncio.Event()
    page.on("requestfailed", lambda _: timed_out.set())
    await open_dashboard(page, proxy)
    await page.keyboard.press("End")
    proxy.process.send_signal(signal.SIGSTOP)
    await expect(page.get_by_role("status")).to_have_text("Not updating: the proxy does not answer")
    assert not timed_out.is_set()
    await expect(page.locator("#updated")).to_contain_text("s ago")
    await expect(page.locator("#updated")).to_be_in_viewport()
    await look(page, "frozen", whole=False)
    proxy.process.send_signal(signal.SIGCONT)
    await expect(page.get_by_role("status")).to_have_text("No traffic")

"""Touch, long lists, failed actions and Explain's limits. In Chromium."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from tests.services.browser import look, next_update, open_dashboard, row
from tests.support.backend import fail, hold
from tests.support.lab import chat
from tests.support.status import ADMIN, status_of, steps_end_on_demand  # noqa: F401

pytestmark = [pytest.mark.services, pytest.mark.timeout(240)]


async def test_rows_stay_put_under_a_finger_that_has_yet_to_land(lab, page):
    backends = sorted(await lab.backends(14), key=lambda each: each.port)
    proxy = await lab.proxy(backends, admin_key="key", replication=8)
    phone = await page.context.browser.new_page(
        viewport={"width": 390, "height": 844}, has_touch=True, is_mobile=True
    )
    await open_dashboard(phone, proxy)
    await phone.mouse.move(0, 0)  # It gave the key, and would keep a row in place by itself.
    button = row(phone, backends[3]).get_by_role("button")
    await button.evaluate("button => button.scrollIntoView({ block: 'center' })")
    await next_update(phone)
    place = await button.bounding_box()

    for backend in (backends[1], backends[-1]):  # They would move to the top, under new findings.
        backend.stop()
    await expect(phone.locator("#findings")).to_contain_text("2 backends are down")
    await next_update(phone)
    assert await button.bounding_box() == pytest.approx(place, abs=1)
    await phone.touchscreen.tap(place["x"] + 9, place["y"] + 9)
    await expect(phone.locator("#toast")).to_have_text(f"Drained {backends[3].url}.")
    drained = [each["url"] for each in (await status_of(proxy))["backends"] if each["drained"]]
    assert drained == [backends[3].url]
    await look(phone, "touch", whole=False)
    await phone.get_by_role("button", name="State").tap()
    await expect(phone.locator("#backends tr").first).to_contain_text(backends[1].url)


async def test_lists_that_are_cut_short_say_by_how_many_and_limits_are_exact(lab, page, tmp_path):
    (tenants := tmp_path / "t").write_text(
        "version = 1\n" + "".join(f"[tenants.t{n}]\ntokens_per_minute = 1250\n" for n in range(112))
    )
    failing = [await lab.backend(models=[f"n{n}"], behave=fail(500 + n)) for n in (0, 2, 3, 4)]
    failing.append(await lab.backend(models=["n5"], behave=lambda request: request.drop()))
    proxy = await lab.proxy(
        [await lab.backend(behave=hold), *failing], tenants_file=tenants, max_backend_inflight=1
    )
    for backend in failing:
        await proxy.post(chat(model=backend.models[0]))
    calls = [proxy.begin(chat(max_tokens=1), headers={"x-tenant-id": f"t{n}"}) for n in range(108)]
    await proxy.reaches("queue_depth", 107)
    await open_dashboard(page, proxy)

    await expect(page.locator("#findings")).to_contain_text("And 2 more: see Errors by cause.")
    await expect(page.locator("#errors tbody tr")).to_have_count(5)
    await expect(page.locator("#lanes tbody tr")).to_have_count(100)
    await expect(page.locator("#lanes")).to_contain_text("And 7 more.")
    await expect(page.locator("#tenants tbody tr")).to_have_count(100)
    await expect(page.locator("#tenants")).to_contain_text("And 12 more.")
    await expect(page.locator("#tenants")).to_contain_text("left of 1,250 a minute")
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


async def test_a_toast_says_what_happened(lab, page):
    busy, dying, gone = await lab.backend(behave=hold), *await lab.backends(2, models=["n"])
    spares = await lab.backends(1, models=["m", "n"], behave=hold)
    proxy = await lab.proxy([busy, dying, gone], admin_key="key")
    call = proxy.begin()
    await lab.arrival()
    await proxy.post({"backend": spares[0].url}, "/admin/add", headers=ADMIN)
    await open_dashboard(page, proxy)

    async def press(backend, told):
        await row(page, backend).get_by_role("button").click()
        await expect(page.locator("#toast")).to_have_text(told)

    await press(busy, f"Draining {busy.url}: 1 request to finish.")
    await press(dying, f"Drained {dying.url}.")
    dying.stop()
    await expect(row(page, dying)).to_contain_text("down, drained")
    await press(dying, f"Undrained {dying.url}, but it takes no requests: it is down.")

    async def removed_meanwhile(route):
        await proxy.post({"backend": gone.url}, "/admin/remove", headers=ADMIN)
        await route.continue_()

    unsure = "Drain may or may not have happened: "
    for mishap, told in [
        (lambda route: route.abort(), f"{unsure}the proxy cannot be reached."),
        (
            lambda route: route.fulfill(status=504, body="<h1>Gateway Time-out</h1>"),
            f"{unsure}something in front of the proxy answered in its place, with 504.",
        ),
        (
            lambda route: route.fulfill(body="<h1>Sign in</h1>"),
            f"{unsure}something in front of the proxy answered in its place, with 200.",
        ),
        (removed_meanwhile, "Drain was not done: That backend is not in the fleet."),
    ]:
        await page.route("**/admin/drain", mishap, times=1)
        await press(gone, told)
    call.cancel()


async def test_a_backends_error_shows_in_its_own_words_as_text(lab, page):
    said = "CUDA out of memory <img src=x>"
    backend = await lab.backend(behave=lambda r: r.reply(500, {"error": {"message": said}}))
    proxy = await lab.proxy([backend])
    await proxy.post()
    await open_dashboard(page, proxy)
    for place in ("#findings", "#errors"):
        await expect(page.locator(place)).to_contain_text(f"The backend said: “{said}”")
    assert await page.locator("img").count() == 0


async def test_explain_doubts_a_bad_body_and_an_answer_from_before_a_change(lab, page):
    backends = await lab.backends(2, models=[{"id": "m", "max_model_len": 1000}])
    proxy = await lab.proxy(backends, admin_key="key")
    await open_dashboard(page, proxy)
    explanation = page.locator("#explanation")
    for body, told in [
        ({"model": "m"}, "vLLM would probably refuse it: It has no prompt"),
        (chat(temperature=-1), "refuse it: Expected `float` >= 0.0 - at `temperature`."),
        (chat(max_tokens=2000), "about 2,002 tokens, and the model's context is 1,000."),
        (chat(), "It would go to"),
    ]:
        await page.get_by_role("textbox", name="Prompt").fill(json.dumps(body))
        await page.get_by_role("button", name="Explain").click()
        await expect(explanation).to_contain_text(told)
    await next_update(page)
    await expect(explanation).not_to_contain_text("has changed")
    await proxy.post({"backend": backends[0].url}, "/admin/drain", headers=ADMIN)
    await expect(explanation).to_contain_text("The fleet has changed since this answer.")
    await page.get_by_role("button", name="Explain").click()
    await expect(explanation).to_contain_text(f"It would go to {backends[1].url}")
    await expect(explanation).not_to_contain_text("has changed")

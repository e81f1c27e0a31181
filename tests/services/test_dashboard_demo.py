"""A newcomer's minutes with `lbproxy demo`, in Chromium."""

import re

import pytest
from playwright.async_api import expect

from tests.services.browser import look, open_dashboard, row
from tests.support.lab import CHAT, chat
from tests.support.status import status_of

pytestmark = [pytest.mark.services, pytest.mark.timeout(240)]


@pytest.fixture
async def demo(lab, page):
    demo = await lab.process([], command=["demo"])
    await open_dashboard(page, demo)
    return demo


@pytest.mark.parametrize(("harm", "cure"), [("Kill", "Restart"), ("Freeze", "Thaw")])
async def test_answers_survive_what_is_done_to_their_backend(demo, page, harm, cure):
    stream = await demo.open(chat(model="demo", stream=True, max_tokens=500), CHAT)
    victim = row(page, stream.headers["x-lbproxy-backend"])
    await victim.get_by_role("button", name=harm).click()
    await expect(victim.locator(".dot.bad")).to_be_visible()
    answer = await stream.read()
    assert answer.count(b'"content"') == 500 and answer.endswith(b"[DONE]\n\n")
    await expect(page.get_by_role("status")).to_have_text(
        "Clients are being served; 1 backend in trouble"
    )
    await expect(page.locator("#errors")).to_contain_text("Cut answers: resumed")
    await expect(page.locator("#demo")).to_contain_text("whole, 0 broken")
    await look(page, f"demo-{harm.lower()}")
    await victim.get_by_role("button", name=cure).click()
    await expect(victim.locator(".dot.good")).to_be_visible(timeout=60_000)


async def test_it_drains_without_a_key(demo, page):
    url = (await status_of(demo))["backends"][0]["url"]
    await row(page, url).get_by_role("button", name="Drain").click()
    await expect(row(page, url)).to_contain_text("drained")


async def test_agents_outgrow_the_caches_and_wait_for_room_only_with_admission(demo, page):
    caches = page.locator("#caches")
    await page.get_by_role("button", name="80 agents").click()
    await expect(caches).to_contain_text("waiting for room", timeout=150_000)
    await expect(caches).to_contain_text(re.compile(r"Add \d+ backends? like these"))
    await expect(page.locator("#lanes")).to_contain_text("no room for more conversations")
    await look(page, "demo-agents")
    await page.get_by_role("button", name="Admission Off").click()
    await expect(page.get_by_role("button", name="Admission Off", pressed=True)).to_be_visible()
    await expect(page.locator("#lanes")).not_to_contain_text("no room")
    await expect(caches.locator(".ratio.bad")).to_be_visible()


async def test_a_clock_in_the_agents_prompts_is_named(demo, page):
    await page.get_by_role("button", name="Clock On").click()
    await expect(page.get_by_role("button", name="16 agents", pressed=True)).to_be_visible()
    await expect(page.locator("#prefill p")).to_contain_text(
        "because the system text changes", timeout=120_000
    )
    await look(page, "demo-clock")

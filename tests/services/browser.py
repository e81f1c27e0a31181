"""Headless Chromium for the dashboard's tests. `SCREENSHOTS=folder` keeps what they look at."""

import os

import pytest
from playwright.async_api import async_playwright, expect

from tests.services.programs import find

expect.set_options(timeout=30_000)
_OFFLINE = "gpu quic background-networking component-update sync"


@pytest.fixture
async def page():
    async with async_playwright() as playwright:
        flags = [f"--disable-{name}" for name in _OFFLINE.split()]
        browser = await playwright.chromium.launch(executable_path=find("chromium"), args=flags)
        page, errors = await browser.new_page(viewport={"width": 1280, "height": 900}), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
    assert not errors


def row(page, backend):
    name = page.get_by_text(getattr(backend, "url", backend), exact=True)
    return page.locator("#backends tr", has=name)


async def enter_key(page, key):
    await page.get_by_role("textbox", name="Admin key").fill(key)
    await page.get_by_role("button", name="Use").click()


async def open_dashboard(page, proxy):
    await page.goto(f"{proxy.url}/admin/")
    if proxy.core and proxy.settings.admin_key:
        await enter_key(page, proxy.settings.admin_key)
    await expect(page.locator("main")).to_be_visible()


async def next_update(page):
    """Wait for a status that was asked for after this call to be on screen."""
    for _ in range(2):
        async with page.expect_request("**/admin/status"):
            pass


async def look(page, name, *, whole=True):
    """Nothing may stick out sideways, and text must stand out from its ground in both schemes."""
    if whole:
        await page.evaluate("scrollTo(0, 0)")
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert await page.evaluate(_LEAST_CONTRAST) >= 4.5
        if folder := os.environ.get("SCREENSHOTS"):
            await page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=whole)


_LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = colours => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => (v / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const grounds = node =>
    node ? [...grounds(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  return Math.min(...[...document.querySelectorAll("body *")]
    .filter(node => node.checkVisibility() && [...node.childNodes].some(n => n.data?.trim()))
    .map(node => luminance([getComputedStyle(node).color]) / luminance(grounds(node)))
    .map(ratio => Math.max(ratio, 1 / ratio)));
}"""

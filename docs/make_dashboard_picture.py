"""Plays six minutes in a running `lbproxy demo`, prints its figures, and saves dashboard.png.

python docs/make_dashboard_picture.py [http://127.0.0.1:8080]
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

URL = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
SCENES = (  # A button, and the seconds until the next.
    *(("16 agents", 30), ("Clock On", 50), ("Clock Off", 10)),
    *(("48 agents", 80), ("Admission Off", 70), ("Admission On", 85)),
)
SETTLED_STEPS = 8

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
    )
    page = browser.new_page(viewport={"width": 1280, "height": 1800})
    page.goto(f"{URL}/admin/")
    for button, seconds in SCENES:
        page.get_by_role("button", name=button).click()
        page.wait_for_timeout(1000 * seconds)
        status = page.request.get(f"{URL}/admin/status").json()
        steps = status["history"][-SETTLED_STEPS:]
        _, prompt, cached, ttft_ms, streams = map(sum, zip(*steps, strict=True))
        print(page.locator("#prefill p").inner_text())
        print(
            f"{button}: {status['demo']['tokens_per_second']:.0f} tokens/s, "
            f"{cached / prompt:.0%} hits, mean TTFT {ttft_ms / streams / 1000:.1f} s"
        )
    page.get_by_role("button", name="Kill").nth(2).click()
    page.mouse.move(0, 0)
    page.wait_for_timeout(11_000)  # For the note of the kill to fade.
    page.evaluate("scrollTo(0, 0)")
    table = page.locator("#fleet").bounding_box()
    area = {"x": 0, "y": 0, "width": 1280, "height": table["y"] + table["height"] + 10}
    page.screenshot(path=Path(__file__).with_name("dashboard.png"), clip=area)
    print(page.locator("#demo p").inner_text())

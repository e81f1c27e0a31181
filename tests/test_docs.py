import re
import runpy
from pathlib import Path

import pytest

from lbproxy.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_settings_table_is_current():
    script = runpy.run_path(ROOT / "docs/make_settings_table.py")
    assert script["PAGE"].read_text() == script["current_page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_settings_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    for name in re.findall(r"LBPROXY_([A-Z_]+[A-Z])", page.read_text()):
        assert {name.lower(), name.lower().removesuffix("_file")} & Settings.model_fields.keys()

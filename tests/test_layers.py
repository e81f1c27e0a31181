import re
from pathlib import Path

import pytest

import lbproxy

MAY_IMPORT = {
    "routing": [],
    "upstream": [],
    "fleet": ["routing", "upstream", "textfile", "background"],
    "core": ["routing", "upstream", "fleet"],
    "proxy": ["routing", "upstream", "fleet", "core", "settings", "background"],
    "observe": ["routing", "fleet", "core"],
    "demo": ["routing", "sim"],
    "sim": ["routing", "proxy", "textfile"],
}


def source_of(package):
    return "".join(path.read_text() for path in Path(lbproxy.__path__[0], package).rglob("*.py"))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_packages_import_only_what_is_below_them(package):
    imported = set(re.findall(r"(?:from|import) lbproxy\.(\w+)", source_of(package)))
    assert imported <= {package, *MAY_IMPORT[package]}


def test_routing_has_no_io_and_no_clock():
    assert not re.search(
        r"(?m)^\s*(import|from) (asyncio|socket|time|aiohttp)\b", source_of("routing")
    )


def test_the_public_api_keeps_its_names():
    names = {"Backend", "Candidates", "Choice", "Place", "Prompt", "QueueOrder", "Strategy"}
    assert names == set(lbproxy.__all__) <= set(dir(lbproxy))

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import lbproxy

PACKAGE = Path(lbproxy.__path__[0])


def source_of(package):
    source = "".join(path.read_text() for path in (PACKAGE / package).rglob("*.py"))
    assert source
    return source


def test_no_modules_import_each_other_in_a_circle():
    imports = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): {
            node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        }
        for path in PACKAGE.rglob("*.py")
    }
    assert "lbproxy.cli" in TopologicalSorter(imports).static_order()


def test_the_scheduler_has_no_io_and_no_clock():
    source = source_of("scheduler")
    assert not re.search(r"(?m)^\s*(import|from) (asyncio|socket|time|aiohttp)\b", source)
    assert set(re.findall(r"from lbproxy\.(\w+)", source)) <= {
        "scheduler",
        "errors",
        "vllm",
        "disagg",
    }


def test_the_public_api_keeps_its_names():
    names = {"Backend", "Candidates", "Choice", "Place", "Prompt", "QueueOrder", "Strategy"}
    assert names == set(lbproxy.__all__) <= set(dir(lbproxy))


def test_the_wire_formats_have_no_io():
    assert not re.search(r"(?m)^\s*(import|from) (socket|aiohttp)\b", source_of("vllm"))


def test_every_module_and_class_says_what_it_is():
    silent = [
        f"{path.name}: {getattr(node, 'name', 'the module')}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, (ast.Module, ast.ClassDef)) and not ast.get_docstring(node)
    ]
    assert silent == []

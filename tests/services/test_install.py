"""The package works as users install it, away from the checkout."""

import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.backend import DONE
from tests.support.lab import chat

pytestmark = [pytest.mark.services, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]


async def run(*command, cwd=None):
    assert await (await asyncio.create_subprocess_exec(*command, cwd=cwd)).wait() == 0


@pytest.mark.parametrize("origin", ["wheel", "git"])
async def test_an_installed_copy_serves_traffic(lab, tmp_path, origin):
    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    await run("git", "clone", "-q", ROOT, source)
    await run(sys.executable, "-m", "venv", tmp_path / "venv")
    if origin == "wheel":
        await run(python, "-m", "pip", "wheel", "-q", "--no-deps", source, cwd=tmp_path)
    requirement = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+file://{source}"
    await run(python, "-m", "pip", "install", "-q", requirement)
    shutil.rmtree(source)
    program = [python.with_name("lbproxy")]
    proxy = await lab.process([await lab.backend()], program=program, workers=2)
    assert (await proxy.post(chat(stream=True))).body.endswith(DONE)
    assert b"<script" in (await proxy.get("/admin/")).body

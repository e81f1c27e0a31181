import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.lab import clean_environment


@pytest.fixture
def lbproxy(tmp_path):
    async def run(*arguments, **variables):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "lbproxy", *map(str, arguments)),
            env=clean_environment(**variables),
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        stdout, stderr = await process.communicate()
        return SimpleNamespace(
            code=process.returncode, stdout=stdout.decode(), stderr=stderr.decode()
        )

    return run

import asyncio
import contextlib
import resource

import pytest
import uvloop

from tests.support.lab import Lab


def pytest_configure():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_240)), hard))


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def lab(tmp_path):
    """An exception that only the event loop sees, as in a protocol's callback, fails the test."""
    unseen = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: unseen.append(context))
    async with contextlib.AsyncExitStack() as stack:
        lab = Lab(stack, tmp_path)
        yield lab
        await lab.http.close()
        assert not [context for context in unseen if "exception" in context]

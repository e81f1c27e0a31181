"""Runs the loops that the proxy cannot do without."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

RESTART_SECONDS = 1.0


def keep_running(loop: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """A plain task that raised would end unseen, and leave its part of the state frozen."""

    async def run() -> None:
        while True:
            try:
                return await loop()
            except Exception:
                log.exception("A background task failed, and will be started again")
            await asyncio.sleep(RESTART_SECONDS)

    return asyncio.create_task(run())

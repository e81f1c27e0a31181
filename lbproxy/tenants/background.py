"""Waits for background responses to end, so that they are billed whether or not anybody reads them.

vLLM answers such a request at once and generates afterwards. Only the stored response has usage.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from lbproxy.dispatch.contract import RequestRecord
from lbproxy.fleet.fleet import Fleet
from lbproxy.scheduler.prompt import Prompt
from lbproxy.vllm.usage import Usage, read_usage

MAX_WATCHED = 10_000  # Further ones are billed at once, by estimate.
MAX_SECONDS = 3600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_READ_SECONDS = 5.0
_MAX_OPEN_READS = 16
_UNFINISHED = ("queued", "in_progress")


class Running(NamedTuple):
    """A background response, with the request that began it."""

    response_id: str
    prompt: Prompt
    record: RequestRecord
    began_at: float


class _Stored(msgspec.Struct):
    """What we read of a stored response."""

    status: str | None = None
    usage: msgspec.Raw = msgspec.Raw()


class BackgroundResponses:
    """Reads each from its backend now and then. Calls `on_end` once, with its usage and seconds."""

    def __init__(
        self, fleet: Fleet, on_end: Callable[[Running, Usage | None, float], None]
    ) -> None:
        self._fleet, self._on_end = fleet, on_end
        self._time = asyncio.get_running_loop().time
        self._watched: dict[str, tuple[Running, asyncio.Task[None]]] = {}
        self._reads = asyncio.Semaphore(_MAX_OPEN_READS)

    def watch(self, prompt: Prompt, record: RequestRecord) -> bool:
        """Return False if there are too many."""
        assert record.stored_id is not None
        self.end(record.stored_id, None)  # An id that is used again can no longer be read.
        if len(self._watched) >= MAX_WATCHED:
            return False
        running = Running(record.stored_id, prompt, record, self._time() - record.backend_seconds)
        self._watched[running.response_id] = running, asyncio.create_task(self._follow(running))
        return True

    def end(self, response_id: str, usage: Usage | None) -> None:
        if watched := self._watched.pop(response_id, None):
            running, task = watched
            task.cancel()
            self._on_end(running, usage, self._time() - running.began_at)

    def close(self) -> None:
        for response_id in list(self._watched):
            self.end(response_id, None)

    async def _follow(self, running: Running) -> None:
        usage, pause = None, _FIRST_PAUSE
        while self._time() - running.began_at < MAX_SECONDS:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            if (stored := await self._read(running)).status not in _UNFINISHED:
                usage = read_usage(stored.usage)
                break
        self.end(running.response_id, usage)

    async def _read(self, running: Running) -> _Stored:
        """One that is lost has no status. One that cannot be read just now counts as unfinished."""
        prober, member = self._fleet.prober, self._fleet.by_name.get(running.record.backend or "")
        if member is None:
            return _Stored()
        path = "/v1/responses/" + quote(running.response_id, safe="")
        try:
            async with self._reads:
                page = await prober.pool.fetch(
                    member.endpoint, path, prober.credentials, _READ_SECONDS
                )
            if page.status == 200:
                return msgspec.json.decode(page.body, type=_Stored)
            return _Stored(None if page.status == 404 else "in_progress")
        except (OSError, ValueError, RecursionError):
            return _Stored("in_progress")

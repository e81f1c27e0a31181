"""Waits for background responses to end, so that they are billed whether or not anybody reads them.

vLLM answers such a request at once and generates afterwards. Only the stored response has usage.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass(slots=True)
class Running:
    """A background response, with the request that began it."""

    response_id: str
    prompt: Prompt
    record: RequestRecord
    seconds: float
    """For how long it is known to have run."""
    is_readable: bool = False


class _Stored(msgspec.Struct):
    """What we read of a stored response."""

    status: str | None = None
    background: bool | None = None
    usage: msgspec.Raw = msgspec.Raw()


class BackgroundResponses:
    """Reads each from its backend now and then. Calls `on_end` once, with its usage if any."""

    def __init__(self, fleet: Fleet, on_end: Callable[[Running, Usage | None], None]) -> None:
        self._fleet, self._on_end = fleet, on_end
        self._time = asyncio.get_running_loop().time
        self._watched: dict[str, tuple[Running, asyncio.Task[None]]] = {}
        self._reads = asyncio.Semaphore(_MAX_OPEN_READS)

    def watch(self, response_id: str, prompt: Prompt, record: RequestRecord) -> bool:
        """Return False if there are too many."""
        if earlier := self._watched.get(response_id):
            earlier[0].seconds = math.inf  # Its id is used again, so it runs on unseen.
            self._end(response_id, None)
        if len(self._watched) >= MAX_WATCHED:
            return False
        running = Running(response_id, prompt, record, record.backend_seconds)
        self._watched[response_id] = running, asyncio.create_task(self._follow(running))
        return True

    def was_read(self, response_id: str, usage: Usage) -> None:
        """A caller has read it. That is all we get if the backend takes only the caller's key."""
        if (watched := self._watched.get(response_id)) and not watched[0].is_readable:
            self._end(response_id, usage)

    def close(self) -> None:
        for response_id in list(self._watched):
            self._end(response_id, None)

    def _end(self, response_id: str, usage: Usage | None) -> None:
        running, task = self._watched.pop(response_id)
        task.cancel()
        self._on_end(running, usage)

    async def _follow(self, running: Running) -> None:
        began_at, usage, pause = self._time() - running.seconds, None, _FIRST_PAUSE
        while self._time() - began_at < MAX_SECONDS:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            try:
                stored = await self._read(running)
            except (OSError, ValueError, RecursionError):
                continue
            if stored is None:
                break
            running.seconds, running.is_readable = self._time() - began_at, True
            # A plain request may have taken its id for now. It is stored again when it ends.
            if stored.status not in _UNFINISHED and stored.background is not False:
                usage = read_usage(stored.usage)
                break
        self._end(running.response_id, usage)

    async def _read(self, running: Running) -> _Stored | None:
        """None if it is lost. Raises OSError or ValueError if the backend does not tell."""
        prober, member = self._fleet.prober, self._fleet.by_name.get(running.record.backend or "")
        if member is None:
            return None
        path, key = "/v1/responses/" + quote(running.response_id, safe=""), prober.credentials
        async with self._reads:
            page = await prober.pool.fetch(member.endpoint, path, key, _READ_SECONDS)
        if page.status not in (200, 404):
            raise ValueError(f"status {page.status}")
        return msgspec.json.decode(page.body, type=_Stored) if page.status == 200 else None

"""Follows the sources of backends. A source that fails keeps its last good list."""

import asyncio
import contextlib
import logging
import random
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Iterable

import msgspec

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.sources.addresses import (
    DnsSource,
    FileSource,
    KubernetesSource,
    Source,
    Target,
    of_one_family,
    read_backend_file,
)
from lbproxy.fleet.sources.kubernetes import Refused, watch_kubernetes
from lbproxy.textfile import REWRITE_SECONDS

log = logging.getLogger(__name__)

FIRST_LIST_SECONDS = 3.0  # The longest that a slow source delays the proxy's start.
_MAX_BACKOFF_SECONDS = 30


class Discovery:
    """Runs a task for each source, and gives the fleet every new list."""

    def __init__(self, fleet: Fleet, sources: Iterable[Source], interval: float) -> None:
        self._fleet, self._sources, self._interval = fleet, list(sources), interval
        self._first: dict[object, list[Target]] | None = {}
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Return once the backends present at start have been probed, or after a few seconds."""
        assert self._first is not None
        self._first["static"] = [s for s in self._sources if isinstance(s, Target)]
        heard: list[asyncio.Future[None]] = []
        for source in self._sources:
            self._fleet.catalog.named.update(source.options.models)
            self._fleet.has_roles |= source.options.role is not None
            if not isinstance(source, Target):
                heard.append(asyncio.get_running_loop().create_future())
                self._tasks.append(asyncio.create_task(self._follow(source, heard[-1])))
        if heard:
            await asyncio.wait(heard, timeout=FIRST_LIST_SECONDS)
        first, self._first = self._first, None
        await self._fleet.update(first, at_start=True)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _follow(self, source: Source, heard: asyncio.Future[None]) -> None:
        known: list[Target] | None = None
        outage = _Outage(source, self._interval)
        while True:
            try:
                async for targets in listings(source, self._interval):
                    outage.note_success()
                    if self._first is not None:
                        self._first[source] = targets
                    elif targets != known:
                        await self._fleet.update({source: targets})
                    known = targets
                    _resolve(heard)
            except Exception as error:  # Whatever went wrong, the source must be tried again.
                _resolve(heard)
                await outage.wait_after(error)


class _Outage:
    """A source's run of failures, with one warning and a backoff.

    It ends only after a calm spell, since a source may be listed well and then fail each watch.
    """

    def __init__(self, source: Source, interval: float) -> None:
        self._source, self._interval = source, interval
        self._pause = 0.0
        self._all_clear: asyncio.TimerHandle | None = None

    async def wait_after(self, error: Exception) -> None:
        if not self._pause:
            cause = str(error) or type(error).__name__
            log.warning("Cannot read %s, so its last list stays: %s", self._source, cause)
        if self._all_clear:
            self._all_clear.cancel()
        # Only the API server is burdened by being asked again.
        longer = 2 * self._pause if isinstance(self._source, KubernetesSource) else 0
        asked = error.seconds if isinstance(error, Refused) else 0
        self._pause = max(self._interval, min(max(longer, asked), _MAX_BACKOFF_SECONDS))
        self._all_clear = None
        await asyncio.sleep(self._pause * random.uniform(1, 1.2))

    def note_success(self) -> None:
        if self._pause and self._all_clear is None:
            calm = max(1.0, self._interval)
            self._all_clear = asyncio.get_running_loop().call_later(calm, self._clear)

    def _clear(self) -> None:
        self._pause = 0
        log.info("Source %s can be read again", self._source)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def listings(source: Source, interval: float) -> AsyncGenerator[list[Target], None]:
    """Yield the source's backends, and again whenever they may have changed."""
    match source:
        case Target():
            yield [source]
        case KubernetesSource():
            async with contextlib.aclosing(watch_kubernetes(source)) as watch:
                async for targets in watch:
                    yield targets
        case DnsSource():
            while True:
                yield of_one_family(await _look_up(source))
                await asyncio.sleep(interval)
        case FileSource():
            async for targets in _watch_file(source, interval):
                yield targets


async def _look_up(source: DnsSource) -> list[Target]:
    name = source.endpoint.host
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [
        Target(
            msgspec.structs.replace(source.endpoint, host=host, server_name=name), source.options
        )
        for host in sorted({str(info[4][0]) for info in found})
    ]


async def _watch_file(source: FileSource, interval: float) -> AsyncIterator[list[Target]]:
    known = None
    while True:
        content = await asyncio.to_thread(source.path.read_bytes)
        if content != known:
            await asyncio.sleep(REWRITE_SECONDS)
            targets = await asyncio.to_thread(read_backend_file, source)
            if content != await asyncio.to_thread(source.path.read_bytes):
                continue
            known = content
            yield targets
        await asyncio.sleep(interval)

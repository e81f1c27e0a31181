"""Asks backends how they are: their health, models and metrics."""

import asyncio
import contextlib
import logging
import math
import re
from collections.abc import Awaitable, Callable

import msgspec

from lbproxy.disagg.splitter import Splitter
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.pacer import Pacer
from lbproxy.upstream.pool import Exhausted, Overrun, Page, Pool, Unreachable
from lbproxy.vllm.pages import EngineStats, parse_metrics, parse_models, ranks_warning

log = logging.getLogger(__name__)

READ_TIMEOUT = 5.0
MIN_PROBE_TIMEOUT = 1.0  # Or a short health interval would take a busy server for a silent one.
MIN_PROBE_GAP = 0.1  # An extra probe waits this long, so that a burst of failures shares one.
CANARY_TIMEOUT = 30.0
# Probes are sent in this many batches an interval, since waking the loop costs more than a probe.
_SLOTS = 16
_PAUSED = re.compile(rb'"is_paused": ?true')
_AWAKE = re.compile(rb'"is_sleeping": ?false')
_UNSEEN = (State.STARTING, State.DOWN)


class Prober:
    """Polls each member, and updates it and its scheduler.

    `on_sleep` is called whenever a member turns out to be asleep or paused.
    """

    def __init__(
        self,
        pool: Pool,
        credentials: bytes,
        interval: float,
        pools: Splitter,
        on_sleep: Callable[[Member], None],
    ) -> None:
        self.pool, self.credentials, self._interval = pool, credentials, interval
        self._scheduler_of, self._on_sleep = pools.scheduler_of, on_sleep
        self._pacer = Pacer()
        self._loop = asyncio.get_running_loop()
        self._extras: dict[tuple[Member, str], asyncio.Task[None]] = {}

    async def follow(self, member: Member, settled: asyncio.Event) -> None:
        """Keep the member current until cancelled. `settled` is set once it has been looked at."""
        await self._probe(member)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_reading(member, settled))
            slot = self._interval / _SLOTS
            offset = hash(member.name) % _SLOTS * slot
            while True:
                now = self._loop.time()
                rounds = math.floor((now + slot - offset) / self._interval) + 1
                await asyncio.sleep(rounds * self._interval + offset - now)
                await self._probe(member)
                if member.health.state is State.STALLED and now >= member.health.retry_at:
                    await self._send_canary(member)

    def probe_soon(self, member: Member) -> asyncio.Task[None]:
        return self._soon(member, "probe", lambda: self._probe(member))

    def read_models_soon(self, member: Member) -> None:
        self._soon(member, "models", lambda: self.read_models(member, urgent=True))

    def _soon(
        self, member: Member, what: str, ask: Callable[[], Awaitable[None]]
    ) -> asyncio.Task[None]:
        """Schedule a read outside the routine. Callers share one that has not been sent yet."""

        async def wait_and_ask() -> None:
            await asyncio.sleep(MIN_PROBE_GAP)
            del self._extras[member, what]
            await ask()

        if (member, what) not in self._extras:
            self._extras[member, what] = asyncio.create_task(wait_and_ask())
        return self._extras[member, what]

    async def read_models(
        self, member: Member, *, urgent: bool, timeout: float = READ_TIMEOUT
    ) -> None:
        """A failed read keeps the last list."""
        await self._pacer.turn(urgent)
        asked_at = self._loop.time()
        page = await self._fetch(member, "/v1/models", timeout)
        if asked_at < member.models_asked_at:  # A later read has overtaken this one.
            return
        member.models_asked_at = asked_at if page else member.models_asked_at
        cards = parse_models(page.body) if page and page.status == 200 else None
        if cards is None and member.cards is None and member.models_status is None:
            log.warning(
                "Cannot read the models of %s (%s); it serves only those that no backend lists",
                member.name,
                f"status {page.status}" if page else "no answer",
            )
        member.cards = member.cards if cards is None else cards
        member.models_status = page.status if page else 0
        member.sync()

    async def read_metrics(
        self, member: Member, *, urgent: bool, timeout: float = READ_TIMEOUT
    ) -> EngineStats | None:
        await self._pacer.turn(urgent)
        asked_at, earlier = self._loop.time(), member.stats
        page = await self._fetch(member, "/metrics", timeout)
        if page is None or page.status != 200:
            return None
        stats = parse_metrics(page.body, member.endpoint.rank)
        if member.stats is not earlier:
            # Another scrape ended meanwhile. If ours is the older, it would look like a restart.
            return stats
        if earlier and stats.restarted_since(earlier):
            self._scheduler_of(member.backend).index.forget(member.backend)
        elif earlier:
            self._learn(member, earlier, stats)
        is_news = not member.endpoint.rank and stats.engines != (earlier and earlier.engines)
        if is_news and (warning := ranks_warning(member.options.ranks, stats)):
            log.warning("Backend %s: %s", member.endpoint.url, warning)
        member.stats = stats
        asleep = stats.asleep and not await self._denies_sleep(member, timeout)
        asleep &= not member.woke_since(asked_at)
        member.health.sleep_reported(asleep)
        member.sync()
        if asleep:
            self._on_sleep(member)
        return stats

    async def _denies_sleep(self, member: Member, timeout: float) -> bool:
        """`/resume` ends a sleep of level 0, but leaves vLLM's gauge as it was."""
        if not member.tells_pauses:
            return False
        await self._pacer.turn(urgent=True)
        page = await self._fetch(member, "/is_sleeping", timeout)
        return page is not None and _AWAKE.search(page.body) is not None

    def _learn(self, member: Member, earlier: EngineStats, stats: EngineStats) -> None:
        """Give the scheduler the prefill speed, queue and cache hits that two scrapes show."""
        tokens = (stats.prefill_tokens or 0) - (earlier.prefill_tokens or 0)
        seconds = (stats.prefill_seconds or 0) - (earlier.prefill_seconds or 0)
        # vLLM books a transfer as a prefill of almost no time, and a failed one as many minutes.
        transfers = {(each.pulled_bytes, each.failed_transfers) for each in (earlier, stats)}
        if tokens > 0 and seconds > 0 and len(transfers) == 1:
            member.backend.prefill.learn(tokens, seconds)
        scheduler = self._scheduler_of(member.backend)
        queued = max(0, (stats.waiting or 0) - stats.deferred)
        scheduler.read_queue(member.backend, (stats.running or 0) + stats.deferred, queued)
        if reading := stats.reading_since(earlier):
            scheduler.read_cache(member.backend, reading)

    async def _look_for_restart(self, member: Member, timeout: float) -> None:
        """Forget its cache if it has restarted. Without metrics, a long outage counts as that."""
        earlier = member.stats
        if earlier and earlier.shows_restarts:
            await self.read_metrics(member, urgent=True, timeout=timeout)
        elif member.probes_while_down > 1:
            self._scheduler_of(member.backend).index.forget(member.backend)

    async def _keep_reading(self, member: Member, settled: asyncio.Event) -> None:
        if member.health.state is State.UP and member.models_status is None:
            await self.read_models(member, urgent=True)
        settled.set()
        while True:
            if member.health.state not in _UNSEEN:
                await self.read_metrics(member, urgent=False)
            await asyncio.sleep(self._interval)
            if member.health.state not in _UNSEEN:
                await self.read_models(member, urgent=False)

    async def read_models_as(self, member: Member, credentials: bytes) -> Page | None:
        """Read with a caller's key. What that shows is for the caller alone."""
        await self._pacer.turn(urgent=False)
        return await self._fetch(member, "/v1/models", READ_TIMEOUT, credentials)

    async def _fetch(
        self, member: Member, path: str, timeout: float, credentials: bytes = b""
    ) -> Page | None:
        with contextlib.suppress(OSError):
            lines = credentials or self.credentials
            return await self.pool.fetch(member.endpoint, path, lines, timeout)
        return None

    async def _probe(self, member: Member) -> None:
        health, timeout = member.health, max(MIN_PROBE_TIMEOUT, self._interval)
        try:
            page = await self.pool.fetch(member.endpoint, "/health", self.credentials, timeout)
        except Exhausted:
            return
        except Overrun:
            health.connect_timed_out(self._loop.time())
        except Unreachable as error:
            health.refused(str(error))
        except OSError:
            health.probe_missed()
        else:
            if page.status >= 500:
                health.probe_failed(f"/health answers {page.status}")
            else:  # A 401 or 404 also shows that the server is there.
                if health.state is State.DOWN:
                    await self._look_for_restart(member, timeout)
                elif health.state is State.STARTING and member.endpoint.rank:  # Does it exist?
                    await self.read_metrics(member, urgent=True, timeout=timeout)
                at_start = health.state is State.STARTING and member.present_at_start
                if health.state in _UNSEEN and not at_start:  # It may serve other models now.
                    await self.read_models(member, urgent=True, timeout=timeout)
                member.tells_pauses |= health.state is State.DOWN
                health.probe_answered(self._loop.time())
        member.probes_while_down = member.probes_while_down + 1 if health.state is State.DOWN else 0
        member.sync()
        if member.tells_pauses and not health.misses and health.state is not State.DOWN:
            await self.read_pause(member, timeout)

    async def read_pause(self, member: Member, timeout: float) -> None:
        """Only this route shows a pause, and only in vLLM's development mode."""
        asked_at = self._loop.time()
        with contextlib.suppress(OSError):
            page = await self.pool.fetch(member.endpoint, "/is_paused", self.credentials, timeout)
            # A later read has overtaken this one, or a control call may pause it for a moment.
            if asked_at < member.pause_asked_at or member.in_control_call:
                return
            member.pause_asked_at = asked_at
            member.tells_pauses = page.status >= 500 or b"is_paused" in page.body
            paused = _PAUSED.search(page.body) is not None
            member.health.pause_reported(paused and not member.woke_since(asked_at))
            member.sync()
            if member.is_paused:
                self._on_sleep(member)

    async def _send_canary(self, member: Member) -> None:
        """Ask for one token, so that no client has to sit out a stall to find it still there."""
        if await self.ask_for_token(member):
            member.health.generated()
            member.sync()

    async def ask_for_token(self, member: Member, credentials: bytes = b"") -> bool:
        """Return whether it generated one. A 4xx counts too, since it shows no stall."""
        body: dict[str, object] = {"prompt": "Hi", "max_tokens": 1}
        if member.cards:
            body["model"] = next(iter(member.cards))
        with contextlib.suppress(OSError):
            page = await self.pool.fetch(
                member.endpoint,
                "/v1/completions",
                credentials or self.credentials,
                CANARY_TIMEOUT,
                msgspec.json.encode(body),
            )
            return page.status < 500
        return False

"""The blocks that prefill backends keep for decoders, and how each such lease comes to its end.

    The decoder shows a token, or its whole answer    at once
    The handle was never sent                         when a decoder has been told to free it
    Nobody knows what became of it                    after vLLM's own lease time

A decoder waits in silence for a frozen prefill backend. So while one has leases and nothing to
compute, it is asked for a token now and then, and the stall judge is told that one is due.

A decoder that is frozen or paused renews no lease, and would wake to read another prompt's blocks.
So its transfers are given up before their leases can expire. A fleet's pause ends the legs at once,
or their blocks could be pulled after the weights have changed.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Coroutine
from typing import Any

import msgspec

from lbproxy.dispatch.contract import KvTransferParams
from lbproxy.dispatch.tickets import Dispatcher
from lbproxy.fleet.fleet import Scope
from lbproxy.fleet.health import STRIKES, State
from lbproxy.fleet.member import Member
from lbproxy.fleet.prober import READ_TIMEOUT
from lbproxy.fleet.stalls import Activity, report_interval
from lbproxy.scheduler.backend import Backend
from lbproxy.upstream.pool import Unreachable

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0  # vLLM's `kv_lease_duration`.
REST_SECONDS = 60.0
ABSENCE_SECONDS = 10.0
HANDSHAKE_SECONDS = 1.0
_QUIET_SWEEPS = 3
_REPORTER = -1  # Workers count from 0.


class PinnedBlocks:
    def __init__(self, dispatcher: Dispatcher, stall_timeout: float) -> None:
        self.resting: set[Backend] = set()
        """Prefill backends that return no handles, and get no legs for now."""
        self._dispatcher, self._fleet, self._loop = dispatcher, dispatcher.fleet, dispatcher.loop
        self._interval = report_interval(stall_timeout / 2)
        self._awaited: Counter[Member] = Counter()
        self._absent_since: dict[Member, float] = {}
        self._without_handle: Counter[Backend] = Counter()
        self._canaries: dict[Member, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sweeper: asyncio.TimerHandle | None = None
        self._fleet.change_listeners.append(self._end_held_legs)

    def begin(self, source: Member) -> None:
        """The backend has returned a handle."""
        self._without_handle.pop(source.backend, None)
        source.leases += 1
        self._awaited[source] += 1
        self._sweeper = self._sweeper or self._loop.call_later(self._interval, self._sweep)

    def pulled(self, source: Member) -> None:
        self._awaited[source] -= 1
        self._end(source)

    def lapse(self, source: Member) -> None:
        self._awaited[source] -= 1
        self._loop.call_later(LEASE_SECONDS, self._end, source)

    def free(
        self, source: Member, handle: KvTransferParams, decoder: Member, credentials: bytes
    ) -> None:
        self._awaited[source] -= 1
        self._start(self._free(source, handle, decoder, credentials))

    def note_no_handle(self, source: Member) -> None:
        backend = source.backend
        self._without_handle[backend] += 1
        if self._without_handle[backend] == 1:
            log.warning(
                "Prefill backend %s returned no handle, so prompts are not split through it. "
                "It needs --kv-transfer-config with NixlConnector.",
                source.name,
            )
        if self._without_handle[backend] == STRIKES:
            self.resting.add(backend)
            self._loop.call_later(REST_SECONDS, self._end_rest, backend)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._sweeper:
            self._sweeper.cancel()

    def _end(self, source: Member) -> None:
        source.leases -= 1

    def _end_held_legs(self, member: Member) -> None:
        if member.admin_paused and member.legs:
            self._fleet.abandon(member, Scope.TRANSFERS)

    def _end_rest(self, backend: Backend) -> None:
        self.resting.discard(backend)
        del self._without_handle[backend]

    async def _free(
        self, source: Member, handle: KvTransferParams, first: Member, credentials: bytes
    ) -> None:
        """Only a decoder can free blocks, which it does for a request that it refuses."""
        fit = self._fleet.scheduler.backend_set.group(next(iter(source.cards or ()), None)).members
        decoders = [first, *(self._fleet.by_name[backend.name] for backend in fit)]
        expires = handle.made_at + LEASE_SECONDS
        for decoder in dict.fromkeys(decoders) if self._loop.time() < expires else ():
            try:
                if await self._tell(decoder, handle, credentials):
                    return self._end(source)
            except Unreachable:
                continue
            except OSError:
                pass
            break  # It may have got the handle.
        self._loop.call_at(expires, self._end, source)
        return None

    async def _tell(self, decoder: Member, handle: KvTransferParams, credentials: bytes) -> bool:
        notice = {
            "model": "lbproxy frees these blocks",
            "messages": [{"role": "user", "content": "."}],
            # A server that takes any model's name still refuses this, and generates nothing.
            "max_tokens": 2**31 - 1,
            "kv_transfer_params": msgspec.Raw(handle.params),
        }
        prober, body = self._fleet.prober, msgspec.json.encode(notice)
        page = await prober.pool.fetch(
            decoder.endpoint, "/v1/chat/completions", credentials, READ_TIMEOUT, body, once=True
        )
        was_refused = page.status in (400, 404)
        if was_refused and decoder not in self._canaries:
            # A decoder that has yet to meet the prefill backend tells it only at its next step.
            self._canaries[decoder] = self._start(self._wake(decoder, credentials))
        return was_refused

    async def _wake(self, decoder: Member, credentials: bytes) -> None:
        await asyncio.sleep(HANDSHAKE_SECONDS)
        del self._canaries[decoder]
        if not decoder.backend.load:
            await self._fleet.prober.ask_for_token(decoder, credentials)

    def _sweep(self) -> None:
        self._awaited, activity = +self._awaited, {}
        for source in self._awaited:
            if source.health.state is State.DOWN:  # Its decoders notice that by themselves.
                continue
            activity[source.name] = Activity(oldest_stream=source.last_token)
            is_quiet = self._loop.time() - source.last_token > _QUIET_SWEEPS * self._interval
            if is_quiet and not source.backend.backlog and source not in self._canaries:
                self._canaries[source] = self._start(self._ask(source))
        self._dispatcher.report(activity, _REPORTER)
        self._check_decoders()
        self._sweeper = (
            self._loop.call_later(self._interval, self._sweep) if self._awaited else None
        )

    def _check_decoders(self) -> None:
        now, members = self._loop.time(), self._fleet.by_name.values() if self._awaited else ()
        self._absent_since = {m: self._absent_since.get(m, now) for m in members if is_absent(m)}
        for member, since in self._absent_since.items():
            if now - since >= ABSENCE_SECONDS:
                self._fleet.abandon(member, Scope.TRANSFERS)

    async def _ask(self, source: Member) -> None:
        if await self._fleet.prober.ask_for_token(source):
            source.last_token = self._loop.time()
        del self._canaries[source]

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def is_absent(member: Member) -> bool:
    return member.is_paused or member.health.misses > 0

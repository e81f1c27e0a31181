"""Counts the KV blocks that prefill backends have pinned for decoders, in `Member.leases`.

vLLM pins a prompt's blocks for a time that it calls a lease, and which a waiting decoder renews.

    If                                                 we count the blocks as free
    the decoder sends a token, or its whole answer     at once
    the handle was never sent                          once a decoder has been told to free them
    we do not know what became of the handle           once the lease has run out

A decoder waits in silence for a frozen prefill backend. So while an idle one has pinned blocks, we
ask it for a token now and then, and tell the stall judge to expect one.

A decoder that is frozen or paused renews no lease, and would wake to read another prompt's blocks.
So its transfers are given up before their leases can expire. An admin's pause ends prefill legs at
once, or their blocks could be pulled after the weights have changed.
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
SKIP_SECONDS = 60.0  # Until a backend that returns no handles is tried again.
ABSENCE_SECONDS = 10.0  # With a handle's greatest age of 15 s, this is still within one lease.
HANDSHAKE_SECONDS = 1.0  # For a decoder to connect to a prefill backend that is new to it.
_QUIET_SWEEPS = 3  # Without a token, before an idle prefill backend is asked for one.
_REPORTER = -1  # Our number in reports to the stall judge. Workers count from 0.


class PinnedBlocks:
    """Each `begin` is followed by one of `pulled`, `free` and `leave_to_expire`."""

    def __init__(self, dispatcher: Dispatcher, stall_timeout: float) -> None:
        self.skipped: set[Backend] = set()
        """Prefill backends that return no handles, and get no legs for now."""
        self._dispatcher, self._fleet, self._loop = dispatcher, dispatcher.fleet, dispatcher.loop
        self._interval = report_interval(stall_timeout / 2)
        self._awaited: Counter[Member] = Counter()  # Handles that are in use, by prefill backend.
        self._absent_since: dict[Member, float] = {}
        self._without_handle: Counter[Backend] = Counter()
        self._canaries: dict[Member, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._sweeper: asyncio.TimerHandle | None = None
        self._fleet.change_listeners.append(self._end_legs_in_pause)

    def begin(self, source: Member) -> None:
        """The backend has returned a handle."""
        self._without_handle.pop(source.backend, None)
        source.leases += 1
        self._awaited[source] += 1
        self._sweeper = self._sweeper or self._loop.call_later(self._interval, self._sweep)

    def pulled(self, source: Member) -> None:
        self._awaited[source] -= 1
        self._end(source)

    def leave_to_expire(self, source: Member) -> None:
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
            self.skipped.add(backend)
            self._loop.call_later(SKIP_SECONDS, self._stop_skipping, backend)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._sweeper:
            self._sweeper.cancel()

    def _end(self, source: Member) -> None:
        source.leases -= 1

    def _end_legs_in_pause(self, member: Member) -> None:
        if member.admin_paused and member.legs:
            self._fleet.abandon(member, Scope.TRANSFERS)

    def _stop_skipping(self, backend: Backend) -> None:
        self.skipped.discard(backend)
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
                if await self._send_free_request(decoder, handle, credentials):
                    return self._end(source)
            except Unreachable:
                continue
            except OSError:
                pass
            break  # It may have got the handle.
        self._loop.call_at(expires, self._end, source)
        return None

    async def _send_free_request(
        self, decoder: Member, handle: KvTransferParams, credentials: bytes
    ) -> bool:
        """Send the handle in a request that vLLM refuses. Return whether it did."""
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
        """Make an idle decoder take a step."""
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
                self._canaries[source] = self._start(self._send_canary(source))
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

    async def _send_canary(self, source: Member) -> None:
        if await self._fleet.prober.ask_for_token(source):
            source.last_token = self._loop.time()
        del self._canaries[source]

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def is_absent(member: Member) -> bool:
    """Whether it is paused or misses probes, and so may not be renewing its leases."""
    return member.is_paused or member.health.misses > 0

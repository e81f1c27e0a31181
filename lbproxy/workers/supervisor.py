"""Starts the worker processes, replaces those that die or freeze, and drains them."""

import asyncio
import contextlib
import logging
import socket
import subprocess
from collections.abc import Sequence

from lbproxy.dispatch.contract import Core
from lbproxy.fleet.fleet import Scope
from lbproxy.workers.buffer_ledger import new_ledger_file
from lbproxy.workers.host import Host

log = logging.getLogger(__name__)

START_SECONDS = 60.0
EXIT_SECONDS = 5.0  # How long a worker may overrun an order before it is killed.
RESTART_PAUSE = 0.2


class Workers:
    """Runs one worker for each listener.

    `command` gets the worker's number and the descriptors of its listener, its link and the buffer
    ledger as arguments, and `setup` on its standard input.

    Each worker has a listener of its own, which stays open here: connections that arrive while
    it is being replaced wait for its successor.
    """

    def __init__(
        self,
        command: Sequence[str],
        setup: bytes,
        listeners: Sequence[socket.socket],
        core: Core,
    ) -> None:
        self._command, self._setup, self._core = command, setup, core
        self._listeners = listeners
        self._hosts: dict[int, Host] = {}
        self._keepers: list[asyncio.Task[None]] = []
        self._drain: tuple[float, float] | None = None
        self._ledger = new_ledger_file(len(listeners))

    async def start(self) -> None:
        for number in range(len(self._listeners)):
            self._hosts[number] = Host(number, self._core)
            self._keepers.append(asyncio.create_task(self._keep(number)))
        async with asyncio.timeout(START_SECONDS):
            for number in self._hosts:
                await self._hosts[number].is_listening.wait()

    def abandon(self, backend: str, scope: Scope, answer_ids: Sequence[str]) -> None:
        for host in self._hosts.values():
            host.worker.abandon(backend, scope, [*answer_ids])

    def configure(self, setup: bytes) -> None:
        self._setup = setup
        for host in self._hosts.values():
            host.worker.configure(setup)

    async def drain(self, notice: float, timeout: float) -> None:
        self._drain = (notice, timeout)
        for host in self._hosts.values():
            host.worker.drain(*self._drain)
        # Idle workers stay until all are done, so that the port goes on answering.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout + EXIT_SECONDS):
                for host in list(self._hosts.values()):
                    await host.is_drained.wait()

    async def close(self) -> None:
        for host in self._hosts.values():
            host.link.close()
        await asyncio.wait(self._keepers, timeout=EXIT_SECONDS)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        self._ledger.close()

    async def _keep(self, number: int) -> None:
        while True:
            host, status = self._hosts[number], None
            try:
                if not self._drain:
                    status = await self._run(number, host)
            except OSError as error:
                log.error("Cannot start worker %d: %s", number, error)
            finally:
                host.release_all()
            if self._drain:
                self._listeners[number].close()
                return
            log.warning("Worker %d ended with status %s; starting another", number, status)
            self._hosts[number] = Host(number, self._core)
            self._hosts[number].is_listening = host.is_listening
            await asyncio.sleep(RESTART_PAUSE)

    async def _run(self, number: int, host: Host) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (self._listeners[number].fileno(), theirs.fileno(), self._ledger.fileno())
            process = await asyncio.create_subprocess_exec(
                *self._command,
                *map(str, (number, *descriptors)),
                stdin=subprocess.PIPE,
                pass_fds=descriptors,
            )
        try:
            await host.link.open(ours)
            if self._drain:
                host.worker.drain(*self._drain)
            assert process.stdin is not None
            process.stdin.write(self._setup)  # It holds keys, so it stays off the command line.
            process.stdin.close()
            await host.link.closed.wait()
            if self._drain:
                await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        return await process.wait()

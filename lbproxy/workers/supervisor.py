"""Starts the worker processes, replaces those that die or freeze, and drains them."""

import asyncio
import contextlib
import logging
import socket
import subprocess
from collections.abc import Sequence

from lbproxy.dispatch.contract import Core
from lbproxy.fleet.fleet import Scope
from lbproxy.workers import link
from lbproxy.workers.host import Host

log = logging.getLogger(__name__)

START_SECONDS = 60.0
EXIT_SECONDS = 5.0  # How long a worker may overrun an order before it is killed.
RESTART_PAUSE = 0.2


class Workers:
    """`command` is completed with the descriptors of a listener and a link, and reads `setup`.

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
        self._drain: link.Drain | None = None

    async def start(self) -> None:
        for number in range(len(self._listeners)):
            self._hosts[number] = Host(number, self._core)
            self._keepers.append(asyncio.create_task(self._keep(number)))
        async with asyncio.timeout(START_SECONDS):
            for number in self._hosts:
                await self._hosts[number].listening.wait()

    def abandon(self, backend: str, scope: Scope, answer_ids: Sequence[str]) -> None:
        for host in self._hosts.values():
            host.link.send(link.Abandon(backend, scope, [*answer_ids]))

    def configure(self, setup: bytes) -> None:
        self._setup = setup
        for host in self._hosts.values():
            host.link.send(link.Configure(setup))

    async def drain(self, notice: float, timeout: float) -> None:
        self._drain = link.Drain(notice, timeout)
        for host in self._hosts.values():
            host.link.send(self._drain)
        # Idle workers stay until all are done, so that the port goes on answering.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout + EXIT_SECONDS):
                for host in list(self._hosts.values()):
                    await host.drained.wait()

    async def close(self) -> None:
        for host in self._hosts.values():
            host.link.close()
        await asyncio.wait(self._keepers, timeout=EXIT_SECONDS)
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self, number: int) -> None:
        while True:
            host, status = self._hosts[number], None
            try:
                if not self._drain:
                    status = await self._run(self._listeners[number], host)
            except OSError as error:
                log.error("Cannot start worker %d: %s", number, error)
            finally:
                host.release_all()
            if self._drain:
                self._listeners[number].close()
                return
            log.warning("Worker %d ended with status %s; starting another", number, status)
            self._hosts[number] = Host(number, self._core)
            self._hosts[number].listening = host.listening
            await asyncio.sleep(RESTART_PAUSE)

    async def _run(self, listener: socket.socket, host: Host) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = (listener.fileno(), theirs.fileno())
            process = await asyncio.create_subprocess_exec(
                *self._command, *map(str, descriptors), stdin=subprocess.PIPE, pass_fds=descriptors
            )
        try:
            await host.link.open(ours)
            if self._drain:
                host.link.send(self._drain)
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

"""A worker process: `python -m lbproxy.workers.worker NUMBER LISTENER LINK LEDGER`."""

import asyncio
import pickle
import signal
import socket
import sys

import uvloop

from lbproxy.app import Relay, prepare_process
from lbproxy.fleet.fleet import Scope
from lbproxy.settings import Settings
from lbproxy.workers.buffer_ledger import BufferLedger
from lbproxy.workers.calls import CoreCalls, WorkerCalls
from lbproxy.workers.link import Link
from lbproxy.workers.remote import RemoteCore


class Worker(WorkerCalls):
    """Relays traffic until its link closes, and does what the core tells it."""

    def __init__(self, settings: Settings, listener: socket.socket, ledger: BufferLedger) -> None:
        self._link = Link(self, WorkerCalls, CoreCalls)
        self._core = RemoteCore(self._link)
        self._relay = Relay(settings, listener, self._core, ledger)
        self._drains: list[asyncio.Task[None]] = []  # A second may hasten the first.

    async def run(self, link_end: socket.socket) -> None:
        await self._link.open(link_end)
        await self._relay.start()
        self._core.calls.listening()
        await self._link.closed.wait()
        await self._relay.drain(0, 0)
        await self._relay.close()

    def abandon(self, backend: str, scope: Scope, answer_ids: list[str]) -> None:
        # A lease that came just before must first have become an open request.
        asyncio.get_running_loop().call_soon(self._relay.abandon, backend, scope, answer_ids)

    def configure(self, setup: bytes) -> None:
        self._relay.configure(pickle.loads(setup))

    def drain(self, notice: float, timeout: float) -> None:
        self._drains.append(asyncio.create_task(self._drain(notice, timeout)))

    async def _drain(self, notice: float, timeout: float) -> None:
        await self._relay.drain(notice, timeout)
        self._core.calls.drained()


async def _work(settings: Settings, number: int, listener: int, link: int, ledger: int) -> None:
    worker = Worker(settings, socket.socket(fileno=listener), BufferLedger(ledger, number))
    await worker.run(socket.socket(fileno=link))


def main() -> None:
    # A terminal or a supervisor may signal the whole group; the parent says when to stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    settings = pickle.load(sys.stdin.buffer)
    prepare_process(settings)
    uvloop.run(_work(settings, *map(int, sys.argv[1:])))


if __name__ == "__main__":
    main()

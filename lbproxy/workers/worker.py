"""The main program of a worker process: `python -m lbproxy.workers.worker LISTENER LINK`."""

import asyncio
import pickle
import signal
import socket
import sys

import uvloop

from lbproxy.app import Relay, prepare_process
from lbproxy.settings import Settings
from lbproxy.workers.link import Drain, Drained, Listening
from lbproxy.workers.remote import RemoteCore


async def work(settings: Settings, listener: socket.socket, link: socket.socket) -> None:
    core = RemoteCore()
    relay = Relay(settings, listener, core)
    core.abandon_listeners.append(relay.abandon)
    core.setup_listeners.append(lambda setup: relay.configure(pickle.loads(setup)))

    async def drain(order: Drain) -> None:
        await relay.drain(order.notice, order.timeout)
        core.link.send(Drained())

    drains = []  # A second order may hasten the first.
    core.drain_listeners.append(lambda order: drains.append(asyncio.create_task(drain(order))))
    await core.link.open(link)
    await relay.start()
    core.link.send(Listening())
    await core.link.closed.wait()
    await relay.drain(0, 0)
    await relay.close()


def main() -> None:
    # A terminal or a supervisor may signal the whole group; the parent says when to stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    settings = pickle.load(sys.stdin.buffer)
    prepare_process(settings)
    listener, link = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
    uvloop.run(work(settings, listener, link))


if __name__ == "__main__":
    main()

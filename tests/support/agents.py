"""More conversations than a simulated server's cache holds, over real sockets."""

import asyncio
import contextlib
from collections import Counter
from itertools import count

from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.server import MODEL, Condition, SimulatedServer
from tests.scheduler.harness import text


def turn(name, number=0, **fields):
    messages = [{"role": "user", "content": text(name, 5000)}]
    messages += [{"role": "user", "content": "Go on."}] * number
    return {"model": MODEL, "messages": messages, "max_tokens": 10, **fields}


@contextlib.asynccontextmanager
async def small_server():
    server = SimulatedServer(EngineSpec(28_000, slowdown=0.5))
    await server.become(Condition.RUNNING)
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        await server.become(Condition.KILLED)


class Agents:
    def __init__(self, proxies, stream):
        self.statuses, self.going_on = Counter(), True
        self.done = asyncio.gather(*(self._work(name, proxies, stream) for name in range(9)))

    async def _work(self, name, proxies, stream):
        for number in count():
            proxy = proxies[(name + number) % len(proxies)]
            self.statuses[(await proxy.post(turn(name, number, stream=stream))).status] += 1
            if not self.going_on:
                return

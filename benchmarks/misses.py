"""What it costs to explain cache misses: `python -m benchmarks.misses`. It takes a minute.

One proxy is switched back and forth between explaining them and taking every prompt for tiny. Two
processes would differ by more than that, in how their memory happens to lie.
"""

import json
import random
import sys
from collections.abc import Iterator
from itertools import count
from signal import SIGUSR1, SIGUSR2
from statistics import median
from typing import Any

import uvloop

from benchmarks.client import Client
from benchmarks.processes import Process, free_ports, start_standin, urls

ROUNDS, TURNS = 30, 20
SWITCHABLE = """
import signal
from lbproxy.cli import main
from lbproxy.vllm import prompt_hash

for number, tiny in ((signal.SIGUSR1, prompt_hash.TINY_TOKENS), (signal.SIGUSR2, 10**9)):
    signal.signal(number, lambda *_, tiny=tiny: setattr(prompt_hash, "TINY_TOKENS", tiny))
main()
"""
WORDS = [*"the of and request model cache token server because function value".split(), "\n"]  # noqa: SIM905

Message = dict[str, Any]


def text(chars: int) -> str:
    return " ".join(random.choices(WORDS, k=chars // 6))


def said(chars: int) -> list[Message]:
    return [{"role": role, "content": text(chars)} for role in ("assistant", "user")]


def called(chars: int) -> list[Message]:
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": text(200)}}
    result = {"role": "tool", "tool_call_id": "1", "content": text(chars)}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}, result]


def bodies(system: int, tools: int, history: list[Message], *, clock: bool) -> Iterator[bytes]:
    """One conversation's turns, each a little longer than the last."""
    instructions = text(system)
    functions = [{"function": {"name": f"f{n}", "description": text(1000)}} for n in range(tools)]
    messages = [{"role": "user", "content": text(400)}, *history]
    for turn in count():
        messages += said(40)
        first = {"role": "system", "content": f"{turn * clock}. {instructions}"}
        body = {"model": "m", "tools": functions, "messages": [first, *messages]}
        yield json.dumps(body).encode()


def repeat(make: Any, chars: int, times: int) -> list[Message]:
    return [message for _ in range(times) for message in make(chars)]


SHAPES = {
    "400 KB in two texts": lambda: (200_000, 0, said(100_000)),
    "400 KB, an agent with 30 tools": lambda: (15_000, 30, repeat(called, 3200, 100)),
    "400 KB in 3,000 short messages": lambda: (2000, 0, repeat(said, 100, 1500)),
    "32 KB in 40 messages": lambda: (800, 0, repeat(said, 700, 19)),
}


async def cpu_of(proxy: Process, client: Client, requests: list[bytes], signal: int) -> float:
    proxy.popen.send_signal(signal)
    await client.post(requests[0])
    before = proxy.cpu_seconds(parent_only=True)
    for body in requests[1:]:
        assert (await client.post(body)).status == 200
    return (proxy.cpu_seconds(parent_only=True) - before) / (len(requests) - 1)


async def compare(proxy: Process, client: Client, shape: Any, *, clock: bool) -> str:
    costs = []
    for number in range(ROUNDS):
        cost = {}
        for signal in (SIGUSR1, SIGUSR2) if number % 2 else (SIGUSR2, SIGUSR1):
            turns = bodies(*shape(), clock=clock)
            cost[signal] = await cpu_of(proxy, client, [next(turns) for _ in range(TURNS)], signal)
        costs.append((cost[SIGUSR1], cost[SIGUSR2]))
    added = median(on / off - 1 for on, off in costs)
    return f"{added:+.1%} on {median(off for _, off in costs) * 1e6:.0f} µs"


async def main() -> None:
    port, *backends = free_ports(5)
    settings = {"LBPROXY_BACKENDS": ",".join(urls(backends)), "LBPROXY_PORT": str(port)}
    with (
        await start_standin(backends, 1),
        Process([sys.executable, "-c", SWITCHABLE, "serve"], **settings) as proxy,
    ):
        await proxy.answers(port, "/ready")
        client = await Client.connect(port)
        for name, shape in SHAPES.items():
            for clock in (False, True):
                result = await compare(proxy, client, shape, clock=clock)
                print(f"{name}, {'with a clock' if clock else 'all hits'}: {result}", flush=True)


if __name__ == "__main__":
    uvloop.run(main())

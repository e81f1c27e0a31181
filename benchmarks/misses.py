"""What it costs to explain cache misses: `python -m benchmarks.misses`. It takes half a minute.

Two proxies take the same requests in turns. One takes every prompt for tiny, and so explains none.
"""

import json
import random
import sys
from collections.abc import Iterator
from itertools import count
from statistics import median
from typing import Any

import uvloop

from benchmarks.client import Client
from benchmarks.processes import Process, free_ports, start_lbproxy, start_standin, urls

ROUNDS, TURNS = 12, 40
WITHOUT = (
    "import lbproxy.vllm.prompt_hash as hashing; hashing.TINY_TOKENS = 10**9;"
    "from lbproxy.cli import main; main()"
)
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


async def start_without(backends: list[str]) -> tuple[Process, int]:
    (port,) = free_ports(1)
    settings = {"LBPROXY_BACKENDS": ",".join(backends), "LBPROXY_PORT": str(port)}
    process = Process([sys.executable, "-c", WITHOUT, "serve"], **settings)
    await process.answers(port, "/ready")
    return process, port


async def cpu_of(proxy: Process, client: Client, requests: list[bytes]) -> float:
    before = proxy.cpu_seconds(parent_only=True)
    for body in requests:
        assert (await client.post(body)).status == 200
    return (proxy.cpu_seconds(parent_only=True) - before) / len(requests)


async def main() -> None:
    with await start_standin(ports := free_ports(4), 1):
        proxies = [await start_lbproxy(urls(ports)), await start_without(urls(ports))]
        with proxies[0][0], proxies[1][0]:
            pairs = [(proxy, await Client.connect(port)) for proxy, port in proxies]
            for name, shape in SHAPES.items():
                for clock in (False, True):
                    costs = []
                    for number in range(ROUNDS):
                        turns, order = bodies(*shape(), clock=clock), 1 if number % 2 else -1
                        requests = [next(turns) for _ in range(TURNS)]
                        costs.append([await cpu_of(*p, requests) for p in pairs[::order]][::order])
                    print(
                        f"{name}, {'with a clock' if clock else 'all hits'}: "
                        f"{median(on / off - 1 for on, off in costs):+.1%} on "
                        f"{median(off for _, off in costs) * 1e6:.0f} µs",
                        flush=True,
                    )


if __name__ == "__main__":
    uvloop.run(main())

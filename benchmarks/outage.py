"""Breaks one of your real vLLM servers under steady traffic, and reports what clients saw.

    python -m benchmarks.outage http://127.0.0.1:8001 http://127.0.0.1:8002 --model NAME \\
        --fault 'kill -9 1234' --mend './start-vllm 8002'

The commands must act on the last server. LBPROXY_STALL_TIMEOUT is set by --stall-timeout.
"""

import argparse
import asyncio
import itertools
import json
import time
from collections import Counter

import uvloop

from benchmarks.client import Client, get, metric
from benchmarks.processes import start_lbproxy

CLIENTS = 4
TOKENS = 16
WARM_UP_SECONDS = 10


class Traffic:
    def __init__(self, proxy: int, model: str) -> None:
        self._proxy, self._model, self._numbers = proxy, model, itertools.count()
        self.endings, self.slowest, self.running = Counter[str](), 0.0, True

    async def send(self) -> None:
        while self.running:
            messages = [{"role": "user", "content": f"Count up from {next(self._numbers)}."}]
            body = {"model": self._model, "messages": messages, "stream": True}
            body |= {"max_tokens": TOKENS, "ignore_eos": True}
            client, started = await Client.connect(self._proxy), time.monotonic()
            answer = await client.post(json.dumps(body).encode())
            client.transport.close()
            if answer.whole and b'"finish_reason":"length"' in answer.body:
                self.endings["whole"] += 1
                self.slowest = max(self.slowest, time.monotonic() - started)
            elif b'"finish_reason":"abort"' in answer.body:
                self.endings["aborted by vLLM"] += 1
            else:
                self.endings["cut after output" if b'"choices"' in answer.body else "failed"] += 1
            await asyncio.sleep(0.1)


async def seconds_until(proxy: int, backend: str, states: tuple[str, ...]) -> float:
    started = time.monotonic()
    async with asyncio.timeout(600):
        while True:
            members = json.loads((await get(proxy, "/admin/status")).body)["backends"]
            if next(each["state"] for each in members if each["url"] == backend) in states:
                return time.monotonic() - started
            await asyncio.sleep(0.05)


async def shell(command: str) -> None:
    if await (await asyncio.create_subprocess_shell(command)).wait():
        raise SystemExit(f"{command!r} failed")


async def run(servers: list[str], model: str, fault: str, mend: str, stall_timeout: float) -> None:
    process, proxy = await start_lbproxy(servers, stall_timeout=stall_timeout)
    with process:
        traffic, victim = Traffic(proxy, model), servers[-1]
        clients = asyncio.gather(*(traffic.send() for _ in range(CLIENTS)))
        await asyncio.sleep(WARM_UP_SECONDS)
        usual = traffic.slowest
        while not await metric(proxy, "backend_inflight", victim):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await shell(fault)
        out = await seconds_until(proxy, victim, ("down", "ejected", "stalled", "asleep"))
        await asyncio.sleep(stall_timeout + 5)
        await shell(mend)
        back = await seconds_until(proxy, victim, ("up", "trial"))
        await seconds_until(proxy, victim, ("up",))
        traffic.running = False
        await clients
        print(
            f"requests: {dict(traffic.endings)}, moved: {await metric(proxy, 'retries_total'):.0f}"
        )
        print(f"out of use after {out:.1f} s, in use again {back:.1f} s after the mend command")
        print(f"slowest whole answer: {traffic.slowest:.1f} s, against {usual:.1f} s before")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+")
    parser.add_argument("--model", required=True)
    parser.add_argument("--fault", required=True, help="a shell command")
    parser.add_argument("--mend", required=True, help="a shell command")
    parser.add_argument("--stall-timeout", type=float, default=10)
    uvloop.run(run(**vars(parser.parse_args())))

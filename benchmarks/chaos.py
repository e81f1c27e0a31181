"""Sends traffic while backends fail and clients misbehave, and checks the proxy's promises.

Each round breaks two of three backends, in ways drawn from the seed, and mends them. Every answer's
text is checked. With --split there are two prefill backends as well, of which each round breaks
none, one or both. Exits 1 if a promise is broken.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks import standin
from benchmarks.client import Answer, Client, get, metric
from benchmarks.processes import Process, free_ports, start_lbproxy, start_standin, urls
from lbproxy.disagg.splitter import Verdict

CLIENTS = 48
TOKEN_GAP = 0.002
STALL_TIMEOUT = 1.0
HANGS = ("frozen", "stopped")
FAULTS = ("killed", "401", "404", "500", "503", "dropping", "dying", *HANGS)
MAX_GROWTH_MIB = 10  # The allocator keeps and returns some 5 MiB as large answers come and go.
PROMPTS = 2000  # With no repeats, the tables of cache misses would fill for too long.
ALLOWED = ("whole", "client left")


class Chaos:
    def __init__(self, seed: int, requests: int, ledger: Path | None) -> None:
        self.seed, self.unsent, self.requests = seed, requests, requests
        self.ports, self.prefillers = free_ports(3), free_ports(2 if ledger else 0)
        self.ledger = ledger
        self.backends: dict[int, Process] = {}
        self.endings, self.faults = Counter[str](), Counter[str]()

    async def start(self, port: int) -> None:
        if self.ledger is None:
            self.backends[port] = await start_standin([port], TOKEN_GAP)
            return
        arguments = map(str, (TOKEN_GAP, port, self.ledger))
        self.backends[port] = Process([sys.executable, "-m", "benchmarks.standin_pair", *arguments])
        await self.backends[port].answers(port)

    async def break_backends(self, proxy: int) -> None:
        rng = random.Random(self.seed)
        deck: list[str] = []
        while self.unsent > 0:
            healthy, *victims = rng.sample(self.ports, 3)
            while not await metric(proxy, "backend_up", urls([healthy])[0]):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            deck = deck or rng.sample(FAULTS, len(FAULTS))  # Every fault soon has its turn.
            first = deck.pop()
            faults = [first, rng.choice(HANGS if first in HANGS and rng.random() < 0.7 else FAULTS)]
            hangs = sum(fault in HANGS for fault in faults)
            self.faults["two hanging"] += hangs == 2
            for port in self.prefillers:
                if rng.random() < 0.3:
                    victims, faults = [*victims, port], [*faults, rng.choice(FAULTS)]
                    hangs = max(hangs, faults[-1] in HANGS)
            for port, fault in zip(victims, faults, strict=True):
                await self._inflict(port, fault)
            await asyncio.sleep(rng.uniform(0.1, 0.8) + hangs * rng.uniform(0.5, 2) * STALL_TIMEOUT)
            await asyncio.gather(*map(self._mend, victims, faults))
            await asyncio.sleep(rng.uniform(0.1, 0.5))

    async def _inflict(self, port: int, fault: str) -> None:
        self.faults[f"prefill {fault}" if port in self.prefillers else fault] += 1
        if fault == "killed":
            self.backends[port].kill()
        elif fault == "stopped":
            os.kill(self.backends[port].pid, signal.SIGSTOP)
        else:
            await get(port, f"/mode/{fault}")

    async def _mend(self, port: int, fault: str) -> None:
        if fault == "killed":
            await self.start(port)
        os.kill(self.backends[port].pid, signal.SIGCONT)
        await get(port, "/mode/sound")

    async def send_traffic(self, proxy: int, number: int) -> None:
        rng, client = random.Random(f"{self.seed} {number}"), await Client.connect(proxy)
        while self.unsent > 0:
            self.unsent -= 1
            luck, stream = rng.random(), rng.random() < 0.7
            stalls = stream and luck < 0.001
            tokens = 2 * standin.BURST if stalls else rng.randint(1, 30)
            seed = rng.randrange(10**6)
            ending = rng.randrange(PROMPTS)
            text = b"%d " % (ending % 50) * 400 + b"%04d " % ending * 200
            ended = client.post(
                b'{"model":"m","max_tokens":%d,"seed":%d,' % (tokens, seed),
                b'"stream":%b,' % (b"true" if stream else b"false"),
                b'"messages":[{"role":"user","content":"%b"}]}' % text,
            )
            if stalls:
                client.transport.pause_reading()
                await asyncio.sleep(rng.uniform(0.1, 2 * STALL_TIMEOUT))
                client.transport.resume_reading()
            if not stalls and luck < 0.05:
                await asyncio.sleep(rng.uniform(0, 0.01))
                self.endings["client left"] += 1
            else:
                await asyncio.wait([ended], timeout=30)
                words = range(seed + 1, seed + 1 + tokens) if stream else None
                self.endings[_judge(client.answer, words) if ended.done() else "hung"] += 1
                if client.answer.whole:
                    continue
            client.transport.abort()
            client = await Client.connect(proxy)
        client.transport.close()

    async def sample_memory(self, proxy: Process) -> list[float]:
        """The least memory seen in each quarter of the run; buffers come and go above it."""
        quarters = [float("inf")] * 4
        while self.unsent > 0:
            quarter = min(3, 4 * (self.requests - self.unsent) // self.requests)
            quarters[quarter] = min(quarters[quarter], proxy.memory_mib())
            await asyncio.sleep(0.1)
        return quarters


def _judge(answer: Answer, words: range | None) -> str:
    body = answer.body
    if answer.status != 200:
        return f"failed before output ({answer.status})"
    if words is None:
        return "whole" if answer.whole and body == standin.ANSWER else "wrong"
    if not (answer.whole and body.endswith(standin.DONE)) or b'"error"' in body:
        return "cut"
    events = b",".join(body.removesuffix(standin.DONE).split(b"data: ")[1:])
    choices = [event["choices"][0] for event in json.loads(b"[%b]" % events)]
    text = "".join(choice["delta"]["content"] for choice in choices)
    reasons = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    is_right = text == "".join(f" {word}" for word in words) and reasons == ["length"]
    return "whole" if is_right else "wrong"


async def run(seed: int, requests: int, workers: int, ledger: Path | None) -> bool:
    chaos = Chaos(seed, requests, ledger)
    try:
        for port in (*chaos.ports, *chaos.prefillers):
            await chaos.start(port)
        proxy, port = await start_lbproxy(
            # A small cache, so that the index is full before memory is compared.
            [f"{url}?cache_tokens=50000" for url in urls(chaos.ports)]
            + [f"{url}?cache_tokens=50000&role=prefill" for url in urls(chaos.prefillers)],
            split_threshold=100,
            stall_timeout=STALL_TIMEOUT,
            health_interval=0.2,
            workers=workers,
            backend_api_key="k",
        )
        with proxy:
            descriptors_before = proxy.descriptors()
            memory, *_ = await asyncio.gather(
                chaos.sample_memory(proxy),
                chaos.break_backends(port),
                *(chaos.send_traffic(port, number) for number in range(CLIENTS)),
            )
            await asyncio.sleep(6)  # Idle connections to the backends expire.
            counts = {
                name: await metric(port, name)
                for name in ("backend_inflight", "backend_pending_tokens", "queue_depth")
            }
            descriptors, retries = proxy.descriptors(), await metric(port, "retries_total")
            resumed = await metric(port, "resumes_total", "resumed")
            splits = {v.value: await metric(port, "splits_total", v) for v in Verdict if ledger}
    finally:
        for backend in chaos.backends.values():
            backend.kill()
    print(f"faults: {dict(chaos.faults)}\nrequests: {dict(chaos.endings)}")
    print(f"retries: {retries:.0f}, of which resumed streams: {resumed:.0f}")
    print(f"counts at the end: {counts}\ndescriptors: {descriptors_before} -> {descriptors}")
    print("MiB by quarter:", *(f"{mib:.1f}" for mib in memory))
    promises = {
        "every answer is whole and right": set(chaos.endings) <= {*ALLOWED},
        "every count is 0": not any(counts.values()),
        # Each backend may have a connection for its probes and another for its reads.
        "descriptors are flat": descriptors <= descriptors_before + 2 * len(chaos.backends),
        # A split fleet has a second index, which takes longer to fill.
        "memory is flat": memory[3] <= memory[2 if ledger else 1] + MAX_GROWTH_MIB,
    }
    if ledger:
        handles = Counter((await asyncio.to_thread(ledger.read_bytes)).split())
        print(
            f"handles sent: {len(handles)}\nsplits:", *(f"{v}={n:.0f}" for v, n in splits.items())
        )
        promises["handles were sent, and none twice"] = set(handles.values()) == {1}
    for promise, kept in promises.items():
        print("kept:  " if kept else "BROKEN:", promise)
    return all(promises.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=120_000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--split", action="store_true")
    args = parser.parse_args()
    with tempfile.NamedTemporaryFile() as file:
        ledger = Path(file.name) if args.split else None
        passed = uvloop.run(run(args.seed, args.requests, args.workers, ledger))
    raise SystemExit(0 if passed else 1)

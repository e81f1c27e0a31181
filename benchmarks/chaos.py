"""Sends traffic while backends fail and clients misbehave, and checks the proxy's promises.

Each round breaks two of three backends, in ways drawn from the seed, and mends them. At most one
of the two hangs, since a request moves only once for a stall. Exits 1 if a promise is broken.
"""

import argparse
import asyncio
import os
import random
import signal
from collections import Counter

import uvloop

from benchmarks import standin
from benchmarks.client import Answer, Client, get, metric
from benchmarks.processes import Process, free_ports, start_lbproxy, start_standin, urls

CLIENTS = 48
TOKEN_GAP = 0.002
STALL_TIMEOUT = 1.0
HANGS = ("frozen", "stopped")
FAULTS = ("killed", "500", "503", "dropping", "dying", *HANGS)
MAX_GROWTH_MIB = 10  # The allocator keeps and returns some 5 MiB as large answers come and go.
ALLOWED = ("whole", "cut visibly", "client left")


class Chaos:
    def __init__(self, seed: int, requests: int) -> None:
        self.seed, self.unsent, self.requests = seed, requests, requests
        self.ports = free_ports(3)
        self.backends: dict[int, Process] = {}
        self.endings, self.faults = Counter[str](), Counter[str]()

    async def break_backends(self, proxy: int) -> None:
        rng = random.Random(self.seed)
        deck: list[str] = []
        while self.unsent > 0:
            healthy, *victims = rng.sample(self.ports, 3)
            while not await metric(proxy, "backend_up", urls([healthy])[0]):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            deck = deck or rng.sample(FAULTS, len(FAULTS))  # Every fault soon has its turn.
            faults = [deck.pop(), rng.choice([f for f in FAULTS if f not in HANGS])]
            for port, fault in zip(victims, faults, strict=True):
                await self._inflict(port, fault)
            await asyncio.sleep(rng.uniform(0.1, 2.5 if faults[0] in HANGS else 0.8))
            await asyncio.gather(*map(self._mend, victims, faults))
            await asyncio.sleep(rng.uniform(0.1, 0.5))

    async def _inflict(self, port: int, fault: str) -> None:
        self.faults[fault] += 1
        if fault == "killed":
            self.backends[port].kill()
        elif fault == "stopped":
            os.kill(self.backends[port].pid, signal.SIGSTOP)
        else:
            await get(port, f"/mode/{fault}")

    async def _mend(self, port: int, fault: str) -> None:
        if fault == "killed":
            self.backends[port] = await start_standin([port], TOKEN_GAP)
        os.kill(self.backends[port].pid, signal.SIGCONT)
        await get(port, "/mode/sound")

    async def send_traffic(self, proxy: int, number: int) -> None:
        rng, client = random.Random(f"{self.seed} {number}"), await Client.connect(proxy)
        while self.unsent > 0:
            self.unsent -= 1
            luck, stream = rng.random(), rng.random() < 0.7
            stalls = stream and luck < 0.001
            tokens = standin.BURST if stalls else rng.randint(1, 8)
            text = b"%d " % rng.randrange(50) * 400 + rng.randbytes(500).hex().encode()
            ended = client.post(
                b'{"model":"m","max_tokens":%d,"stream":%b,"messages":[{"role":"user","content":"%b"}]}'
                % (tokens, b"true" if stream else b"false", text)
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
                expected = standin.EVENT * tokens + standin.DONE if stream else standin.ANSWER
                self.endings[_judge(client.answer, expected) if ended.done() else "hung"] += 1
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


def _judge(answer: Answer, expected: bytes) -> str:
    if answer.status == 200 and answer.whole and answer.body == expected:
        return "whole"
    if answer.status != 200 or not answer.body.startswith(standin.EVENT):
        return f"failed before output ({answer.status})"
    rest = answer.body.replace(standin.EVENT, b"")
    ours = not answer.whole and rest.startswith(b'data: {"error"') and standin.DONE not in rest
    return "cut visibly" if ours or rest == standin.DIED + standin.DONE else "cut unseen"


async def run(seed: int, requests: int, workers: int) -> bool:
    chaos = Chaos(seed, requests)
    try:
        for port in chaos.ports:
            chaos.backends[port] = await start_standin([port], TOKEN_GAP)
        proxy, port = await start_lbproxy(
            urls(chaos.ports), stall_timeout=STALL_TIMEOUT, health_interval=0.2, workers=workers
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
    finally:
        for backend in chaos.backends.values():
            backend.kill()
    print(f"faults: {dict(chaos.faults)}\nrequests: {dict(chaos.endings)}\nretries: {retries:.0f}")
    print(f"counts at the end: {counts}\ndescriptors: {descriptors_before} -> {descriptors}")
    print("MiB by quarter:", *(f"{mib:.1f}" for mib in memory))
    promises = {
        "no request failed before output, hung or was cut unseen": set(chaos.endings) <= {*ALLOWED},
        "every count is 0": not any(counts.values()),
        # Each backend may have a connection for its probes and another for its reads.
        "descriptors are flat": descriptors <= descriptors_before + 2 * len(chaos.ports),
        "memory is flat": memory[3] <= memory[1] + MAX_GROWTH_MIB,
    }
    for promise, kept in promises.items():
        print("kept:  " if kept else "BROKEN:", promise)
    return all(promises.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=120_000)
    parser.add_argument("--workers", type=int, default=1)
    raise SystemExit(0 if uvloop.run(run(**vars(parser.parse_args()))) else 1)

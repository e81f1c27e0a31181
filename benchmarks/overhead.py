"""What a proxy costs: CPU per request and per event, and memory per stream.

The proxy has one core to itself; the clients and four stand-in backends share another. Peers are
measured too if they are on PATH. Compare figures from one run only.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial, reduce
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import standin
from benchmarks.client import Client
from benchmarks.processes import Process, free_ports, start_lbproxy, start_standin, urls

PEER_COMMANDS = {
    "smg": "smg launch --disable-tokenizer-autoload --max-concurrent-requests 0 --log-level warn",
    "vllm-router": "vllm-router --worker-startup-check-interval 1 --log-level error",
}
HAPROXY = """
global
  nbthread 1
  maxconn 9000
listen fleet
  mode http
  bind 127.0.0.1:{port}
  balance leastconn
  option http-no-delay
"""
CONNECTIONS = 32
CONVERSATIONS = 64
SECONDS = 2.0
TURNS, TURN_SECONDS = 10, 0.25
KEYS = (b"key-of-a", b"key-of-b")
TENANTS = "".join(
    f"[tenants.{name}]\nrequests_per_minute = 100_000_000\ntokens_per_minute = 1_000_000_000_000\n"
    for name in "ab"
)
_PROSE = "a long prompt is mostly plain words and some code " * 5
_WORDS = [*_PROSE.split(), '"key":', "\n", "naïve"]
_CORES = sorted(os.sched_getaffinity(0))
_numbers = itertools.count()

Figures = dict[str, float]
Table = dict[str, Figures]  # By proxy.


@contextlib.asynccontextmanager
async def proxy_before_standins(
    name: str, gap: float = 1, backends: int = 4, **settings: object
) -> AsyncIterator[tuple[Process, int]]:
    ports = free_ports(backends)
    with await start_standin(ports, gap, _CORES[0]), contextlib.ExitStack() as stack:
        if name == "lbproxy":
            process, port = await start_lbproxy(urls(ports), _CORES[-1], **settings)
        elif name == "lbproxy+tenants":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            (file := Path(folder, "tenants.toml")).write_text(TENANTS)
            keys = (b"a:%b,b:%b" % KEYS).decode()
            process, port = await start_lbproxy(
                urls(ports), _CORES[-1], api_keys=keys, tenants_file=file
            )
        elif name == "haproxy":
            process, port = await start_haproxy(ports)
        else:
            port, metrics_port = free_ports(2)
            flags = (
                f"{PEER_COMMANDS[name]} --policy cache_aware --host 127.0.0.1 --port {port} "
                f"--prometheus-host 127.0.0.1 --prometheus-port {metrics_port} --worker-urls"
            )
            variables = {"TOKIO_WORKER_THREADS": "1", "HF_HUB_OFFLINE": "1"}
            process = Process([*flags.split(), *urls(ports)], _CORES[-1], **variables)
            await process.answers(port)
            await asyncio.sleep(1)  # They answer before they have registered every backend.
        with process:
            yield process, port


async def start_haproxy(backends: list[int]) -> tuple[Process, int]:
    (port,) = free_ports(1)
    servers = "".join(f"  server s{each} 127.0.0.1:{each}\n" for each in backends)
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "haproxy.cfg")).write_text(HAPROXY.format(port=port) + servers)
        process = Process(["haproxy", "-f", str(config)], _CORES[-1])
        await process.answers(port)
    return process, port


def conversation(seed: int, size: int, messages: int) -> bytes:
    """A body up to the end of its last message's text, which each request then varies."""
    rng, words = random.Random(seed), size // messages // 5
    roles = ["system", *["user", "assistant"] * messages][:messages]
    turns = [{"role": role, "content": " ".join(rng.choices(_WORDS, k=words))} for role in roles]
    body = {"model": "m", "messages": turns}
    return json.dumps(body, ensure_ascii=False).encode().removesuffix(b'"}]}')


async def requests(names: list[str], size: int, messages: int = 2, **options: int) -> Table:
    """The proxies take short turns: a shared machine's speed drifts by a third within seconds."""
    bodies = [conversation(seed, size, messages) for seed in range(CONVERSATIONS)]

    async def load(clients: list[Client], seconds: float) -> list[float]:
        times, deadline = [], time.monotonic() + seconds

        async def work(client: Client) -> None:
            while (started := time.monotonic()) < deadline:
                answer = await client.post(random.choice(bodies), b' %d"}]}' % next(_numbers))
                times.append(time.monotonic() - started)
                if answer.body != standin.ANSWER:
                    raise RuntimeError(f"the answer was {answer.status}: {answer.body[:200]!r}")

        await asyncio.gather(*map(work, clients))
        return times

    async def turn(process: Process, clients: list[Client]) -> Figures:
        before = process.cpu_seconds(), process.cpu_seconds(parent_only=True)
        count = len(await load(clients, TURN_SECONDS))
        figures = {"CPU µs": (process.cpu_seconds() - before[0]) * 1e6 / count}
        if "workers" in options:
            in_scheduler = process.cpu_seconds(parent_only=True) - before[1]
            figures["scheduler µs"] = in_scheduler * 1e6 / count
        latency = median(await load(clients[:1], TURN_SECONDS / 5))
        return figures | {"latency µs": latency * 1e6, "MiB": process.memory_mib()}

    async with contextlib.AsyncExitStack() as stack:
        proxies = {}
        for name in names:
            process, port = await stack.enter_async_context(proxy_before_standins(name, **options))
            clients = [await Client.connect(port, KEYS[n % 2]) for n in range(CONNECTIONS)]
            await load(clients, SECONDS / 2)
            proxies[name] = process, clients
        turns = defaultdict(list)
        for name in names * TURNS:
            turns[name].append(await turn(*proxies[name]))
        return {name: medians(figures) for name, figures in turns.items()}


def one_by_one(
    measure: Callable[..., Awaitable[Figures]], *arguments: float
) -> Callable[[list[str]], Awaitable[Table]]:
    """Streams cannot take turns: they would have to stop in between."""

    async def measure_all(names: list[str]) -> Table:
        table = {}
        for name in names:
            try:
                table[name] = await measure(name, *arguments)
            except RuntimeError as error:
                if name.startswith("lbproxy"):
                    raise
                print(f"{name} failed: {error}")
        return table

    return measure_all


def medians(runs: list[Figures]) -> Figures:
    return {key: median(run[key] for run in runs) for key in runs[0]}


async def streams(
    name: str, count: int, gap: float, start: asyncio.Barrier | None = None, **settings: str
) -> Figures:
    prompt = conversation(0, 1000, 2)
    async with proxy_before_standins(name, gap, **settings) as (process, port):
        clients = []
        for number in range(count):
            clients.append(await Client.connect(port, KEYS[number % 2]))
            clients[-1].post(prompt, b' %d"}],"stream":true,"max_tokens":9999}' % number)
        async with asyncio.timeout(60):
            while not all(client.answer.parts for client in clients):  # noqa: ASYNC110
                await asyncio.sleep(0.1)

        def events() -> float:
            return sum(sum(map(len, c.answer.parts)) for c in clients) / len(standin.EVENT)

        if start:
            await start.wait()
            await asyncio.sleep(SECONDS / 2)  # The first touch of memory would blur a ratio.
        cpu, earlier = process.cpu_seconds(), events()
        await asyncio.sleep(3 * SECONDS if start else SECONDS)
        cpu, relayed = process.cpu_seconds() - cpu, events() - earlier
        for answer in (client.answer for client in clients):
            rest = reduce(lambda body, event: body.replace(event, b""), standin.WORDS, answer.body)
            if not any(event.startswith(rest) for event in standin.WORDS):
                raise RuntimeError(f"a stream with status {answer.status} held {rest[:80]!r}")
        figures = {"CPU µs": cpu * 1e6 / relayed, "MiB": process.memory_mib()}
        for client in clients:
            client.transport.abort()
        return figures


async def answers(name: str, start: asyncio.Barrier | None = None, **settings: str) -> Figures:
    """Whole answers of 300 events, 25 ms apart, to prompts of 32 KB."""
    bodies = [conversation(seed, 32_000, 40) for seed in range(CONVERSATIONS)]

    async def ask(client: Client, number: int, events: int) -> None:
        await asyncio.sleep(number / 200)
        end = b' %d"}],"stream":true,"max_tokens":%d}' % (next(_numbers), events)
        answer = await client.post(bodies[number % CONVERSATIONS], end)
        if answer.body.count(b"word") != events:
            raise RuntimeError(f"{name} answered {answer.status}: {answer.body[:200]!r}")

    async with proxy_before_standins(name, 0.025, **settings) as (process, port):
        clients = [await Client.connect(port, KEYS[n % 2]) for n in range(100 if start else 300)]
        for events in (300 if start else 1, 300):  # The first touch of memory would blur a ratio.
            if start:
                await start.wait()
            before = process.cpu_seconds()
            await asyncio.gather(*(ask(each, n, events) for n, each in enumerate(clients)))
        return {"CPU µs": (process.cpu_seconds() - before) * 1e6 / len(clients)}


async def resume_modes(measure: Callable[..., Awaitable[Figures]], *modes: str) -> Table:
    """All at once on the one core, so that they meet the same drift."""
    order = random.sample(modes, len(modes))  # It counts for 3%.
    start = asyncio.Barrier(len(modes))
    figures = await asyncio.gather(*(measure(start=start, resume=mode) for mode in order))
    return dict(zip(order, figures, strict=True))


COMPARISON = {
    "1 KB request": lambda names: requests(names, 1000),
    "32 KB request": lambda names: requests(names, 32_000, 40),
    "400 KB request": lambda names: requests(names, 400_000),
    "event, 1,000 streams": one_by_one(streams, 1000, 0.04),
    "event, 5,000 streams": one_by_one(streams, 5000, 1),
    "whole answer": one_by_one(answers),
}
GROWTH = {
    "400 KB request": lambda names: requests(names, 400_000),
    "4 MB request": lambda names: requests(names, 4_000_000),
    "event, 900 streams": one_by_one(streams, 900, 0.1),
    "event, 9,000 streams": one_by_one(streams, 9000, 1),
    "1 KB, 100 backends": lambda names: requests(names, 1000, backends=100),
    "1 KB, 1,000 backends": lambda names: requests(names, 1000, backends=1000),
    "1 KB, 2 workers": lambda names: requests(names, 1000, workers=2),
    "32 KB, 2 workers": lambda names: requests(names, 32_000, 40, workers=2),
}
RESUME = {
    "event, 300 streams": (partial(streams, "lbproxy", 300, 0.04), "off", "auto"),
    "event, 1,000 streams": (partial(streams, "lbproxy", 1000, 0.12), "off", "auto"),
    "whole answer": (partial(answers, "lbproxy"), "off", "auto", "exact"),
}


def compare_resume_modes(only: str, repeats: int) -> None:
    for workload in (name for name in RESUME if only in name):
        rounds = [uvloop.run(resume_modes(*RESUME[workload])) for _ in range(repeats)]
        for mode in sorted(rounds[0].keys() - {"off"}):
            ratios = [each[mode]["CPU µs"] / each["off"]["CPU µs"] for each in rounds]
            runs = " ".join(f"{ratio:.3f}" for ratio in ratios)
            print(f"{workload:22}{mode:6}{median(ratios):6.3f} of off; runs: {runs}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--growth", action="store_true", help="lbproxy alone: ten times the job, and two workers"
    )
    parser.add_argument("--only", default="", help="run the workloads whose names hold this")
    parser.add_argument("--resume", action="store_true", help="lbproxy alone, in each RESUME mode")
    args = parser.parse_args()
    peers = filter(shutil.which, [*PEER_COMMANDS, "haproxy"])
    names = ["lbproxy"] if args.growth else ["lbproxy", "lbproxy+tenants", *peers]
    os.sched_setaffinity(0, _CORES[:1])
    if args.resume:
        compare_resume_modes(args.only, args.repeats)
        return
    for workload, measure in (GROWTH if args.growth else COMPARISON).items():
        if args.only not in workload:
            continue
        runs = defaultdict(list)
        for _ in range(args.repeats):
            for name, figures in uvloop.run(measure(names)).items():
                runs[name].append(figures)
        for name, results in runs.items():
            cells = (f"{value:8.1f} {key}" for key, value in medians(results).items())
            print(f"{workload:22}{name:16}", *cells, flush=True)


if __name__ == "__main__":
    main()

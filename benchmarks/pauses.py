"""How long the event loop is held by large jobs, and what background work costs.

A pause is the slowest of back-to-back `/health` calls while the job runs, so it is an upper bound.
"""

import asyncio
import contextlib
import shutil
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

import uvloop

from benchmarks.client import Client, get, metric
from benchmarks.processes import Process, free_ports, start_lbproxy, start_standin, urls

FLEET = 1000
BODIES = {
    "30 MB of tiny messages": (b'{"role":"user","content":"a"},', 30_000_000),
    "64 MiB of tiny messages": (b'{"role":"user","content":"a"},', 67_000_000),
    "64 MiB of zeros": (b"0,", 67_000_000),
    "22 MB of nested lists": (b"[[[[[[[[]]]]]]]],", 22_000_000),
    "0.5 MB of nested lists": (b"[[[[[[[[]]]]]]]],", 524_000),
    "8 MB of long numbers": (b'{"name":%b},' % (b"9" * 640), 8_300_000),
    "0.5 MB of keys in a tool call": (
        b'{"name":{%b}},' % b",".join(b'"%d":0' % n for n in range(55_000, 0, -1)),
        540_000,
    ),
    "6.6 MB of long floats, and NaN": (b"0.%b," % (b"1" * 90) * 999 + b"NaN,", 6_600_000),
    "1 MB of long floats, and NaN": (b"0.%b," % (b"1" * 90) * 999 + b"NaN,", 1_000_000),
    "0.5 MB of empty messages": (b"{},", 524_000),
    "1 MB of nested lists": (b"[[[[[[[[]]]]]]]],", 1_000_000),
    "8 MB of lone surrogates": (b'"%b",' % (b"\\ud800" * 1000), 8_000_000),
    "64 MiB of lone surrogates": (b'"%b",' % (b"\\ud800" * 1000), 67_000_000),
    "24 MiB of one text with an emoji": (b'"%b\\ud83d\\ude00",' % (b"a" * 25_000_000), 25_000_020),
    "24 MiB of escapes": (b'"%b",' % (b"\\u00e9\\n" * 1000), 25_000_000),
    "8 MB of escapes": (b'"%b",' % (b"\\u00e9\\n" * 1000), 8_300_000),
    "64 MiB of escapes": (b'"%b",' % (b"\\u00e9\\n" * 1000), 67_000_000),
}


async def longest_pause(port: int, job: Awaitable[object]) -> float:
    client, running, longest = await Client.connect(port), asyncio.ensure_future(job), 0.0
    while not running.done():
        started = time.perf_counter()
        await client.get("/health")
        longest = max(longest, time.perf_counter() - started)
    await running
    return longest * 1000


async def reaches(port: int, name: str, value: float) -> None:
    async with asyncio.timeout(60):
        while await metric(port, name) != value:  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def bodies(**settings: object) -> None:
    """Under a tenant's terms, a body that the proxy cannot check gets 400."""
    ports = free_ports(1)
    with await start_standin(ports, 1):
        process, port = await start_lbproxy(urls(ports), **settings)
        with process:
            for name, (unit, size) in BODIES.items():
                body = b'{"messages":[%b0],"model":"m"}' % (unit * (size // len(unit)))
                answer = (await Client.connect(port)).post(body)
                print(f"{name}: {await longest_pause(port, answer):.0f} ms")
                assert answer.result().status in ((200, 400) if settings else (200,))


async def large_fleet(folder: Path) -> None:
    ports, listing = free_ports(FLEET + 1), folder / "backends"
    listing.write_text("\n".join(urls(ports[:FLEET])))
    with await start_standin(ports, 1):
        process, port = await start_lbproxy([f"file://{listing}"])
        with process:
            await asyncio.sleep(45)  # Until every backend's pages have been read once.
            cpu = process.cpu_seconds()
            await asyncio.sleep(20)
            print(f"probing {FLEET} backends: {(process.cpu_seconds() - cpu) / 20:.1%} of a core")
            print(f"no change: {await longest_pause(port, asyncio.sleep(3)):.1f} ms")
            for count in (FLEET + 1, FLEET) * 2:
                listing.write_text("\n".join(urls(ports[:count])))
                print(f"to {count} backends: {await longest_pause(port, asyncio.sleep(3)):.1f} ms")
                assert await metric(port, "backend_up") == count
            print(f"a scrape: {await longest_pause(port, get(port, '/metrics')):.1f} ms")


async def replicas() -> None:
    backend, redis_port = free_ports(2)
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(redis_port), "--save", ""]
    with contextlib.ExitStack() as stack:
        stack.enter_context(Process(redis))
        stack.enter_context(await start_standin([backend], 1))
        url = f"redis://127.0.0.1:{redis_port}"
        (one, port), (two, peer) = [
            await start_lbproxy(urls([backend]), redis_url=url) for _ in "12"
        ]
        stack.enter_context(one), stack.enter_context(two)
        await asyncio.sleep(2)
        delays = []
        for _ in range(100):
            client, started = await Client.connect(port), time.perf_counter()
            client.post(b'{"model":"m","prompt":"Hi","stream":true,"max_tokens":99}')
            await reaches(peer, "backend_load", 1)
            seen = time.perf_counter()
            client.transport.abort()
            await reaches(peer, "backend_load", 0)
            delays += [seen - started, time.perf_counter() - seen]
        print(f"a replica sees another's load within {max(delays) * 1000:.0f} ms")


async def main() -> None:
    await bodies()
    if shutil.which("redis-server"):
        await replicas()
    with tempfile.TemporaryDirectory() as folder:
        (tenants := Path(folder, "tenants.toml")).write_text('[tenants.default]\ncache = "c"')
        print("With a tenants file and a salt:")
        await bodies(tenants_file=tenants)
        await large_fleet(Path(folder))


if __name__ == "__main__":
    uvloop.run(main())

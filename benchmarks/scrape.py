"""How much a scrape, or the dashboard, delays other requests: `python -m benchmarks.scrape`.

A pause is the slowest of back-to-back `/health` calls while the page is read by another process.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.client import Client
from benchmarks.pauses import longest_pause
from benchmarks.processes import Process, free_ports, start_lbproxy, start_standin, urls

TENANTS, MODELS, FLEET, CLIENTS = 5000, 10, 1000, 20
READ = "import sys, urllib.request as r; input(); print(len(r.urlopen(sys.argv[1]).read()))"
CHAT = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: proxy\r\nx-tenant-id: tenant-%d\r\n"
    b'Content-Length: 28\r\n\r\n{"model":"m%d","prompt":"Hi"}'
)


def peak_mib(proxy: Process) -> float:
    status = Path(f"/proc/{proxy.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


async def measure(name: str, proxy: Process, port: int, url: str) -> None:
    pipe, pauses, memory = asyncio.subprocess.PIPE, [], peak_mib(proxy)
    for _ in range(3):
        reader = await asyncio.create_subprocess_exec(
            sys.executable, "-c", READ, url, stdin=pipe, stdout=pipe
        )
        await asyncio.sleep(0.3)  # Its start must not compete with the proxy.
        began, reading = time.monotonic(), asyncio.ensure_future(reader.communicate(b"\n"))
        pauses.append(f"{await longest_pause(port, reading):.0f}")
    print(
        f"{name}: {int(reading.result()[0]) / 1e6:.1f} MB in {time.monotonic() - began:.2f} s, "
        f"longest pauses {', '.join(pauses)} ms, {peak_mib(proxy) - memory:.0f} MiB more at peak",
        flush=True,
    )


async def use_every_model(port: int, tenants: range) -> None:
    client = await Client.connect(port)
    for tenant in tenants:
        for model in range(MODELS):
            assert (await client.send(CHAT % (tenant, model))).status == 200


async def many_tenants(folder: Path) -> None:
    tables = "".join(f"[tenants.tenant-{number}]\n" for number in range(TENANTS))
    (tenants := folder / "tenants.toml").write_text(f"version = 1\n{tables}")
    (metrics,), models = free_ports(1), "&".join(f"model=m{n}" for n in range(MODELS))
    with await start_standin(ports := free_ports(1), 1):
        proxy, port = await start_lbproxy(
            [f"{urls(ports)[0]}?{models}"], tenants_file=tenants, metrics_port=metrics
        )
        with proxy:
            shares = (range(first, TENANTS, CLIENTS) for first in range(CLIENTS))
            await asyncio.gather(*(use_every_model(port, share) for share in shares))
            print(f"{TENANTS} tenants, idle: {await longest_pause(port, asyncio.sleep(6)):.0f} ms")
            for at, path in ((port, "metrics"), (port, "admin/status"), (metrics, "metrics")):
                where = "/" + path + " on its own port" * (at == metrics)
                await measure(where, proxy, port, f"http://127.0.0.1:{at}/{path}")


async def large_fleet() -> None:
    with await start_standin(ports := free_ports(1), 1):
        proxy, port = await start_lbproxy([f"{urls(ports)[0]}?ranks={FLEET}"], health_interval=600)
        with proxy:
            print(f"{FLEET} backends, idle: {await longest_pause(port, asyncio.sleep(11)):.0f} ms")
            for path in ("metrics", "admin/status"):
                await measure(f"/{path}", proxy, port, f"http://127.0.0.1:{port}/{path}")


async def main() -> None:
    await large_fleet()
    with tempfile.TemporaryDirectory() as folder:
        await many_tenants(Path(folder))


if __name__ == "__main__":
    uvloop.run(main())

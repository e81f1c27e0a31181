"""Starts proxies and stand-in backends on loopback, and reads what they use. Linux only."""

import asyncio
import contextlib
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.client import get

LBPROXY = (sys.executable, "-m", "lbproxy", "serve")
_ROOT = Path(__file__).parents[1]
_unused_ports = random.sample(range(10_000, 32_000), 22_000)  # Below those that clients are given.


def free_ports(count: int) -> list[int]:
    ports: list[int] = []
    while len(ports) < count:
        port = _unused_ports.pop()
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
    return ports


def urls(ports: Sequence[int]) -> list[str]:
    return [f"http://127.0.0.1:{port}" for port in ports]


class Process:
    def __init__(self, command: Sequence[str], core: int | None = None, **variables: str) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LBPROXY_")}
        self.popen = subprocess.Popen(
            command if core is None else ["taskset", "-c", str(core), *command],
            env=inherited | {"PYTHONPATH": str(_ROOT)} | variables,
            cwd=_ROOT / "benchmarks",  # Away from any .env.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.pid = self.popen.pid

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        if self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.popen.wait()

    def family(self) -> list[int]:
        pids = []
        for entry in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.getpgid(int(entry)) == self.pid:
                    pids.append(int(entry))
        return pids

    def cpu_seconds(self, *, parent_only: bool = False) -> float:
        pids = [self.pid] if parent_only else self.family()
        tasks = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in tasks) / 1e9

    def memory_mib(self) -> float:
        pages = sum(int(Path(f"/proc/{p}/statm").read_text().split()[1]) for p in self.family())
        return pages * resource.getpagesize() / 2**20

    def descriptors(self) -> int:
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in self.family())

    async def answers(self, port: int, path: str = "/health") -> None:
        deadline = time.monotonic() + 60
        while self.popen.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if (await get(port, path)).status == 200:
                    return
            await asyncio.sleep(0.05)
        self.kill()
        raise RuntimeError(f"{self.popen.args!r:.200} did not start")


async def start_standin(ports: Sequence[int], gap: float, core: int | None = None) -> Process:
    process = Process([sys.executable, "-m", "benchmarks.standin", *map(str, (gap, *ports))], core)
    await process.answers(ports[-1])
    return process


async def start_lbproxy(
    backends: Sequence[str], core: int | None = None, **settings: object
) -> tuple[Process, int]:
    (port,) = free_ports(1)
    settings |= {"backends": ",".join(backends), "port": port}
    process = Process(
        LBPROXY, core, **{f"LBPROXY_{k.upper()}": str(v) for k, v in settings.items()}
    )
    await process.answers(port, "/ready")
    return process, port

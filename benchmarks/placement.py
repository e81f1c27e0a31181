"""Compares the strategies on the built-in workloads, in the simulator. See docs/performance.md.

python benchmarks/placement.py
"""

import json
import subprocess
import sys
from statistics import geometric_mean

STRATEGIES = ("adaptive", "prefix-hash", "least-load", "round-robin")
WORKLOADS = ("chat", "agents", "tenants", "documents", "bursts", "unshared", "straggler")


def simulate(*options: str) -> list[dict[str, float]]:
    command = [sys.executable, "-m", "lbproxy", "simulate", "--json", *options]
    rows: list[dict[str, float]] = json.loads(
        subprocess.run(command, check=True, capture_output=True).stdout
    )
    return rows


def show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def cell(row: dict[str, float]) -> str:
    return f"{row['hit_rate']:.0%}, {row['ttft_mean'] * 1000:,.0f} ms"


if __name__ == "__main__":
    show("Workload", *STRATEGIES)
    ratios = []
    for workload in WORKLOADS:
        rows = simulate("--workload", workload, "--strategy", *STRATEGIES)
        ratios.append([row["ttft_mean"] / rows[0]["ttft_mean"] for row in rows])
        show(f"`{workload}`", *map(cell, rows))
    show(
        "TTFT over adaptive's",
        *(f"{geometric_mean(each):.2f}" for each in zip(*ratios, strict=True)),
    )
    show("Three replicas", "Alone", "With Redis")
    for workload in WORKLOADS[:3]:
        options = ("--workload", workload, "--strategy", "adaptive", "--replicas", "3")
        show(f"`{workload}`", *(cell(simulate(*options, *more)[0]) for more in ((), ("--redis",))))

"""Simulates 8 GPUs unsplit, split for every prompt, and split by the default rule.

python benchmarks/split.py [LOAD...] [agents]

A load plays the workload `mixed` at that rate. docs/split.md has the results.
"""

import sys
from dataclasses import replace
from statistics import fmean
from typing import Any

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.scenarios import SCENARIOS
from lbproxy.tools.simulate.simulation import Simulation
from lbproxy.tools.simulate.swarm import generate_sessions, swarm
from lbproxy.tools.simulate.workload import Workload

GPUS = 8
SEEDS = (1, 2, 3)
WINDOW = (60, 240)
COLUMNS = {
    "TTFT mean, s": ("ttft_mean", "{:.2f}"),
    "TTFT p99, s": ("ttft_p99", "{:.1f}"),
    "ITL p99, s": ("itl_p99", "{:.3f}"),
    "Request, s": ("latency_mean", "{:.1f}"),
    "Tokens/s": ("tokens_per_second", "{:,.0f}"),
    "Hits": ("hit_rate", "{:.0%}"),
}


class Always(Splitter):
    """As a router does that knows no other way."""

    def is_long(self, *_: Any) -> bool:
        return True

    def _pays(self, *_: Any) -> bool:
        return True


def play(
    workloads: list[Workload], prefillers: int, rule: type[Splitter] = Splitter, **values: object
) -> dict[str, float]:
    policy = Settings.from_values(values).policy()

    def scheduler(clock: Clock) -> Scheduler:
        return Scheduler(policy, make_strategy("adaptive"), clock)

    cluster = Cluster([EngineSpec()] * GPUS, prefillers=prefillers, splitter=rule)
    runs = [Simulation(each, cluster, scheduler, 1).run().figures() for each in workloads]
    return {key: fmean(run[key] for run in runs) for key, _ in COLUMNS.values()}


def show(label: str, figures: dict[str, float]) -> None:
    cells = (form.format(figures[key]) for key, form in COLUMNS.values())
    print("|", " | ".join((label, *cells)), "|", flush=True)


def rules(load: float) -> None:
    built = [SCENARIOS["mixed"].build(seed, GPUS, round(8000 * load)) for seed in SEEDS]
    workloads = [replace(each.scaled(load), window=WINDOW) for each in built]
    show(f"{load:g} | unsplit", play(workloads, 0))
    for name, rule, pools in (("always", Always, range(3, 7)), ("default", Splitter, range(1, 5))):
        for pool in pools:
            show(f"{load:g} | {name}, {pool}+{GPUS - pool}", play(workloads, pool, rule))


def agents() -> None:
    workloads = [swarm(generate_sessions(seed), 56, 10, seed) for seed in SEEDS]
    for pool in (0, 2):
        for wait in ("off", "8m"):
            show(f"{pool}+{GPUS - pool} | {wait}", play(workloads, pool, max_cache_wait=wait))


if __name__ == "__main__":
    print("|", " | ".join(("", "", *COLUMNS)), "|")
    for word in sys.argv[1:] or ("0.5", "1", "1.5", "2.5", "agents"):
        agents() if word == "agents" else rules(float(word))

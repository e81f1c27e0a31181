"""Sets the simulator's `h100` engine beside measurements by others. See docs/simulator.md.

python benchmarks/calibrate.py [--fit]

They ran one vLLM server without a router, with and without an offload tier. `--fit` searches for
the engine's three fitted costs, on the rows without a tier alone, and takes two minutes.
"""

import sys
from dataclasses import replace
from functools import cache
from math import log
from random import Random
from statistics import fmean, median
from typing import NamedTuple

from lbproxy.scheduler.placement.adaptive import Adaptive
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.tools.simulate import swarm, workload
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.presets import H100
from lbproxy.tools.simulate.simulation import Simulation


class Row(NamedTuple):
    """One run: output tokens a second for each of two GPUs, and medians in seconds."""

    sessions: int
    throughput: float
    hit_rate: float
    between_tokens: float
    first_token: float


# github.com/zetxqx/thunderagent-original-verification, 24-thunder-pr3-lanes/REPORT.md
WITHOUT_TIER = [
    Row(4, 89, 0.96, 0.009, 0.4),
    Row(8, 153, 0.96, 0.013, 0.4),
    Row(12, 175, 0.93, 0.019, 0.5),
    Row(16, 142, 0.84, 0.036, 0.6),
    Row(20, 102, 0.56, 0.051, 1),
    Row(24, 61, 0.13, 0.152, 41),
    Row(32, 61, 0.11, 0.133, 126),
]
WITH_TIER = [
    Row(16, 195, 0.96, 0.029, 0.5),
    Row(24, 178, 0.96, 0.047, 16),
    Row(32, 167, 0.96, 0.047, 43),
    Row(48, 171, 0.95, 0.048, 82),
    Row(64, 168, 0.93, 0.049, 150),
    Row(80, 100, 0.62, 0.074, 356),
    Row(96, 57, 0.12, 0.116, 805),
    Row(128, 65, 0.13, 0.119, 1042),
    Row(192, 64, 0.12, 0.116, 1636),
]
GPUS, TIER_TOKENS, WINDOW, SEEDS = 2, 8_738_133, (300, 3600), (1, 2, 3)
FITTED = ("step_seconds", "context_token_seconds", "attention_seconds")
NO_ROUTER = Policy(max_queue=0)
workload.BLOCK_TOKENS = 2048  # Coarser blocks, for speed.


@cache
def sessions(seed: int) -> list[swarm.Session]:
    """As their report says: its context limit, answers and pauses, and no shared preamble."""
    random = Random(seed)

    def like_theirs(step: swarm.Step) -> swarm.Step:
        output = min(16_000, round(350 * random.lognormvariate(0, 1.35)) + 1)
        return step._replace(output_tokens=output, pause_before=1.7 * random.lognormvariate(0, 1.9))

    generated = swarm.generate_sessions(seed, longest_prompt=256_000)
    return [swarm.Session(0, [*map(like_theirs, each.steps)]) for each in generated]


def simulate(spec: EngineSpec, agents: int) -> Row:
    runs = []
    for seed in SEEDS:
        played = replace(swarm.swarm(sessions(seed), agents, 300, seed), window=WINDOW)
        cluster = Cluster([spec], metrics_seconds=60)
        results = Simulation(
            played, cluster, lambda c: Scheduler(NO_ROUTER, Adaptive(), c), seed
        ).run()
        figures = results.figures()
        gaps = ((s.finished - s.first_token) / s.output_tokens for s in results.samples)
        throughput = figures["tokens_per_second"] / GPUS
        runs.append((throughput, figures["hit_rate"], median(gaps), figures["ttft_p50"]))
    return Row(agents, *map(fmean, zip(*runs, strict=True)))


def error(spec: EngineSpec) -> float:
    pairs = [(simulate(spec, row.sessions), row) for row in WITHOUT_TIER]
    return fmean(
        log(ours.throughput / theirs.throughput) ** 2
        + (ours.hit_rate - theirs.hit_rate) ** 2
        + log(ours.between_tokens / theirs.between_tokens) ** 2 / 4
        for ours, theirs in pairs
    )


def fit(spec: EngineSpec) -> EngineSpec:
    """Change one cost at a time while that helps, in ever smaller steps."""
    least = error(spec)
    for factor in (1.3, 1.1):
        for name in FITTED:
            for step in (factor, 1 / factor):
                while True:
                    near = replace(spec, **{name: getattr(spec, name) * step})
                    if (tried := error(near)) >= least:
                        break
                    spec, least = near, tried
    print(*(f"{name}={getattr(spec, name):.2g}" for name in FITTED))
    return spec


def show(title: str, spec: EngineSpec, rows: list[Row]) -> None:
    print(f"{title}: sessions; then measured and simulated throughput, hit rate, ITL, TTFT")
    for theirs in rows:
        ours = simulate(spec, theirs.sessions)
        miss = ours.throughput / theirs.throughput - 1
        is_close = abs(miss) <= 0.25 and abs(ours.hit_rate - theirs.hit_rate) <= 0.15
        print(
            f"{theirs.sessions:4} | {theirs.throughput:4.0f} {ours.throughput:4.0f} {miss:+4.0%} |",
            f"{theirs.hit_rate:.2f} {ours.hit_rate:.2f} |",
            f"{theirs.between_tokens * 1000:4.0f} {ours.between_tokens * 1000:4.0f} ms |",
            f"{theirs.first_token:6.1f} {ours.first_token:6.1f} s",
            "" if is_close else "OFF",
            flush=True,
        )


if __name__ == "__main__":
    engine = fit(H100) if "--fit" in sys.argv else H100
    show("Fitted, without a tier", engine, WITHOUT_TIER)
    show("Not fitted, with a tier", replace(engine, offload_tokens=TIER_TOKENS), WITH_TIER)

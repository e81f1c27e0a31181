"""Shows what each term of the adaptive score is worth. docs/placement.md has the results.

python benchmarks/terms.py [TERM...]

Prints the simulated mean time to first token without the term, over that with it: where the term
does the most good, where it does the least, and overall. It takes two minutes.
"""

import math
import sys
from dataclasses import replace
from statistics import geometric_mean
from unittest.mock import patch

from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement import adaptive, first_tokens
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.scenarios import SCENARIOS
from lbproxy.tools.simulate.simulation import Simulation

BACKENDS, REQUESTS, LOAD, SEEDS = 8, 3000, 1.3, (1,)
WORKLOADS = ("chat", "straggler", "agents", "tenants", "documents", "bursts", "unshared")
CASES = [(name, 1) for name in (*WORKLOADS, "questions")]
CASES += [(name, 3) for name in ("chat", "sessions", "agents")]
WITHOUT = {
    "MOVE_COST": (adaptive, 1),
    "COMMON_HEAT": (adaptive, math.inf),
    "COPY_COST": (adaptive, 0),
    "LEAVING_COST": (adaptive, 0),
    "BACKLOG_COST": (adaptive, 0),
    "CROWD_COST": (adaptive, 0),
    "CROWD_EXPONENT": (adaptive, 0),
    "HOME_DISCOUNT": (adaptive, 0),
    "MAX_SLOWNESS": (first_tokens, 1),
}


def make_scheduler(clock: Clock) -> Scheduler:
    return Scheduler(Settings.from_values({}).policy(), adaptive.Adaptive(), clock)


def mean_wait(name: str, replicas: int) -> float:
    scenario, waits = SCENARIOS[name], []
    cluster = replace(Cluster.of(EngineSpec(), BACKENDS, scenario.slowdown), replicas=replicas)
    for seed in SEEDS:
        workload = scenario.build(seed, BACKENDS, REQUESTS).scaled(LOAD)
        results = Simulation(workload, cluster, make_scheduler, seed).run()
        waits.append(results.figures()["ttft_mean"])
    return geometric_mean(waits)


if __name__ == "__main__":
    usual = {case: mean_wait(*case) for case in CASES}
    for term in sys.argv[1:] or WITHOUT:
        module, value = WITHOUT[term]
        with patch.object(module, term, value):
            ratios = sorted((mean_wait(*case) / usual[case], *case) for case in CASES)
        ends = ("{:5.2f} {}, {} replicas".format(*end).ljust(32) for end in (ratios[-1], ratios[0]))
        overall = geometric_mean(ratio for ratio, *_ in ratios)
        print(f"{term:20}", *ends, f"{overall:.2f}", flush=True)

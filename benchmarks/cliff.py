"""Sets the simulated cliff beside one that others measured on H100s. See docs/simulator.md.

python benchmarks/cliff.py [STRATEGY...]

It follows their method: no admission, every session from its first turn, and means over the first
half hour. It takes half a minute.
"""

import sys
from statistics import fmean

from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate import swarm
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.presets import H100
from lbproxy.tools.simulate.simulation import Simulation
from lbproxy.tools.simulate.workload import Conversation, Workload

# github.com/zetxqx/thunderagent-original-verification, 13-llm-d-router-sweep
AGENTS, SECONDS = (48, 96, 128, 192, 256, 338), 1800
RATIOS = (0.45, 0.75, 0.87, 1.18, 1.48, 1.85)
HIT_RATES = (0.93, 0.73, 0.34, 0.04, 0.00, 0.00)
TOKENS_PER_SECOND = (2014, 1541, 1151, 1065, 999, 1050)
SEEDS = (1, 2)
CAPACITY = swarm.BACKENDS * H100.cache_tokens


def simulate(strategy: str, agents: int, seed: int) -> tuple[float, float, float]:
    def make_scheduler(clock: Clock) -> Scheduler:
        policy = Settings.from_values({"strategy": strategy, "max_cache_wait": "off"}).policy()
        return Scheduler(policy, make_strategy(strategy), clock)

    sessions = swarm.generate_sessions(seed)
    players = (
        swarm.Agent(sessions, seed + number / agents, swarm.LONGEST_PAUSE, midway=False)
        for number in range(agents)
    )
    workload = Workload([Conversation(0, agent) for agent in players], window=(0, SECONDS))
    cluster = Cluster.of(H100, swarm.BACKENDS)
    results = Simulation(workload, cluster, make_scheduler, seed).run()
    figures, played = results.figures(), fmean(each.prompt_tokens for each in results.samples)
    return agents * played / CAPACITY, figures["hit_rate"], figures["tokens_per_second"]


def show(name: str, *rows: tuple[float, ...]) -> None:
    for title, row in zip(("tokens over caches", "hit rate", "tokens a second"), rows, strict=True):
        cells = (f"{value:7,.0f}" if value > 10 else f"{value:7.2f}" for value in row)
        print(f"{name:12} {title:20}", *cells, flush=True)


if __name__ == "__main__":
    show("H100s", RATIOS, HIT_RATES, TOKENS_PER_SECOND)
    for name in sys.argv[1:] or ("adaptive",):
        runs = ([simulate(name, agents, seed) for seed in SEEDS] for agents in AGENTS)
        columns = [[*map(fmean, zip(*each, strict=True))] for each in runs]
        show(name, *zip(*columns, strict=True))

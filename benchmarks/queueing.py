"""Simulates what a queue in the proxy gains and costs. docs/queueing.md has the results.

python benchmarks/queueing.py [batch] [priority] [fairness] [order] [budget] [delay]

With `max_queue=0` nothing can wait in the proxy, which is the baseline.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import count
from random import Random
from typing import Any

from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.order import make_order
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.report import table
from lbproxy.tools.simulate.results import Results
from lbproxy.tools.simulate.scenarios import EMPTY, SCENARIOS, Scenario, batch_beside_chats
from lbproxy.tools.simulate.simulation import Simulation
from lbproxy.tools.simulate.workload import Turn, Workload, extend

BACKENDS = 8
REQUESTS = 12_000


class CountsEveryToken(Scheduler):
    """Sees no prefixes, so its budget counts cached tokens too."""

    def place(self, prompt: Prompt, *args: Any) -> Any:
        return super().place(Prompt(tokens=prompt.tokens, stream=True), *args)

    def enqueue(self, prompt: Prompt, *args: Any) -> Any:
        return super().enqueue(Prompt(tokens=prompt.tokens, stream=True), *args)


def play(
    workload: Workload,
    *,
    backends: int = BACKENDS,
    chunked: bool = True,
    kind: type[Scheduler] = Scheduler,
    **values: object,
) -> Results:
    settings = Settings.from_values(values)

    def make_scheduler(clock: Clock) -> Scheduler:
        strategy, order = make_strategy(settings.strategy), make_order(settings.queue_order)
        return kind(settings.policy(), strategy, clock, order)

    cluster = Cluster([EngineSpec(chunked_prefill=chunked)] * backends)
    return Simulation(workload, cluster, make_scheduler, seed=1).run()


def show(title: str, runs: dict[str, Results]) -> None:
    rows = [{"label": label} | results.figures() for label, results in runs.items()]
    print(f"{title}\n{table(rows)}\n", flush=True)


def built(name: str) -> Workload:
    return SCENARIOS[name].build(1, BACKENDS, REQUESTS)


def batch() -> None:
    runs = {
        f"{name}, {'' if stream else 'not '}streamed": play(
            batch_beside_chats(1, 1, stream=stream), backends=1, max_queue=limit
        )
        for stream in (True, False)
        for name, limit in (("no queue", 0), ("defaults", 10_000))
    }
    show("A batch job with 200 requests open, and a chat each second, on one backend", runs)


def priority() -> None:
    workload = built("priorities")
    urgent = Workload([c for c in workload.conversations if c.turns[0].prompt.priority < 0])
    runs = {"the urgent tenth alone": play(urgent), "no queue": play(workload, max_queue=0)}
    for cap, budget in ((0, 0), (0, 4096), (64, 4096), (32, 4096)):
        results = play(workload, max_backend_inflight=cap, prefill_budget=budget)
        runs[f"cap {cap or 'off'}, budget {budget or 'off'}"] = results
    show("Twice the fleet's capacity, a tenth of it urgent", runs)


def fairness() -> None:
    print("Requests a second, sent and served, from 20 s on until the traffic ends")
    for steady_share in (0.2, 0.4):

        def source(random: Random, _: int, share: float = steady_share) -> Iterator[list[Turn]]:
            for number in count():
                sender = Prompt(
                    stream=True, tenant="steady" if random.random() < share else "flood"
                )
                yield [Turn(extend(sender, number, 2000), 150)]

        workload = Scenario("", source, SCENARIOS["flood"].rate).build(1, BACKENDS, REQUESTS)
        seconds = workload.conversations[-1].start
        sent = Counter(requests[0].prompt.tenant for _, requests in workload.conversations)
        for limit in (0, 10_000):
            samples = play(workload, max_queue=limit).samples
            served = Counter(s.tenant for s in samples if 20 < s.finished < seconds)
            rates = (
                f"{tenant} {sent[tenant] / seconds:5.1f} -> {served[tenant] / (seconds - 20):4.1f}"
                for tenant in ("steady", "flood")
            )
            print("defaults" if limit else "no queue", *rates, sep="   ")
    print()


def order() -> None:
    workload = SCENARIOS["unshared"].build(1, BACKENDS, 4000).scaled(2.2)
    runs = {"no queue": play(workload, max_queue=0)}
    for name in ("first-come", "shortest-first"):
        runs[name] = play(workload, queue_order=name)
    show("A minute of overload, with prompts of very unequal length", runs)


def budget() -> None:
    for shared, rates in ((600, (40, 80)), (0, (20, 40))):

        def source(random: Random, _: int, shared: int = shared) -> Iterator[list[Turn]]:
            prefix = extend(EMPTY, "system", shared, system=True) if shared else EMPTY
            for number in count():
                yield [Turn(extend(prefix, number, 800 - shared), 100)]

        for rate in rates:
            workload = Scenario("", source, rate).build(1, BACKENDS, REQUESTS)
            # Under least-load, the two budgets differ in nothing but what they count.
            runs = {"no budget": play(workload, strategy="least-load")}
            for counted, kind in (("uncached", Scheduler), ("all", CountsEveryToken)):
                results = play(workload, kind=kind, strategy="least-load", prefill_budget=2048)
                runs[f"2,048 of {counted}"] = results
            show(f"{shared} of 800 tokens shared, {rate * BACKENDS} requests a second", runs)


def delay() -> None:
    def source(random: Random, _: int) -> Iterator[list[Turn]]:
        for number in count():
            yield [Turn(extend(EMPTY, number, random.randint(1000, 3000)), 150)]

    for rate in (6, 9):
        workload = Scenario("", source, rate).build(1, BACKENDS, REQUESTS // 2)
        runs = {
            f"chunked {'on' if chunked else 'off'}, factor {factor}": play(
                workload, chunked=chunked, prefill_delay_factor=factor
            )
            for chunked in (True, False)
            for factor in (0, 0.5, 1)
        }
        show(f"Unshared prompts of about 2,000 tokens, {rate * BACKENDS} a second", runs)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (batch, priority, fairness, order, budget, delay)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"{', '.join(unknown)}: expected any of {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        parts[name]()

"""`lbproxy simulate`: compares strategies and settings on a simulated fleet."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from lbproxy.observe.trace import tenant_label
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.queue.order import make_order
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings, SettingsError
from lbproxy.settings.schema import PREFIX
from lbproxy.tools.simulate import division, report, swarm, sweep
from lbproxy.tools.simulate.cluster import Cluster
from lbproxy.tools.simulate.misses import SimulatedMisses, prefill_notes
from lbproxy.tools.simulate.presets import PRESETS
from lbproxy.tools.simulate.rejected import REJECTED
from lbproxy.tools.simulate.simulation import Simulation
from lbproxy.tools.simulate.split import LINK_GIGABITS
from lbproxy.tools.simulate.traces import TraceError
from lbproxy.tools.simulate.traffic import (
    Traffic,
    add_traffic_arguments,
    is_sweep,
    load_traffic,
    positive,
    words,
)

_SETTINGS = (
    *("mean_load_factor", "min_load_threshold", "load_slack", "replication"),
    *("max_backend_inflight", "prefill_budget", "prefill_delay_factor", "max_queue"),
    *("queue_timeout", "queue_order", "no_backend_wait", "max_cache_wait", "split_threshold"),
)
_DEFAULT_STRATEGIES = ["adaptive", "prefix-hash", "least-load", "round-robin"]
_RAMP_STRATEGIES = ["old-bound", "prefix-hash", "min-threshold", "next-neighbour", "adaptive"]
_SIMULATED_RULES = {
    **{name: {"strategy": "prefix-hash"} for name in REJECTED},
    "min-threshold": {"strategy": "prefix-hash", "min_load_threshold": "8"},
}


class _Variant(NamedTuple):
    """One combination of strategy and settings to compare."""

    strategy: str
    label: str
    given: dict[str, str]
    settings: Settings

    def scheduler(self, clock: Clock) -> Scheduler:
        settings, rule = self.settings, REJECTED.get(self.strategy)
        weights = {name: tenant.weight for name, tenant in (settings.tenants_file or {}).items()}
        weights |= {tenant_label(name): weight for name, weight in weights.items()}
        strategy = rule() if rule else make_strategy(settings.strategy)
        order = make_order(settings.queue_order)
        return Scheduler(settings.policy(), strategy, clock, order, weights)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_traffic_arguments(parser)

    fleet = parser.add_argument_group("fleet")
    count = partial(fleet.add_argument, type=positive(int), metavar="N")
    count("--backends", help=f"vLLM servers (default: 8; {swarm.BACKENDS} for swarm, 300 for ramp)")
    count("--replicas", default=1, help="proxies; each request goes to one at random (default: 1)")
    fleet.add_argument("--redis", action="store_true", help="the replicas share their state")
    fleet.add_argument(
        "--engine",
        type=str.lower,
        choices=PRESETS,
        help="the servers' speeds and sizes (default: 8b; h100, which is calibrated, for agents)",
    )
    count("--cache-tokens", help="of each (default: the engine's)")
    count("--offload-tokens", help="of each one's tier in host memory, which no metric reports")
    fleet.add_argument(
        "--chunked-prefill",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether prompts share steps with decoding (default: they do)",
    )
    fleet.add_argument(
        "--cold-start",
        type=positive(float),
        default=0,
        metavar="SECONDS",
        help="how long after the first request the backends come up",
    )

    fleet.add_argument(
        "--link-gigabits",
        type=positive(float),
        default=LINK_GIGABITS,
        metavar="N",
        help="a second, at which a decoder pulls blocks (default: %(default)g)",
    )

    compared = parser.add_argument_group(
        "what to compare",
        "Each takes several values, and every combination is run. The environment is not read.",
    )
    several = partial(compared.add_argument, nargs="+", action="extend")
    rules = ", ".join(_SIMULATED_RULES)
    several("--strategy", "--strategies", metavar="NAME", help=f"any strategy of serve, or {rules}")
    several(
        "--prefill-backends",
        metavar="N",
        help="how many of the backends only prefill; auto tries divisions and names the best",
    )
    for name in _SETTINGS:
        meaning = str(Settings.model_fields[name].description).replace("%", "%%")
        several(_flag(name), metavar="VALUE", help=meaning.replace("`", ""))

    parser.add_argument("--tenants-file", metavar="FILE", help="tenants' weights, as for serve")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw a .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    try:
        variants = list(_variants(args))
        if args.chart:
            report.check_chart(args.chart)
        traffic = load_traffic(args, _say)
        pools = _prefill_pools(words(args.prefill_backends), traffic.backends)
    except SettingsError as error:
        return _fail(*map(_in_flag_terms, error.faults))
    except TraceError as error:
        return _fail(str(error))
    except report.ChartError as error:
        return _fail(f"--chart: {error}")
    title = f"{traffic.name}: {traffic.summary} on {traffic.backends:,} backends (simulated)"
    if args.json:
        _say(title)
    rows = list(_play(traffic, pools, variants, args))
    notes: list[str] = []
    if is_sweep(args):
        notes += sweep.verdicts(rows, args.ttft_target)
    elif best := division.recommend(rows):
        best["recommended"] = True
        notes.append(division.advice(best, rows))
    notes += prefill_notes(rows)
    if args.json:
        print(json.dumps(rows, indent=2))
    else:
        print(*filter(None, (title, report.table(rows), "\n".join(notes))), sep="\n\n")
    if args.chart:
        try:
            (sweep.draw if is_sweep(args) else report.draw)(rows, title, args.chart)
        except OSError as error:
            return _fail(f"--chart: cannot write {args.chart}: {error.strerror}")
    return 0


def _play(
    traffic: Traffic, pools: list[int], variants: list[_Variant], args: argparse.Namespace
) -> Iterator[report.Row]:
    cluster = replace(
        Cluster.of(traffic.spec, traffic.backends, traffic.slowdown),
        replicas=args.replicas,
        shared=args.redis,
        cold_start=args.cold_start,
        link_gigabits=args.link_gigabits,
    )
    runs = [*product(traffic.workloads.items(), pools, variants)]
    for number, ((agents, workload), prefillers, variant) in enumerate(runs, 1):
        label = variant.label + f" prefill={prefillers}" * any(pools)
        progress = _Progress(f"[{number}/{len(runs)}] {label}" + f" agents={agents}" * bool(agents))
        divided = replace(cluster, prefillers=prefillers)
        misses = SimulatedMisses() if args.trace and not is_sweep(args) else None
        simulation = Simulation(workload, divided, variant.scheduler, args.seed, misses)
        results = simulation.run(progress.show)
        progress.finish()
        row: report.Row = {"strategy": variant.strategy, "label": label, "settings": variant.given}
        row |= {"workload": traffic.name, "backends": traffic.backends}
        row |= {"prefill_backends": prefillers} | ({"agents": agents} if agents else {})
        yield row | traffic.facts | results.figures() | (misses.figures() if misses else {})


def _variants(args: argparse.Namespace) -> Iterator[_Variant]:
    values = {name: each for name in _SETTINGS if (each := words(getattr(args, name)))}
    if is_sweep(args) and not (args.strategy or max(map(len, values.values()), default=0) > 1):
        values.setdefault("max_cache_wait", ["off", "8m"])
    varied = [name for name in values if len(values[name]) > 1]
    usual = _RAMP_STRATEGIES if args.workload == "ramp" else _DEFAULT_STRATEGIES
    strategies = words(args.strategy) or (
        ["adaptive"] if varied or args.prefill_backends or is_sweep(args) else usual
    )
    tenants = {"tenants_file": args.tenants_file} if args.tenants_file else {}
    for strategy, *combination in product(strategies, *values.values()):
        given = dict(zip(values, combination, strict=True))
        rule = strategy.lower().replace("_", "-").replace("neighbor", "neighbour")
        preset = _SIMULATED_RULES.get(rule, {"strategy": strategy})
        settings = Settings.from_values(preset | given | tenants)
        strategy = rule if rule in _SIMULATED_RULES else settings.strategy
        label = " ".join([strategy, *(f"{_flag(name)[2:]}={given[name]}" for name in varied)])
        yield _Variant(strategy, label, given, settings)


def _prefill_pools(given: list[str], backends: int) -> list[int]:
    if [word.lower() for word in given] == ["auto"]:
        return division.divisions(backends)
    if not all(word.isdecimal() and len(word) < 9 and int(word) < backends for word in given):
        fault = f"expected auto, or whole numbers from 0 to {backends - 1}"
        raise SettingsError([f"{PREFIX}PREFILL_BACKENDS: {fault}"])
    return [*map(int, given)] or [0]


class _Progress:
    """Shows progress: one line that is rewritten on a terminal, else a line as each run ends."""

    def __init__(self, label: str) -> None:
        self._label = label

    def show(self, share: float) -> None:
        if sys.stderr.isatty():
            print(f"\r{self._label}: {share:.0%}", end="", file=sys.stderr, flush=True)

    def finish(self) -> None:
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            _say(f"{self._label}: 100%")


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _in_flag_terms(fault: str) -> str:
    variable, _, message = fault.partition(":")
    return f"{_flag(variable.removeprefix(PREFIX).lower())}:{message}"


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _fail(*faults: str) -> int:
    for fault in faults:
        _say(f"lbproxy simulate: {fault}")
    return 2

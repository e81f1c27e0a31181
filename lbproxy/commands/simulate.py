"""`lbproxy simulate`: compares strategies and settings on a simulated fleet."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from lbproxy.observe.trace import tenant_label
from lbproxy.routing.clock import Clock
from lbproxy.routing.order import make_order
from lbproxy.routing.scheduler import Scheduler
from lbproxy.routing.strategies import make_strategy
from lbproxy.settings import Settings, SettingsError
from lbproxy.settings.schema import PREFIX
from lbproxy.sim import division, report
from lbproxy.sim.cluster import Cluster
from lbproxy.sim.engine import EngineSpec
from lbproxy.sim.rejected import REJECTED
from lbproxy.sim.scenarios import SCENARIOS
from lbproxy.sim.simulation import Simulation
from lbproxy.sim.split import LINK_GIGABITS
from lbproxy.sim.traces import TraceError, read_trace
from lbproxy.sim.workload import Workload

_SETTINGS = (
    *("mean_load_factor", "min_load_threshold", "load_slack", "replication"),
    *("max_backend_inflight", "prefill_budget", "prefill_delay_factor", "max_queue"),
    *("queue_timeout", "queue_order", "no_backend_wait", "max_cache_wait", "split_threshold"),
)
_DEFAULT_WORKLOAD = "chat"
_DEFAULT_STRATEGIES = ["adaptive", "prefix-hash", "least-load", "round-robin"]
_RAMP_STRATEGIES = ["old-bound", "prefix-hash", "min-threshold", "next-neighbour", "adaptive"]
_SIMULATED_RULES = {
    **{name: {"strategy": "prefix-hash"} for name in REJECTED},
    "min-threshold": {"strategy": "prefix-hash", "min_load_threshold": "8"},
}
_TRACE_BACKENDS = 8


class _Variant(NamedTuple):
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
    traffic = parser.add_argument_group("traffic")
    source = traffic.add_mutually_exclusive_group()
    summaries = "; ".join(f"{name}: {scenario.summary}" for name, scenario in SCENARIOS.items())
    source.add_argument(
        "--workload",
        type=str.lower,
        choices=SCENARIOS,
        metavar="NAME",
        help=f"{summaries} (default: {_DEFAULT_WORKLOAD})",
    )
    source.add_argument(
        "--trace", type=Path, metavar="FILE", help="a trace log of lbproxy, or a Mooncake trace"
    )
    count = partial(traffic.add_argument, type=_positive(int), metavar="N")
    count("--requests", help="how many to play (default: the workload's own, or the whole trace)")
    traffic.add_argument(
        "--load", type=_positive(float), default=1, metavar="X", help="multiplies the arrival rate"
    )
    traffic.add_argument("--seed", type=int, default=1, help="the same seed gives the same figures")

    fleet = parser.add_argument_group("fleet")
    count = partial(fleet.add_argument, type=_positive(int), metavar="N")
    count("--backends", help="vLLM servers (default: 8, or 300 for ramp)")
    count("--replicas", default=1, help="proxies that share no state (default: 1)")
    count("--cache-tokens", default=EngineSpec.cache_tokens, help="of each (default: %(default)s)")
    fleet.add_argument(
        "--chunked-prefill",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether prompts share steps with decoding (default: they do)",
    )
    fleet.add_argument(
        "--cold-start",
        type=_positive(float),
        default=0,
        metavar="SECONDS",
        help="how long after the first request the backends come up",
    )

    fleet.add_argument(
        "--link-gigabits",
        type=_positive(float),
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
        name, backends, workload = _traffic(args)
        pools = _prefill_pools(_words(args.prefill_backends), backends)
    except SettingsError as error:
        return _fail(*map(_in_flag_terms, error.faults))
    except TraceError as error:
        return _fail(str(error))
    except report.ChartError as error:
        return _fail(f"--chart: {error}")
    spec = EngineSpec(args.cache_tokens, args.chunked_prefill)
    cluster = Cluster([spec] * backends, args.replicas, args.cold_start)
    rows = []
    for number, (prefillers, variant) in enumerate(runs := [*product(pools, variants)], 1):
        label = variant.label + f" prefill={prefillers}" * any(pools)
        progress = _Progress(f"[{number}/{len(runs)}] {label}")
        divided = replace(cluster, prefillers=prefillers, link_gigabits=args.link_gigabits)
        results = Simulation(workload, divided, variant.scheduler, args.seed).run(progress.show)
        progress.finish()
        about = {"strategy": variant.strategy, "label": label, "settings": variant.given}
        fleet = {"workload": name, "backends": backends, "prefill_backends": prefillers}
        rows.append(about | fleet | results.figures())
    if best := division.recommend(rows):
        best["recommended"] = True
    title = f"{name}: {workload.requests:,} requests on {backends:,} backends (simulated)"
    print(json.dumps(rows, indent=2) if args.json else f"{title}\n\n{report.table(rows)}")
    if best and not args.json:
        print(f"\n{division.advice(best, rows)}")
    if args.chart:
        try:
            report.draw(rows, title, args.chart)
        except OSError as error:
            return _fail(f"--chart: cannot write {args.chart}: {error.strerror}")
    return 0


def _variants(args: argparse.Namespace) -> Iterator[_Variant]:
    values = {name: words for name in _SETTINGS if (words := _words(getattr(args, name)))}
    varied = [name for name in values if len(values[name]) > 1]
    usual = _RAMP_STRATEGIES if args.workload == "ramp" else _DEFAULT_STRATEGIES
    strategies = _words(args.strategy) or (
        ["adaptive"] if varied or args.prefill_backends else usual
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


def _prefill_pools(words: list[str], backends: int) -> list[int]:
    if [word.lower() for word in words] == ["auto"]:
        return division.divisions(backends)
    if not all(word.isdecimal() and len(word) < 9 and int(word) < backends for word in words):
        fault = f"expected auto, or whole numbers from 0 to {backends - 1}"
        raise SettingsError([f"{PREFIX}PREFILL_BACKENDS: {fault}"])
    return [*map(int, words)] or [0]


def _traffic(args: argparse.Namespace) -> tuple[str, int, Workload]:
    if args.trace:
        name, backends = args.trace.name, args.backends or _TRACE_BACKENDS
        workload = Workload(read_trace(args.trace, _say).conversations[: args.requests])
    else:
        name = args.workload or _DEFAULT_WORKLOAD
        scenario = SCENARIOS[name]
        backends = args.backends or scenario.backends
        workload = scenario.build(args.seed, backends, args.requests or scenario.requests)
    return name, backends, workload.scaled(args.load)


class _Progress:
    """One line that is rewritten on a terminal; elsewhere a line as each run ends."""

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


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if 0 < (number := kind(text)) < math.inf:
                return number
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {wanted} above 0, not {text!r}")

    return parse


def _words(values: list[str] | None) -> list[str]:
    return list(dict.fromkeys(" ".join(values or ()).replace(",", " ").split()))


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

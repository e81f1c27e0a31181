"""The options of `lbproxy simulate` that say what is played, and on which engines."""

import argparse
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from lbproxy.tools.simulate import swarm, sweep
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.presets import PRESETS
from lbproxy.tools.simulate.scenarios import SCENARIOS
from lbproxy.tools.simulate.traces import TIME_UNITS, TraceError, read_traces
from lbproxy.tools.simulate.workload import Workload

_DEFAULT_WORKLOAD, _SWARM = "chat", "swarm"
_TRACE_BACKENDS = 8


@dataclass(frozen=True)
class Traffic:
    """The workloads that the options ask for, and the fleet to play them on."""

    name: str
    summary: str
    workloads: dict[int | None, Workload]
    """By their numbers of agents in a sweep; else there is one, under None."""
    backends: int
    spec: EngineSpec
    slowdown: float = 1
    facts: dict[str, float | None] = field(default_factory=dict)


def add_traffic_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("traffic")
    source = group.add_mutually_exclusive_group()
    summaries = "; ".join(f"{name}: {scenario.summary}" for name, scenario in SCENARIOS.items())
    source.add_argument(
        "--workload",
        type=str.lower,
        choices=[*SCENARIOS, _SWARM],
        metavar="NAME",
        help=f"{summaries}; {_SWARM}: how many coding agents the fleet carries "
        f"(default: {_DEFAULT_WORKLOAD})",
    )
    source.add_argument(
        "--trace",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="files or folders with lbproxy's trace log, or Mooncake's, WEKA's or Azure's traces",
    )
    group.add_argument("--time-unit", choices=TIME_UNITS, help="of a Mooncake trace (default: ms)")
    number = partial(group.add_argument, type=positive(float))
    group.add_argument(
        "--requests",
        type=positive(int),
        metavar="N",
        help="how many to play (default: the workload's own, or the whole trace)",
    )
    number("--load", default=1, metavar="X", help="multiplies the arrival rate")
    group.add_argument(
        "--agents",
        nargs="+",
        action="extend",
        metavar="N",
        help="sweeps these numbers of agents, which play sessions without end; or auto",
    )
    number(
        "--longest-pause",
        metavar="SECONDS",
        help=f"between an agent's turns (default: {swarm.LONGEST_PAUSE} in a sweep, else none)",
    )
    number(
        "--ttft-target",
        default=sweep.TTFT_TARGET,
        metavar="SECONDS",
        help="the mean at which a fleet still carries its agents (default: %(default)g)",
    )
    group.add_argument("--seed", type=int, default=1, help="the same seed gives the same figures")


def is_sweep(args: argparse.Namespace) -> bool:
    return bool(args.agents) or args.workload == _SWARM


def load_traffic(args: argparse.Namespace, warn: Callable[[str], object]) -> Traffic:
    """Raises `TraceError`, also for options that do not suit the traffic."""
    if args.trace:
        name = ", ".join(path.name for path in args.trace[:2]) + ", ..." * (len(args.trace) > 2)
        trace = read_traces(args.trace, warn, args.time_unit, args.requests)
        if trace.sessions:
            return _of_sessions(name, trace.sessions, args)
        traffic = _of_arrivals(name, Workload(trace.conversations[: args.requests]), args)
        span = traffic.facts["span_seconds"]
        rate = f", {traffic.facts['arrival_rate']:,.3g} a second," if span else ""
        return replace(traffic, summary=f"{traffic.summary} over {span:,.1f} s{rate}")
    name = args.workload or (_SWARM if args.agents else _DEFAULT_WORKLOAD)
    if name == _SWARM:
        return _of_sessions(name, swarm.generate_sessions(args.seed), args)
    scenario = SCENARIOS[name]
    backends = args.backends or scenario.backends
    workload = scenario.build(args.seed, backends, args.requests or scenario.requests)
    traffic = _of_arrivals(name, workload, args)
    return replace(traffic, backends=backends, slowdown=scenario.slowdown, facts={})


def _of_arrivals(name: str, workload: Workload, args: argparse.Namespace) -> Traffic:
    if args.agents or args.longest_pause:
        raise TraceError("--agents and --longest-pause need --workload swarm, or WEKA's traces")
    workload = workload.scaled(args.load)
    conversations = workload.conversations
    span, requests = conversations[-1].start - conversations[0].start, workload.requests
    facts = {"span_seconds": span, "arrival_rate": requests / span if span else None}
    fleet = args.backends or _TRACE_BACKENDS, _engine("8b", args)
    return Traffic(name, f"{requests:,} requests", {None: workload}, *fleet, facts=facts)


def _of_sessions(name: str, sessions: list[swarm.Session], args: argparse.Namespace) -> Traffic:
    backends, spec = args.backends or swarm.BACKENDS, _engine("h100", args)
    if args.load != 1 or (args.requests and is_sweep(args)):
        option = "--load" if args.load != 1 else "--requests"
        raise TraceError(f"{option} does not apply to agents that wait for answers: use --agents")
    if not is_sweep(args):
        sessions = swarm.first_steps(sessions, args.requests)
        workload = swarm.each_once(sessions, args.longest_pause or math.inf)
        requests = sum(len(session.steps) for session in sessions)
        span = max(session.paused_seconds(args.longest_pause or math.inf) for session in sessions)
        rate = f", at most {requests / span:,.3g} a second," if span else ""
        summary = f"{requests:,} requests in {len(sessions):,} sessions over at least {span:,.1f} s"
        return Traffic(name, summary + rate, {None: workload}, backends, spec)
    pause = args.longest_pause or swarm.LONGEST_PAUSE
    tokens = backends * max(spec.cache_tokens, spec.offload_tokens)
    counts = _counts(words(args.agents)) or sweep.counts_around_the_cliff(sessions, tokens)
    seconds = "seconds {:,} to {:,}".format(*swarm.WINDOW)
    summary = f"agents with pauses of up to {pause:g} s, {seconds}, caches of {tokens:,} tokens"
    play = partial(swarm.swarm, sessions, longest_pause=pause, seed=args.seed)
    return Traffic(name, summary, {count: play(count) for count in counts}, backends, spec)


def _counts(given: list[str]) -> list[int]:
    if [word.lower() for word in given] == ["auto"]:
        return []
    if not all(re.fullmatch(r"[1-9][0-9]{0,4}", word) for word in given):
        raise TraceError("--agents: expected auto, or whole numbers from 1 to 99999")
    return sorted({*map(int, given)})


def _engine(default: str, args: argparse.Namespace) -> EngineSpec:
    usual = PRESETS[args.engine or default]
    return replace(
        usual,
        cache_tokens=args.cache_tokens or usual.cache_tokens,
        offload_tokens=args.offload_tokens or 0,
        chunked_prefill=args.chunked_prefill,
    )


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if 0 < (number := kind(text)) < math.inf:
                return number
        except ValueError:
            pass
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"expected {wanted} above 0, not {text!r}")

    return parse


def words(values: list[str] | None) -> list[str]:
    return list(dict.fromkeys(" ".join(values or ()).replace(",", " ").split()))

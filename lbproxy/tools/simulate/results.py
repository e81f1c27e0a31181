"""What happened in a simulation, and the figures that sum it up."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from lbproxy.tools.simulate.engine import GAP_TICKS_PER_SECOND, Engine


class Sample(NamedTuple):
    """One request that was served, with its times."""

    tenant: str
    prompt_tokens: int
    output_tokens: int
    backend: str
    sent: float
    first_token: float
    finished: float
    was_split: bool = False
    is_typed: bool = False


@dataclass
class Results:
    """All that one simulation measured."""

    engines: list[Engine]
    prefillers: list[Engine] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    refused: Counter[str] = field(default_factory=Counter)
    """Requests that the queue turned away, by tenant."""
    peak_inflight: int = 0
    working_sets: list[float] = field(default_factory=list)
    opened: float = 0
    closed: float | None = None
    longest_unanswered: float = 0
    _before: Counter[str] = field(default_factory=Counter)

    def open_window(self, now: float) -> None:
        """Leave out all that has happened so far."""
        self.opened, self._before = now, self._totals()
        self.samples.clear()
        self.refused.clear()
        for engine in self.engines:
            engine.token_gaps.clear()

    def close_window(self, now: float, longest_unanswered: float) -> None:
        self.closed, self.longest_unanswered = now, longest_unanswered

    def _totals(self) -> Counter[str]:
        names = ("prompt_tokens", "cached_tokens", "generated_tokens", "preemptions")
        totals = Counter({name: sum(getattr(e, name) for e in self.engines) for name in names})
        # A hit is a token that no engine computed.
        totals["cached_tokens"] += sum(e.pulled_tokens for e in self.engines)
        totals["cached_tokens"] -= sum(e.prompt_tokens - e.cached_tokens for e in self.prefillers)
        return totals

    def figures(self) -> dict[str, Any]:
        """Times are in seconds and shares run from 0 to 1. docs/simulator.md defines each."""
        by_tenant = defaultdict(list)
        for sample in self.samples:
            by_tenant[sample.tenant].append(sample)
        tenants = {
            tenant: _service(by_tenant[tenant], self.refused[tenant])
            for tenant in sorted({*by_tenant, *self.refused})
        }
        fleet = self._fleet_figures() if self.samples else {}
        if typed := sorted(s.first_token - s.sent for s in self.samples if s.is_typed):
            fleet |= {f"typed_ttft_p{rank}": typed[len(typed) * rank // 100] for rank in (50, 90)}
        return _service(self.samples, self.refused.total()) | fleet | {"tenants": tenants}

    def _fleet_figures(self) -> dict[str, Any]:
        samples, engines = self.samples, self.engines
        gaps = sum((engine.token_gaps for engine in engines), Counter[int]())
        ticks = sum(gap * count for gap, count in gaps.items())
        per_token = [
            (sample.finished - sample.first_token) / (sample.output_tokens - 1)
            for sample in samples
            if sample.output_tokens > 1
        ]
        totals = self._totals() - self._before
        seconds = (self.closed or max(sample.finished for sample in samples)) - self.opened
        longest = max(sample.first_token - sample.sent for sample in samples)
        return {
            "hit_rate": totals["cached_tokens"] / (totals["prompt_tokens"] or 1),
            "ttft_max": max(longest, self.longest_unanswered),
            "tpot_mean": fmean(per_token or [0]),
            "itl_mean": ticks / (gaps.total() or 1) / GAP_TICKS_PER_SECOND,
            "itl_p99": _percentile(gaps, 0.99) / GAP_TICKS_PER_SECOND,
            "latency_mean": fmean(sample.finished - sample.sent for sample in samples),
            "top_share": max(Counter(sample.backend for sample in samples).values()) / len(samples),
            "peak_inflight": self.peak_inflight,
            "throughput": len(samples) / seconds,
            "tokens_per_second": totals["generated_tokens"] / seconds,
            "working_set": fmean(self.working_sets or [0]),
            "split_share": sum(sample.was_split for sample in samples) / len(samples),
            "preemptions": totals["preemptions"],
        }


def _service(samples: list[Sample], refused: int) -> dict[str, Any]:
    figures: dict[str, Any] = {"requests": len(samples), "refused": refused}
    if waits := sorted(sample.first_token - sample.sent for sample in samples):
        figures["ttft_mean"] = fmean(waits)
        figures |= {f"ttft_p{rank}": waits[len(waits) * rank // 100] for rank in (50, 90, 99)}
    return figures


def _percentile(counts: Counter[int], share: float) -> int:
    remaining = share * counts.total()
    for value in sorted(counts):
        if (remaining := remaining - counts[value]) <= 0:
            return value
    return 0

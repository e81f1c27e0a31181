"""What happened in a simulation, and the figures that sum it up."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from lbproxy.sim.engine import GAP_TICKS_PER_SECOND, Engine
from lbproxy.sim.workload import Turn


class Sample(NamedTuple):
    turn: Turn
    backend: str
    sent: float
    first_token: float
    finished: float


@dataclass
class Results:
    engines: list[Engine]
    samples: list[Sample] = field(default_factory=list)
    refused: Counter[str] = field(default_factory=Counter)
    """Requests that the queue turned away, by tenant."""
    peak_inflight: int = 0

    def figures(self) -> dict[str, Any]:
        """Times are in seconds and shares run from 0 to 1. docs/simulator.md defines each."""
        by_tenant = defaultdict(list)
        for sample in self.samples:
            by_tenant[sample.turn.prompt.tenant].append(sample)
        tenants = {
            tenant: _service(by_tenant[tenant], self.refused[tenant])
            for tenant in sorted({*by_tenant, *self.refused})
        }
        fleet = self._fleet_figures() if self.samples else {}
        return _service(self.samples, self.refused.total()) | fleet | {"tenants": tenants}

    def _fleet_figures(self) -> dict[str, Any]:
        samples, engines = self.samples, self.engines
        gaps = sum((engine.token_gaps for engine in engines), Counter[int]())
        ticks = sum(gap * count for gap, count in gaps.items())
        per_token = [
            (sample.finished - sample.first_token) / (sample.turn.output_tokens - 1)
            for sample in samples
            if sample.turn.output_tokens > 1
        ]
        cached = sum(engine.cached_tokens for engine in engines)
        return {
            "hit_rate": cached / sum(engine.prompt_tokens for engine in engines),
            "tpot_mean": fmean(per_token or [0]),
            "itl_mean": ticks / (gaps.total() or 1) / GAP_TICKS_PER_SECOND,
            "itl_p99": _percentile(gaps, 0.99) / GAP_TICKS_PER_SECOND,
            "latency_mean": fmean(sample.finished - sample.sent for sample in samples),
            "top_share": max(Counter(sample.backend for sample in samples).values()) / len(samples),
            "peak_inflight": self.peak_inflight,
            "throughput": len(samples) / max(sample.finished for sample in samples),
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

"""Counts what happens to requests, in plain numbers: a metrics library's objects cost too much."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lbproxy.core.contract import Outcome, Record
from lbproxy.fleet.fleet import Fleet
from lbproxy.observe.logs import RequestLog
from lbproxy.observe.trace import TraceLog
from lbproxy.routing.booking import Booking
from lbproxy.routing.prompt import DEFAULT_TENANT, Prompt

OTHER = "other"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_RETRY_CAUSES = ("unreachable", "dropped", "error", "unclear", "busy", "stalled", "wrong_model")
_SAME_CAUSE = {Outcome.ABORTED: "unclear", Outcome.OVERRUN: "unreachable", Outcome.HALTED: "cut"}


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@dataclass(slots=True)
class Tally:
    """One backend's totals."""

    first_choices: int = 0
    final_choices: int = 0
    estimated_tokens: int = 0
    predicted_hits: int = 0
    ttft_sum: float = 0.0
    ttft_count: int = 0


class Recorder:
    def __init__(self, fleet: Fleet, log: RequestLog | None, trace: TraceLog | None) -> None:
        self._named, self.tenants = fleet.catalog.named, {DEFAULT_TENANT}
        self._log, self._trace = log, trace
        fleet.catalog.unload_listeners.append(self.forget)
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.requests: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        self.errors: defaultdict[str, int] = defaultdict(int)
        self.decisions: defaultdict[str, int] = defaultdict(int)
        self.retries = defaultdict(int, dict.fromkeys(_RETRY_CAUSES, 0))
        self.tokens: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        """Prompt, cached and output tokens as answers report them, by model and tenant."""
        self.ttft, self.duration = Histogram(_SECONDS), Histogram(_SECONDS)
        self.queue_wait = Histogram((0, *_SECONDS))
        self.ring_steps = Histogram((0, 1, 2, 4, 8, 16, 32, 64))

    def labels(self, model: str | None, tenant: str) -> tuple[str, str]:
        """Clients can make up names without end, so only known ones become labels."""
        known = model is not None and model in self._named
        return str(model) if known else OTHER, tenant if tenant in self.tenants else OTHER

    def placed(self, prompt: Prompt, booking: Booking, after: Outcome | None) -> None:
        self.decisions[booking.reason] += 1
        self.queue_wait.observe(booking.waited)
        self.ring_steps.observe(booking.ring_steps)
        self.tallies[(booking.first_choice or booking.backend).name].first_choices += 1
        tally = self.tallies[booking.backend.name]
        tally.final_choices += 1
        if prompt.blocks:
            tally.estimated_tokens += prompt.tokens
            tally.predicted_hits += booking.cached_tokens
        if after:
            self.retries[_SAME_CAUSE.get(after, after.value)] += 1

    def finished(self, prompt: Prompt | None, record: Record) -> None:
        model, tenant = self.labels(prompt.model, prompt.tenant) if prompt else (OTHER, OTHER)
        self.requests[record.route or OTHER, model, record.status] += 1
        if record.error:
            self.errors[record.error] += 1
        if record.backend:
            self.duration.observe(record.duration)
            if record.ttft is not None:
                self.ttft.observe(record.ttft)
                tally = self.tallies[record.backend]
                tally.ttft_sum += record.ttft
                tally.ttft_count += 1
        if usage := record.usage:
            tokens = self.tokens[model, tenant]
            tokens[0] += usage.prompt or 0
            tokens[1] += usage.cached or 0
            tokens[2] += usage.output or 0
        if self._log:
            self._log.write(prompt, record)
        if self._trace and prompt and prompt.blocks and record.status == 200:
            output = (usage and usage.output) or record.events or 1
            self._trace.write(prompt, time.time() - record.duration, output)

    def forget(self, model: str) -> None:
        """Drop the series of an adapter that is gone: a trainer makes new names without end."""
        for labels in [labels for labels in self.requests if labels[1] == model]:
            del self.requests[labels]
        for pair in [pair for pair in self.tokens if pair[0] == model]:
            del self.tokens[pair]

    def close(self) -> None:
        if self._log:
            self._log.flush()
        if self._trace:
            self._trace.close()

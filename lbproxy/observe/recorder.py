"""Counts what happens to requests, in plain numbers: a metrics library's objects cost too much."""

import asyncio
import math
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from lbproxy.dispatch.contract import RequestRecord
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.fleet.fleet import Fleet
from lbproxy.misses.causes import Miss, Misses
from lbproxy.observe.bills import Bills
from lbproxy.observe.logs import RequestLog
from lbproxy.observe.trace import TraceLog
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.prompt import DEFAULT_TENANT, Prompt
from lbproxy.scheduler.reservation import Reservation

OTHER = "other"
BILL_LINGER_SECONDS = 600  # After an unload: for its last streams to end, and be scraped.
_DEFAULT_BLOCK_TOKENS = 16  # vLLM's on a GPU.
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_RETRY_CAUSES = ("unreachable", "dropped", "error", "unclear", "busy", "stalled", "wrong_model")
_RESUME_OUTCOMES = ("resumed", "unsafe", "not_kept", "asked_for", "failed")
# Outcomes that `lbproxy_retries_total` counts under the label of a similar one.
_SAME_CAUSE = {
    Outcome.ABORTED: "unclear",
    Outcome.OVERRUN: "unreachable",
    Outcome.ABORTED_MIDWAY: "cut",
}


class Histogram:
    """Counts for each bucket, which the metrics page adds up as Prometheus wants them."""

    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally(msgspec.Struct, gc=False):
    """One backend's totals."""

    first_choices: int = 0
    final_choices: int = 0
    estimated_tokens: int = 0
    predicted_hits: int = 0
    sent_before: int = 0
    """The tokens that a cache without limit would have had."""
    evicted: int = 0
    """Those of them that it had lost, by its own answers."""
    found_share: float = 1
    """How much of the predicted hits its own counters have shown lately."""


class Recorder:
    """The observer behind the metrics, the request log and the trace log."""

    def __init__(self, fleet: Fleet, log: RequestLog | None, trace: TraceLog | None) -> None:
        self._named, self.tenants = fleet.catalog.named, {DEFAULT_TENANT}
        self._members, self._log, self._trace = fleet.by_name, log, trace
        fleet.catalog.unload_listeners.append(self.forget)
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.requests: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        self.errors: defaultdict[str, int] = defaultdict(int)
        self.resumes = Counter(dict.fromkeys(_RESUME_OUTCOMES, 0))
        self.decisions: defaultdict[str, int] = defaultdict(int)
        self.retries = defaultdict(int, dict.fromkeys(_RETRY_CAUSES, 0))
        self.bills, self._misses = Bills(), Misses(self._block_tokens)
        self.rate_limited: defaultdict[str, int] = defaultdict(int)
        self.alias_requests: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.broken: defaultdict[str, int] = defaultdict(int)
        self.model_ttft: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(_SECONDS))
        self._unloaded: dict[str, asyncio.TimerHandle] = {}
        self.ttft, self.duration = Histogram(_SECONDS), Histogram(_SECONDS)
        self.typed_ttft = Histogram(_SECONDS)
        self.queue_wait = Histogram((0, *_SECONDS))
        self.ring_steps = Histogram((0, 1, 2, 4, 8, 16, 32, 64))

    def labels(self, model: str | None, tenant: str) -> tuple[str, str]:
        """Only known names become labels, since clients can make up others without end."""
        known = model is not None and model in self._named
        return str(model) if known else OTHER, tenant if tenant in self.tenants else OTHER

    def placed(self, prompt: Prompt, reservation: Reservation, after: Outcome | None) -> None:
        self.decisions[reservation.reason] += 1
        self.queue_wait.observe(reservation.waited)
        self.ring_steps.observe(reservation.ring_steps)
        self.tallies[(reservation.first_choice or reservation.backend).name].first_choices += 1
        tally = self.tallies[reservation.backend.name]
        tally.final_choices += 1
        if prompt.blocks:
            tally.estimated_tokens += reservation.tokens
            tally.predicted_hits += reservation.cached_tokens
        if prompt.outline:
            tally.sent_before += self._misses.placed(prompt, reservation)
        if after:
            self.retries[_SAME_CAUSE.get(after, after.value)] += 1

    def finished(self, prompt: Prompt | None, record: RequestRecord) -> None:
        model, tenant = self.labels(prompt.model, prompt.tenant) if prompt else (OTHER, OTHER)
        self.requests[record.route or OTHER, model, record.status] += 1
        if record.resumes:
            self.resumes.update(record.resumes)
        if record.error:
            self.errors[record.error] += 1
            # A trainer's pauses must not raise the alert for broken answers.
            if record.is_broken and record.error != "aborted":
                self.broken[model] += 1
            elif record.error == "rate_limit_exceeded":
                self.rate_limited[tenant] += 1
        if record.alias:
            self.alias_requests[record.alias, model] += 1
        if record.backend:
            self.duration.observe(record.duration)
            if record.ttft is not None:
                self.ttft.observe(record.ttft)
                self.model_ttft[model].observe(record.ttft)
                if prompt and prompt.ends_in_user_text:
                    self.typed_ttft.observe(record.ttft)
        miss = self._bill(model, tenant, prompt, record) if prompt else None
        if prompt and prompt.outline:  # In case it had no tokens to bill.
            self._misses.abandon(prompt)
        if self._log:
            self._log.write(prompt, record, miss)
        if self._trace and prompt and prompt.blocks and record.status == 200:
            output = (record.usage and record.usage.output) or 1
            self._trace.write(prompt, time.time() - record.duration, output)

    def _bill(self, model: str, tenant: str, prompt: Prompt, record: RequestRecord) -> Miss | None:
        """Add a request's usage to its bill, with the causes of what was not cached."""
        if (usage := record.usage) is None:
            return None
        if model is OTHER and prompt.model in self._unloaded:
            model = prompt.model
        bill, tokens = self.bills.to_change((model, tenant)), usage.prompt or 0
        bill.requests += record.billed
        if usage.prompt is None and usage.output is None:
            # Audio has no tokens, and those of a background response come in a later record.
            bill.audio_seconds += math.ceil(usage.audio_seconds or 0)
            return None
        cached, is_reported = min(usage.cached or 0, tokens), usage.cached is not None
        if estimated := record.estimated:
            bill.estimated_prompt += estimated.prompt or 0
            bill.estimated_cached += estimated.cached or 0
            bill.estimated_output += estimated.output or 0
            is_reported &= estimated.cached is None
        if usage.cached is None and prompt.outline:
            if usage.output:
                cached = self._predict_cached(tokens, prompt, record)
                bill.estimated_cached += cached
            else:  # An embedding or a score: most such models have no prefix cache.
                self._misses.abandon(prompt)
        bill.prompt += tokens
        bill.cached += cached
        bill.output += usage.output or 0
        if not is_reported:
            bill.predicted += tokens - cached
        if prompt.outline and (
            miss := self._misses.finished(prompt, tokens, cached, is_reported=is_reported)
        ):
            bill.add_miss(miss)
            if is_reported and (tally := self.tallies.get(record.backend or "")):
                tally.evicted += miss.evicted
            return miss
        return None

    def _predict_cached(self, tokens: int, prompt: Prompt, record: RequestRecord) -> int:
        """The prefix index is slow to notice evictions, so the backend's counters correct it."""
        tally = self.tallies.get(record.prefill_backend or record.backend or "")
        share = max(0, 1 - record.uncached / prompt.tokens) * (tally.found_share if tally else 1)
        return int(tokens * share)

    def _block_tokens(self, backend: Backend) -> int:
        member = self._members.get(backend.name)
        return (member and member.stats and member.stats.block_tokens) or _DEFAULT_BLOCK_TOKENS

    def forget(self, model: str) -> None:
        """Drop the series of an adapter that is gone: a trainer makes new names without end."""
        _drop(self.requests, model)
        _drop(self.alias_requests, model)
        self.broken.pop(model, None)
        self.model_ttft.pop(model, None)
        if earlier := self._unloaded.get(model):
            earlier.cancel()
        later = asyncio.get_running_loop().call_later
        self._unloaded[model] = later(BILL_LINGER_SECONDS, self._drop_bills, model)

    def _drop_bills(self, model: str) -> None:
        del self._unloaded[model]
        if model not in self._named:
            self.bills.drop(model)

    def close(self) -> None:
        if self._log:
            self._log.flush()
        if self._trace:
            self._trace.close()


def _drop(series: dict[Any, Any], model: str) -> None:
    """The model is the second label of each."""
    for labels in [labels for labels in series if labels[1] == model]:
        del series[labels]

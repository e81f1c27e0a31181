"""The Prometheus page, built afresh for each scrape. docs/monitoring.md lists its metrics."""

import asyncio
import io
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.misses.causes import CAUSES
from lbproxy.misses.changes import Part
from lbproxy.observe.bills import Bill
from lbproxy.observe.logs import STDERR
from lbproxy.observe.recorder import OTHER, Histogram, Recorder
from lbproxy.observe.slices import SLICE_SIZE
from lbproxy.observe.tables import Column, format_table, label
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.settings.reload import Reloader

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TOKEN_KINDS = ("prompt", "cached", "output")


def _unless_0(figure: str) -> Callable[[Bill], int | None]:
    """Most tenants meet few of the causes, and ten more series each would double the page."""
    return lambda bill: getattr(bill, figure) or None


_BILL_COLUMNS: list[Column[Bill]] = [
    Column("billed_requests_total", "Answered requests.", attrgetter("requests")),
    *(Column(f"{k}_tokens_total", f"Their {k} tokens.", attrgetter(k)) for k in _TOKEN_KINDS),
    Column("audio_seconds_total", "Transcribed audio.", _unless_0("audio_seconds")),
    *(
        Column(
            "estimated_tokens_total",
            "The part of those that no backend reported.",
            attrgetter(f"estimated_{kind}"),
            f',kind="{kind}"',
        )
        for kind in _TOKEN_KINDS
    ),
    *(
        Column("uncached_tokens_total", "Uncached tokens.", _unless_0(cause), f',cause="{cause}"')
        for cause in CAUSES
    ),
    *(
        Column(
            "changed_tokens_total",
            "Those with the cause `changed`, by the part of the prompt that differs.",
            _unless_0(f"changed_{part}"),
            f',part="{part}"',
        )
        for part in Part
    ),
]


class Metrics:
    """Builds the page from the recorder's counts and the fleet's state."""

    def __init__(self, fleet: Fleet, recorder: Recorder, reloader: Reloader) -> None:
        self._fleet, self._recorder, self._reloader = fleet, recorder, reloader
        self._one_at_a_time = asyncio.Lock()  # Or each scraper would add its slice to every delay.

    async def chunks(self) -> AsyncIterator[bytes]:
        """The page, in parts that are each quick to send."""
        async with self._one_at_a_time:
            pieces = deque([await self._of_the_proxy()])
            for table in (self._of_bills, self._of_tenants, self._of_backends):
                pieces += await table()
        while pieces:
            yield b"".join(pieces.popleft() for _ in range(min(SLICE_SIZE, len(pieces))))
            await asyncio.sleep(0)

    async def page(self) -> bytes:
        page = io.BytesIO()  # Unlike a join, this copies the page a chunk at a time.
        async for chunk in self.chunks():
            page.write(chunk)
        return page.getvalue()

    async def _of_the_proxy(self) -> bytes:
        families = []
        for family in self._families():
            families.append(family)
            await asyncio.sleep(0)
        # With hundreds of models, formatting takes tens of milliseconds.
        return await asyncio.to_thread(generate_latest, _Snapshot(families))

    def _families(self) -> Iterator[Metric]:
        yield from _fleet_families(self._fleet, self._recorder)
        yield from _request_families(self._fleet, self._recorder)
        failed = {name: name in self._reloader.failed for name in self._reloader.settings.files}
        yield _family("reload_failed", "1 while a followed file is bad.", "file", failed)
        unused = {(): len(self._reloader.warnings)}
        yield _family("settings_warnings", "Likely slips in the followed files.", "", unused)
        lost = {(): STDERR.dropped_lines}
        yield _family("log_lines_dropped_total", "Lines that stderr did not take.", "", lost)

    async def _of_bills(self) -> list[bytes]:
        def labels(bill: Bill) -> str:
            return f"{label('model', bill.model)},{label('tenant', bill.tenant)}"

        return await format_table(_BILL_COLUMNS, self._recorder.bills.totals.values(), labels)

    async def _of_tenants(self) -> list[bytes]:
        limited = self._recorder.rate_limited
        column = Column[str](
            "rate_limited_total", "Requests past a tenant's limit.", lambda t: limited.get(t, 0)
        )
        tenants = self._recorder.tenants | limited.keys()
        return await format_table([column], tenants, lambda tenant: label("tenant", tenant))

    async def _of_backends(self) -> list[bytes]:
        columns, members = _backend_columns(self._fleet, self._recorder), self._fleet.members
        return await format_table(columns, members.values(), lambda m: label("backend", m.name))


class _Snapshot(Collector):
    """Families that no longer change, so that a thread may format them."""

    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return [*self._families, *ProcessCollector(registry=None).collect()]


def _fleet_families(fleet: Fleet, recorder: Recorder) -> Iterator[Metric]:
    # An autoscaler needs a 0, not a missing series.
    depths = Counter({(model, DEFAULT_TENANT): 0 for model in (*fleet.catalog.named, OTHER)})
    for pool in (fleet.splitter.decoders, fleet.splitter.prefillers):
        for model, tenant, depth in pool.queue.depths():
            depths[recorder.labels(model, tenant)] += depth
        for waiter in pool.backpressure.waiters:
            depths[recorder.labels(waiter.prompt.model, waiter.prompt.tenant)] += 1
    yield _family("queue_depth", "Requests waiting in the proxy.", "model tenant", depths)
    demand = fleet.scheduler.admission.demand([*fleet.catalog.named] or [None])
    by_label = {model or OTHER: each for model, each in demand.items()}
    ratios = {model: each.ratio for model, each in by_label.items()}
    yield _family(
        "working_set_ratio", "Live conversations' tokens over the caches'.", "model", ratios
    )
    waiting = {model: len(each.waiting) for model, each in by_label.items()}
    yield _family("cache_waiting", "Requests waiting for room in a cache.", "model", waiting)
    splits = fleet.splitter.outcomes if fleet.has_roles else Counter()
    yield _family("splits_total", "Prompts that were split, or why not.", "outcome", splits)
    if (peers := fleet.scheduler.peers) is not None:
        yield _family("peers", "Other replicas heard through Redis.", "", {(): peers})


def _request_families(fleet: Fleet, recorder: Recorder) -> Iterator[Metric]:
    yield _family("requests_total", "Finished requests.", "route model status", recorder.requests)
    yield _family("errors_total", "Requests that ended in an error.", "error", recorder.errors)
    yield _family("route_decisions_total", "Choices of a backend.", "reason", recorder.decisions)
    yield _family("retries_total", "Moves to another backend.", "cause", recorder.retries)
    yield _family("resumes_total", "Streams that were cut.", "outcome", recorder.resumes)
    # An alert on a rate would miss the failures that make a series appear.
    broken = dict.fromkeys(fleet.catalog.named, 0) | recorder.broken
    yield _family("broken_answers_total", "Failures after a status of 200.", "model", broken)
    aliased = recorder.alias_requests
    yield _family("alias_requests_total", "Requests for an alias.", "alias model", aliased)
    yield _histogram("ttft_seconds", "Time to a stream's first output.", recorder.ttft)
    yield _histogram("model_ttft_seconds", "The same, by model.", recorder.model_ttft)
    yield _histogram("typed_ttft_seconds", "The same, of typed turns.", recorder.typed_ttft)
    yield _histogram("request_duration_seconds", "Time to an answer's end.", recorder.duration)
    yield _histogram("queue_wait_seconds", "Time waited before a placement.", recorder.queue_wait)
    yield _histogram("ring_steps", "Backends skipped as over the bound.", recorder.ring_steps)


def _backend_columns(fleet: Fleet, recorder: Recorder) -> list[Column[Member]]:
    tallies = recorder.tallies
    return [
        Column("backend_up", "1 if it takes requests.", fleet.is_up),
        Column("backend_on_hold", "1 while paused through /admin/fleet.", lambda m: m.admin_paused),
        Column("backend_inflight", "This replica's open requests.", lambda m: m.backend.inflight),
        Column("backend_load", "Open requests from all replicas.", lambda m: m.backend.load),
        Column("backend_bound", "The highest load at which it takes another.", fleet.bound),
        Column("backend_pending_tokens", "Tokens yet to prefill.", lambda m: m.backend.pending),
        Column(
            "backend_first_choices_total",
            "Requests for which the ring pointed here first.",
            lambda m: tallies[m.name].first_choices,
        ),
        Column(
            "backend_final_choices_total",
            "Requests sent here.",
            lambda m: tallies[m.name].final_choices,
        ),
        Column(
            "backend_predicted_prompt_tokens_total",
            "Prompt tokens sent here, by the proxy's estimate.",
            lambda m: tallies[m.name].estimated_tokens,
        ),
        Column(
            "backend_predicted_cached_tokens_total",
            "Those of them that the proxy expected to be cached.",
            lambda m: tallies[m.name].predicted_hits,
        ),
        Column(
            "backend_reported_prompt_tokens_total",
            "Prompt tokens looked up in its cache, by its own metrics.",
            lambda m: m.stats.cache_queries if m.stats else None,
        ),
        Column(
            "backend_reported_cached_tokens_total",
            "Those of them that it found.",
            lambda m: m.stats.cache_hits if m.stats else None,
        ),
    ]


def _family(name: str, meaning: str, labels: str, values: Mapping[Any, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"lbproxy_{name}", meaning, labels=labels.split())
    for key, value in values.items():
        family.add_metric([*map(str, key)] if isinstance(key, tuple) else [key], float(value))
    return family


def _histogram(name: str, meaning: str, values: Histogram | Mapping[str, Histogram]) -> Metric:
    """One histogram, or one for each model."""
    is_one = isinstance(values, Histogram)
    family = HistogramMetricFamily(f"lbproxy_{name}", meaning, labels=[] if is_one else ["model"])
    for model, each in ({"": values} if isinstance(values, Histogram) else values).items():
        bounds = [*(str(float(bound)) for bound in each.bounds), "+Inf"]
        buckets = list(zip(bounds, accumulate(each.counts), strict=True))
        family.add_metric([] if is_one else [model], buckets, each.sum)
    return family

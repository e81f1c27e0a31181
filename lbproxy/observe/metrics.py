"""The Prometheus page, built afresh for each scrape."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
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
from lbproxy.observe.logs import STDERR
from lbproxy.observe.recorder import OTHER, Histogram, Recorder, Tally
from lbproxy.scheduler.prompt import DEFAULT_TENANT

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return [*self._families, *ProcessCollector(registry=None).collect()]


async def render_metrics(fleet: Fleet, recorder: Recorder) -> bytes:
    families = list(_request_families(fleet, recorder))
    for family in _backend_families(fleet, recorder):
        families.append(family)
        await asyncio.sleep(0)
    # Formatting takes tens of milliseconds for a large fleet; a thread lets streams go on.
    return await asyncio.to_thread(generate_latest, _Snapshot(families))


def _request_families(fleet: Fleet, recorder: Recorder) -> Iterator[Metric]:
    # An autoscaler needs a 0, not a missing series.
    depths = Counter({(model, DEFAULT_TENANT): 0 for model in (*fleet.catalog.named, OTHER)})
    for pool in (fleet.splitter.decoders, fleet.splitter.prefillers):
        for model, tenant, depth in pool.queue.depths():
            depths[recorder.labels(model, tenant)] += depth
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
    yield _family("requests_total", "Finished requests.", "route model status", recorder.requests)
    yield _family("errors_total", "Requests that ended in an error.", "error", recorder.errors)
    yield _family("route_decisions_total", "Choices of a backend.", "reason", recorder.decisions)
    yield _family("retries_total", "Moves to another backend.", "cause", recorder.retries)
    yield _family("resumes_total", "Streams that were cut.", "outcome", recorder.resumes)
    lost = {(): STDERR.dropped_lines}
    yield _family("log_lines_dropped_total", "Lines that stderr did not take in time.", "", lost)
    # An alert on a rate would miss the failures that make a series appear.
    broken = dict.fromkeys(fleet.catalog.named, 0) | recorder.broken
    yield _family("broken_answers_total", "Failures after a status of 200.", "model", broken)
    aliased = recorder.alias_requests
    yield _family("alias_requests_total", "Requests for an alias.", "alias model", aliased)
    yield from _tenant_families(recorder)
    yield _histogram("ttft_seconds", "Time to a stream's first output.", recorder.ttft)
    yield _histogram("model_ttft_seconds", "The same, by model.", recorder.model_ttft)
    yield _histogram("request_duration_seconds", "Time to an answer's end.", recorder.duration)
    yield _histogram("queue_wait_seconds", "Time held before a placement.", recorder.queue_wait)
    yield _histogram("ring_steps", "Backends skipped as over the bound.", recorder.ring_steps)


def _tenant_families(recorder: Recorder) -> Iterator[Metric]:
    bills, limited = (
        recorder.bills.items(),
        dict.fromkeys(recorder.tenants, 0) | recorder.rate_limited,
    )
    yield _family("rate_limited_total", "Requests past a tenant's limit.", "tenant", limited)
    requests = {labels: bill.requests for labels, bill in bills}
    yield _family("billed_requests_total", "Answered requests.", "model tenant", requests)
    estimated: dict[tuple[str, ...], int] = {}
    for kind in ("prompt", "cached", "output"):
        tokens = {labels: getattr(bill.tokens, kind) for labels, bill in bills}
        yield _family(f"{kind}_tokens_total", f"Their {kind} tokens.", "model tenant", tokens)
        estimated |= {(*labels, kind): getattr(bill.estimated, kind) for labels, bill in bills}
    meaning = "The part of those that no backend reported."
    yield _family("estimated_tokens_total", meaning, "model tenant kind", estimated)


def _backend_families(fleet: Fleet, recorder: Recorder) -> Iterator[Metric]:
    def tally(member: Member) -> Tally:
        return recorder.tallies[member.name]

    def family(name: str, meaning: str, value: Callable[[Member], float | None]) -> Metric:
        values = {member.name: value(member) for member in fleet.members.values()}
        known = {backend: each for backend, each in values.items() if each is not None}
        return _family(f"backend_{name}", meaning, "backend", known)

    yield family("up", "1 if it takes requests.", fleet.is_up)
    yield family("on_hold", "1 during a pause through /admin/fleet.", lambda m: m.admin_paused)
    yield family("inflight", "Open requests from this replica.", lambda m: m.backend.inflight)
    yield family("load", "Open requests from all replicas.", lambda m: m.backend.load)
    yield family("bound", "The most it may hold and take another.", fleet.bound)
    yield family("pending_tokens", "Tokens yet to prefill.", lambda m: m.backend.pending)
    yield family(
        "first_choices_total",
        "Requests for which the ring pointed here first.",
        lambda m: tally(m).first_choices,
    )
    yield family("final_choices_total", "Requests sent here.", lambda m: tally(m).final_choices)
    yield family(
        "predicted_prompt_tokens_total",
        "Prompt tokens sent here, by the proxy's estimate.",
        lambda m: tally(m).estimated_tokens,
    )
    yield family(
        "predicted_cached_tokens_total",
        "Those of them that the proxy expected to be cached.",
        lambda m: tally(m).predicted_hits,
    )
    yield family(
        "reported_prompt_tokens_total",
        "Prompt tokens looked up in its cache, by its own metrics.",
        lambda m: m.stats.cache_queries if m.stats else None,
    )
    yield family(
        "reported_cached_tokens_total",
        "Those of them that it found.",
        lambda m: m.stats.cache_hits if m.stats else None,
    )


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

"""Reads vLLM's `/v1/models` and `/metrics`."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from lbproxy.scheduler.admission.cache import Reading

Cards = dict[str, dict[str, Any]]
"""Entries of `/v1/models`, by id."""

_SAMPLE = re.compile(
    rb"\n(process_start_time_seconds|vllm:(?:(?:cache|kv_offload)_config_info|engine_sleep_state"
    rb"|(?:prompt|generation)_tokens_total|prefix_cache_(?:queries|hits)_total"
    rb"|external_prefix_cache_hits_total|num_requests_(?:running|waiting|waiting_by_reason)"
    rb"|nixl_(?:bytes_transferred_sum|num_failed_transfers_total)"
    rb"|prompt_tokens_cached_by_source_total"
    rb"|request_prefill_(?:time_seconds|kv_computed_tokens)_sum))(\{.*\})? +(\S+)"
)
_LABEL = re.compile(r'(\w+)="([^"]*)"')


@dataclass(slots=True)
class EngineStats:
    """The figures that we use from one scrape of `/metrics`. None if the page lacks one."""

    started_at: float | None = None
    engines: int | None = None
    """How many the server has, whichever of them these figures are for."""
    asleep: bool = False
    cache_tokens: int | None = None
    offload_tokens: int | None = None
    block_tokens: int | None = None
    prefix_caching: bool | None = None
    tokens: float | None = None
    cache_queries: float | None = None
    cache_hits: float | None = None
    external_hits: float | None = None
    running: float | None = None
    waiting: float | None = None
    deferred: float = 0
    """Of those waiting, the ones that others pass: for a LoRA slot, a KV transfer or a grammar."""
    prefill_seconds: float | None = None
    prefill_tokens: float | None = None
    pulled_bytes: float | None = None
    pulled_tokens: float | None = None
    failed_transfers: float | None = None

    @property
    def capacity(self) -> int | None:
        """An offload tier holds copies of what is on the GPU, so the two do not add up."""
        return max(self.cache_tokens or 0, self.offload_tokens or 0) or None

    @property
    def shows_restarts(self) -> bool:
        return self.started_at is not None or self.tokens is not None

    def reading_since(self, earlier: "EngineStats") -> Reading | None:
        """What its prefix cache was asked for, and found, between the two scrapes."""
        if self.cache_queries is None or earlier.cache_queries is None or self.cache_hits is None:
            return None
        queried = self.cache_queries - earlier.cache_queries
        found = self.cache_hits - (earlier.cache_hits or 0)
        external = (self.external_hits or 0) - (earlier.external_hits or 0)
        # What it pulled from a prefill backend counts as an external hit, and is a miss to us.
        if self.pulled_tokens is not None:
            offloaded = max(0, external - (self.pulled_tokens - (earlier.pulled_tokens or 0)))
        else:
            offloaded = 0 if self.pulled_bytes else external
        found += offloaded
        if queried < 0 or found < 0 or self.prefix_caching is False:
            return None
        return Reading(
            queried, min(found, queried), self.running or 0, self.waiting or 0, offloaded
        )

    def restarted_since(self, earlier: "EngineStats") -> bool:
        if self.started_at and earlier.started_at and abs(self.started_at - earlier.started_at) > 1:
            return True
        return self.tokens is not None and self.tokens < (earlier.tokens or 0)


_COUNTERS = {
    "prompt_tokens_total": "tokens",
    "generation_tokens_total": "tokens",
    "prefix_cache_queries_total": "cache_queries",
    "prefix_cache_hits_total": "cache_hits",
    "external_prefix_cache_hits_total": "external_hits",
    "num_requests_running": "running",
    "num_requests_waiting": "waiting",
    "nixl_bytes_transferred_sum": "pulled_bytes",
    "nixl_num_failed_transfers_total": "failed_transfers",
    "request_prefill_time_seconds_sum": "prefill_seconds",
    "request_prefill_kv_computed_tokens_sum": "prefill_tokens",
}


def parse_models(page: bytes) -> Cards | None:
    try:
        return {card["id"]: card for card in msgspec.json.decode(page)["data"] if _named(card)}
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def ranks_warning(ranks: int | None, stats: EngineStats) -> str | None:
    """What is amiss with a server's `?ranks=`, by the engines that its metrics show."""
    if stats.engines is None or stats.engines == (ranks or 1):
        return None
    if ranks is None:
        effect = "and spreads requests over their caches by load alone"
    elif ranks > stats.engines:
        effect = f"not {ranks}, so the other ranks get no requests"
    else:
        effect = f"of which only {ranks} get requests"
    engines = f"{stats.engines} engines" if stats.engines > 1 else "one engine"
    return f"it has {engines}, {effect}. Give it ?ranks={stats.engines}."


def _named(card: Any) -> bool:
    return isinstance(card, dict) and isinstance(card.get("id"), str) and bool(card["id"])


def parse_metrics(page: bytes, rank: int | None = None) -> EngineStats:
    """Sum the engines' figures, or take one rank's. A full parser takes 100 times as long."""
    samples = list(_samples(page))
    # A node of a larger deployment labels its engines from its first global rank.
    labelled = {labels["engine"] for _, labels, _ in samples if "engine" in labels}
    engines = sorted(labelled, key=lambda label: (len(label), label))
    own = engines if rank is None else engines[rank : rank + 1]
    stats = EngineStats(engines=len(engines) or None)
    for name, labels, value in samples:
        if "engine" in labels and labels["engine"] not in own:
            continue
        if name == "process_start_time_seconds":
            stats.started_at = value
        elif name == "engine_sleep_state":
            stats.asleep |= labels.get("sleep_state") == "awake" and value == 0
        elif name == "cache_config_info":
            stats.block_tokens = _number(labels, "block_size") or None
            in_blocks = (stats.block_tokens or 0) * _number(labels, "num_gpu_blocks")
            tokens = _number(labels, "kv_cache_size_tokens") or in_blocks
            stats.cache_tokens = (stats.cache_tokens or 0) + tokens or None
            stats.prefix_caching = {"True": True, "False": False}.get(
                labels.get("enable_prefix_caching", "")
            )
        elif name == "prompt_tokens_cached_by_source_total":
            if labels.get("source") == "p2p":
                stats.pulled_tokens = (stats.pulled_tokens or 0) + value
        elif name == "num_requests_waiting_by_reason":
            stats.deferred += value if labels.get("reason") == "deferred" else 0
        elif name == "kv_offload_config_info":
            tokens = _number(labels, "cpu_kv_cache_size_tokens")
            stats.offload_tokens = (stats.offload_tokens or 0) + tokens or None
        else:
            setattr(stats, _COUNTERS[name], (getattr(stats, _COUNTERS[name]) or 0) + value)
    return stats


def _samples(page: bytes) -> Iterator[tuple[str, dict[str, str], float]]:
    for name, labels, text in _SAMPLE.findall(b"\n" + page):
        try:
            value = float(text)
        except ValueError:
            continue
        if math.isfinite(value):
            short_name = name.decode().removeprefix("vllm:")
            yield short_name, dict(_LABEL.findall(labels.decode(errors="replace"))), value


def _number(labels: dict[str, str], name: str) -> int:
    return int(text) if (text := labels.get(name, "")).isdecimal() and len(text) < 16 else 0

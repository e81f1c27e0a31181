"""Reads vLLM's `/v1/models` and `/metrics`."""

import math
import re
from dataclasses import dataclass
from typing import Any

import msgspec

Cards = dict[str, dict[str, Any]]
"""Entries of `/v1/models`, by id."""

_SAMPLE = re.compile(
    rb"\n(process_start_time_seconds|vllm:(?:cache_config_info|engine_sleep_state"
    rb"|(?:prompt|generation)_tokens_total|(?:gpu_)?prefix_cache_(?:queries|hits)_total"
    rb"|request_prefill_(?:time_seconds|kv_computed_tokens)_sum))(\{.*\})? +(\S+)"
)
_LABEL = re.compile(r'(\w+)="([^"]*)"')


@dataclass(slots=True)
class EngineStats:
    """None stands for a figure that the page does not give."""

    started_at: float | None = None
    asleep: bool = False
    cache_tokens: int | None = None
    prefix_caching: bool | None = None
    tokens: float | None = None
    cache_queries: float | None = None
    cache_hits: float | None = None
    prefill_seconds: float | None = None
    prefill_tokens: float | None = None

    def restarted_since(self, earlier: "EngineStats") -> bool:
        if self.started_at and earlier.started_at and abs(self.started_at - earlier.started_at) > 1:
            return True
        return self.tokens is not None and self.tokens < (earlier.tokens or 0)


_COUNTERS = {
    "prompt_tokens_total": "tokens",
    "generation_tokens_total": "tokens",
    "prefix_cache_queries_total": "cache_queries",
    "prefix_cache_hits_total": "cache_hits",
    "request_prefill_time_seconds_sum": "prefill_seconds",
    "request_prefill_kv_computed_tokens_sum": "prefill_tokens",
}


def parse_models(page: bytes) -> Cards | None:
    try:
        return {card["id"]: card for card in msgspec.json.decode(page)["data"] if _named(card)}
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _named(card: Any) -> bool:
    return isinstance(card, dict) and isinstance(card.get("id"), str) and bool(card["id"])


def parse_metrics(page: bytes, rank: int | None = None) -> EngineStats:
    """Sum the engines' figures, or take one rank's. A full parser takes 100 times as long."""
    stats = EngineStats()
    for raw_name, raw_labels, raw_value in _SAMPLE.findall(b"\n" + page):
        name = raw_name.decode().removeprefix("vllm:").removeprefix("gpu_")
        labels = dict(_LABEL.findall(raw_labels.decode(errors="replace")))
        try:
            value = float(raw_value)
        except ValueError:
            continue
        if not math.isfinite(value):
            continue
        if rank is not None and labels.get("engine", str(rank)) != str(rank):
            continue
        if name == "process_start_time_seconds":
            stats.started_at = value
        elif name == "engine_sleep_state":
            stats.asleep |= labels.get("sleep_state") == "awake" and value == 0
        elif name == "cache_config_info":
            stats.cache_tokens = (stats.cache_tokens or 0) + _capacity(labels) or None
            stats.prefix_caching = {"True": True, "False": False}.get(
                labels.get("enable_prefix_caching", "")
            )
        else:
            setattr(stats, _COUNTERS[name], (getattr(stats, _COUNTERS[name]) or 0) + value)
    return stats


def _capacity(labels: dict[str, str]) -> int:
    def number(name: str) -> int:
        return int(labels[name]) if labels.get(name, "").isdecimal() else 0

    return number("kv_cache_size_tokens") or number("block_size") * number("num_gpu_blocks")

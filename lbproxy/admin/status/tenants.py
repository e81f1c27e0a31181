"""Tenants against their limits, and aliases against their shares, over the last minute."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from lbproxy.admin.status.history import MINUTE_STEPS
from lbproxy.observe.recorder import OTHER, Recorder
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.tenants.limits import Limits

MAX_TENANTS = 100

_Totals = Counter[tuple[str, ...]]


class Terms:
    """It reads the recorder's totals once a step, so it costs a request nothing."""

    def __init__(self, recorder: Recorder, limits: Limits) -> None:
        self.aliases: Mapping[str, Mapping[str, float]] = {}
        self._recorder, self._limits = recorder, limits
        self._earlier: deque[_Totals] = deque([Counter()], maxlen=MINUTE_STEPS + 1)

    def end_step(self) -> None:
        self._earlier.append(self._totals())

    def summary(self, now: float) -> dict[str, Any]:
        minute = self._totals() - self._earlier[0]
        aliases = [
            {"alias": alias, "targets": [_target(minute, alias, *each) for each in shares.items()]}
            for alias, shares in self.aliases.items()
        ]
        return {"tenants": self._tenants(minute, now), "aliases": aliases}

    def _tenants(self, minute: _Totals, now: float) -> list[dict[str, Any]]:
        """Those that are refused come first, then the busiest."""
        buckets = self._limits.buckets
        if len(buckets) < 2 and not any(buckets.values()):
            return []
        names = sorted(
            {*buckets, *(key[1] for key in minute if key[0] == "requests")},
            key=lambda name: (-minute["limited", name], -minute["tokens", name], name),
        )
        return [
            {"tenant": name}
            | {kind: minute[kind, name] for kind in ("requests", "tokens", "limited")}
            | {
                "limits": {
                    kind: {"limit": bucket.limit, "remaining": max(0, int(bucket.level(now)))}
                    for kind, bucket in buckets.get(name, {}).items()
                }
            }
            for name in names[:MAX_TENANTS]
        ]

    def _totals(self) -> _Totals:
        recorder, totals = self._recorder, _Totals()
        for (_, tenant), bill in recorder.bills.items():
            totals["requests", _payer(tenant)] += bill.requests
            totals["tokens", _payer(tenant)] += bill.tokens.prompt + bill.tokens.output
        for tenant, count in recorder.rate_limited.items():
            totals["limited", _payer(tenant)] += count
        if not self.aliases:
            return totals
        totals.update({("alias", *pair): count for pair, count in recorder.alias_requests.items()})
        for (_, model, status), count in recorder.requests.items():
            totals["ended", model] += count
            totals["failed", model] += count * (status >= 500)
        totals.update({("failed", model): count for model, count in recorder.broken.items()})
        for model, ttft in recorder.model_ttft.items():
            totals["streams", model] = sum(ttft.counts)
            totals["ttft_ms", model] = round(ttft.sum * 1000)
        return totals


def _payer(tenant: str) -> str:
    return DEFAULT_TENANT if tenant == OTHER else tenant


def _target(minute: _Totals, alias: str, model: str, share: float) -> dict[str, Any]:
    """Its errors and TTFT cover all requests for the model, by whatever name."""
    figures = {kind: minute[kind, model] for kind in ("ended", "failed", "streams", "ttft_ms")}
    return {"model": model, "share": share, "requests": minute["alias", alias, model], **figures}

"""Each tenant's requests and tokens a minute, as buckets that hold a minute's worth."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lbproxy.errors import ProxyError
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.tenants.charge import Charge

MINUTE = 60
KINDS = ("requests", "tokens")


class Rates(NamedTuple):
    requests: int | None = None
    tokens: int | None = None


class Bucket:
    __slots__ = ("_at", "_level", "limit")

    def __init__(self, limit: int, now: float) -> None:
        self.limit, self._level, self._at = limit, float(limit), now

    def level(self, now: float) -> float:
        """Below 0 after answers that took more than their estimates."""
        return min(self.limit, self._level + (now - self._at) * self.limit / MINUTE)

    def take(self, amount: float, now: float) -> None:
        self._level, self._at = self.level(now) - amount, now

    def seconds_until(self, amount: int, now: float) -> float:
        """A full bucket admits anything, or a request above the limit could never go."""
        return max(0.0, min(amount, self.limit) - self.level(now)) * MINUTE / self.limit

    def resize(self, limit: int, now: float) -> None:
        """What was spent stays spent, but never for more than the new limit's minute."""
        if limit != self.limit:
            spent = self.limit - self.level(now)
            self.limit, self._level, self._at = limit, max(0, limit - spent), now


class Limits:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.buckets: dict[str, dict[str, Bucket]] = {}
        """By tenant and kind. Tenants that are not here share those of `default`."""
        self.unshared: dict[str, tuple[int, int]] | None = None
        """What other replicas have yet to hear of; None if there are none."""

    def configure(self, rates: Mapping[str, Rates]) -> None:
        now, before = self._clock(), self.buckets
        self.buckets = {tenant: {} for tenant in rates}
        for tenant, limits in rates.items():
            for kind, limit in zip(KINDS, limits, strict=True):
                if limit:
                    bucket = before.get(tenant, {}).get(kind) or Bucket(limit, now)
                    bucket.resize(limit, now)
                    self.buckets[tenant][kind] = bucket

    def begin(self, charge: Charge) -> dict[str, str]:
        return self.admit(charge.tenant, charge.tokens)

    def admit(self, tenant: str, tokens: int) -> dict[str, str]:
        """Charge one request, and return the headers for its answer. Raises a 429."""
        payer, now = self._payer(tenant), self._clock()
        buckets = self.buckets.get(payer, {})
        needed = {"requests": 1, "tokens": tokens}
        waits = {kind: bucket.seconds_until(needed[kind], now) for kind, bucket in buckets.items()}
        if not any(waits.values()):
            self._take(payer, 1, tokens, now, by_peer=False)
            return _headers(buckets, now)
        kind = max(waits, key=waits.__getitem__)
        seconds = math.ceil(waits[kind])
        raise ProxyError(
            429,
            "rate_limit_exceeded",
            f"The limit of {buckets[kind].limit} {kind} a minute is reached. "
            f"Try again in {seconds} s.",
            _headers(buckets, now) | {"Retry-After": str(seconds)},
        )

    def charge(self, tenant: str, requests: int, tokens: int, *, by_peer: bool = False) -> None:
        """Negative tokens give back what an estimate took too much."""
        self._take(self._payer(tenant), requests, tokens, self._clock(), by_peer=by_peer)

    def _take(self, payer: str, requests: int, tokens: int, now: float, *, by_peer: bool) -> None:
        for kind, bucket in (buckets := self.buckets.get(payer, {})).items():
            bucket.take(requests if kind == "requests" else tokens, now)
        if buckets and self.unshared is not None and not by_peer:
            earlier = self.unshared.get(payer, (0, 0))
            self.unshared[payer] = (earlier[0] + requests, earlier[1] + tokens)

    def _payer(self, tenant: str) -> str:
        return tenant if tenant in self.buckets else DEFAULT_TENANT


def _headers(buckets: Mapping[str, Bucket], now: float) -> dict[str, str]:
    headers = {}
    for kind, bucket in buckets.items():
        headers[f"x-ratelimit-limit-{kind}"] = str(bucket.limit)
        headers[f"x-ratelimit-remaining-{kind}"] = str(max(0, int(bucket.level(now))))
        headers[f"x-ratelimit-reset-{kind}"] = _duration(bucket.seconds_until(bucket.limit, now))
    return headers


def _duration(seconds: float) -> str:
    """As OpenAI spells it: 20ms, 1.5s, 6m0s."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    if not minutes and 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    return f"{f'{minutes}m' if minutes else ''}{milliseconds / 1000:g}s"

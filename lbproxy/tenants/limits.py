"""Enforces each tenant's limits: requests and tokens a minute, and requests open at once."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lbproxy.errors import ProxyError
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.tenants.charge import Charge

MINUTE = 60


class Rates(NamedTuple):
    """One tenant's limits. None is no limit."""

    requests: int | None = None
    tokens: int | None = None
    open_requests: int | None = None


class Bucket:
    """A token bucket whose size is a minute's allowance."""

    __slots__ = ("_at", "_level", "limit")

    def __init__(self, limit: int, now: float) -> None:
        self.limit, self._level, self._at = limit, float(limit), now

    def level(self, now: float) -> float:
        """Below 0 after answers that took more than their estimates."""
        return min(self.limit, self._level + (now - self._at) * self.limit / MINUTE)

    def take(self, amount: float, now: float) -> None:
        self._level, self._at = self.level(now) - amount, now

    def seconds_until(self, amount: int, now: float) -> float:
        """A full bucket is enough for any amount, or a request above the limit could never go."""
        return max(0.0, min(amount, self.limit) - self.level(now)) * MINUTE / self.limit

    def resize(self, limit: int, now: float) -> None:
        """Keep what was spent, up to the new limit: a lower one should not start with a debt."""
        if limit != self.limit:
            spent = self.limit - self.level(now)
            self.limit, self._level, self._at = limit, max(0, limit - spent), now


class Limits:
    """The state of all tenants' limits, with what other replicas have said of theirs."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.buckets: dict[str, dict[str, Bucket]] = {}
        """By tenant and kind. Tenants that are not here share those of `default`."""
        self._max_open: dict[str, int] = {}
        self._open = Counter[str]()
        self.open_elsewhere: dict[str, Mapping[str, int]] = {}
        """Open requests by replica and tenant."""
        self.unshared: dict[str, tuple[int, int]] | None = None
        """The requests and tokens that other replicas have yet to hear of; None if we are alone."""
        self.on_open_change: Callable[[], None] = lambda: None

    def configure(self, rates: Mapping[str, Rates]) -> None:
        now, before = self._clock(), self.buckets
        self.buckets = {tenant: {} for tenant in rates}
        self._max_open = {name: r.open_requests for name, r in rates.items() if r.open_requests}
        for tenant, limits in rates.items():
            for kind, limit in (("requests", limits.requests), ("tokens", limits.tokens)):
                if limit:
                    bucket = before.get(tenant, {}).get(kind) or Bucket(limit, now)
                    bucket.resize(limit, now)
                    self.buckets[tenant][kind] = bucket

    def begin(self, charge: Charge) -> dict[str, str]:
        """Charge one request, and return the headers for its answer. Raises a 429.

        Otherwise the charge now names the tenant that has paid, and must be given to `settle`.
        """
        payer, now = self._payer(charge.tenant), self._clock()
        buckets = self.buckets.get(payer, {})
        if buckets:
            _require_allowance(buckets, charge.tokens, now)
        if (most := self._max_open.get(payer)) is not None:
            elsewhere = sum(counts.get(payer, 0) for counts in self.open_elsewhere.values())
            if self._open[payer] + elsewhere >= most:
                message = f"The limit of {most} open requests is reached. Wait for one to end."
                raise ProxyError(429, "rate_limit_exceeded", message, _headers(buckets, now))
            self.on_open_change()
        self._open[payer] += 1
        charge.tenant = payer
        if not buckets:
            return {}
        self._take(payer, 1, charge.tokens, now, by_peer=False)
        return _headers(buckets, now)

    def settle(self, charge: Charge, tokens: int, *, is_free: bool = False) -> None:
        """End a request that has used these tokens. A free one is not counted as a request."""
        payer = charge.tenant
        self._open[payer] -= 1
        if payer in self._max_open:
            self.on_open_change()
        if self.buckets.get(payer):
            self._take(payer, -is_free, tokens - charge.tokens, self._clock(), by_peer=False)

    def open_here(self) -> dict[str, int]:
        """The open requests of the tenants that have a limit on them."""
        return {name: self._open[name] for name in self._max_open if self._open[name]}

    def charge(self, tenant: str, requests: int, tokens: int, *, by_peer: bool = False) -> None:
        """Negative amounts give back what was taken."""
        self._take(self._payer(tenant), requests, tokens, self._clock(), by_peer=by_peer)

    def _take(self, payer: str, requests: int, tokens: int, now: float, *, by_peer: bool) -> None:
        for kind, bucket in (buckets := self.buckets.get(payer, {})).items():
            bucket.take(requests if kind == "requests" else tokens, now)
        if buckets and self.unshared is not None and not by_peer:
            earlier = self.unshared.get(payer, (0, 0))
            self.unshared[payer] = (earlier[0] + requests, earlier[1] + tokens)

    def _payer(self, tenant: str) -> str:
        return tenant if tenant in self.buckets else DEFAULT_TENANT


def _require_allowance(buckets: Mapping[str, Bucket], tokens: int, now: float) -> None:
    needed = {"requests": 1, "tokens": tokens}
    waits = {kind: bucket.seconds_until(needed[kind], now) for kind, bucket in buckets.items()}
    kind = max(waits, key=waits.__getitem__)
    if seconds := math.ceil(waits[kind]):
        raise ProxyError(
            429,
            "rate_limit_exceeded",
            f"The limit of {buckets[kind].limit} {kind} a minute is reached. "
            f"Try again in {seconds} s.",
            _headers(buckets, now) | {"Retry-After": str(seconds)},
        )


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

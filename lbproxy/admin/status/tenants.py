"""Tenants against their limits, over the last minute."""

import heapq
from collections import Counter, deque
from itertools import islice
from typing import Any

from lbproxy.observe.bills import MINUTE_STEPS
from lbproxy.observe.recorder import OTHER, Recorder
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.tenants.limits import Limits

MAX_TENANTS = 100  # Rows in the status; a fleet may have thousands of tenants.


class Tenants:
    """The status's rows of tenants: those that are refused first, then the busiest."""

    def __init__(self, recorder: Recorder, limits: Limits) -> None:
        self._recorder, self._limits = recorder, limits
        self._limited: deque[Counter[str]] = deque([Counter()], maxlen=MINUTE_STEPS + 1)

    def note_limited(self, tenant: str) -> None:
        """A request of this tenant got a 429 for a limit."""
        self._limited[-1][tenant if tenant in self._recorder.tenants else DEFAULT_TENANT] += 1

    def end_step(self) -> None:
        self._limited.append(Counter())

    async def summary(self, now: float) -> dict[str, Any]:
        if len(self._limits.buckets) < 2 and not any(self._limits.buckets.values()):
            return {"tenants": [], "more_tenants": 0, "limited_tenants": 0}
        requests, tokens, limited = Counter[str](), Counter[str](), Counter[str]()
        async for bill in self._recorder.bills.last_minute():
            tenant = DEFAULT_TENANT if bill.tenant == OTHER else bill.tenant
            requests[tenant] += bill.requests
            tokens[tenant] += bill.prompt + bill.output
        for step in self._limited:
            limited.update(step)
        buckets, active = self._limits.buckets, requests.keys() | limited.keys()
        names = heapq.nsmallest(
            MAX_TENANTS, active, key=lambda name: (-limited.get(name, 0), -tokens[name], name)
        )
        idle = buckets.keys() - active
        names += islice(sorted(idle), MAX_TENANTS - len(names))
        rows = [
            {
                "tenant": name,
                "requests": requests[name],
                "tokens": tokens[name],
                "limited": limited[name],
                "limits": {
                    kind: {"limit": bucket.limit, "remaining": max(0, int(bucket.level(now)))}
                    for kind, bucket in buckets.get(name, {}).items()
                },
            }
            for name in names
        ]
        more = len(active) + len(idle) - len(rows)
        return {"tenants": rows, "more_tenants": more, "limited_tenants": len(limited)}

"""Each backend's entry in the status."""

import logging
from collections.abc import Callable
from typing import Any

from lbproxy.admin.status.caches import Caches
from lbproxy.admin.status.history import History
from lbproxy.admin.status.liveness import Liveness
from lbproxy.admin.status.outcomes import Outcomes
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member

log = logging.getLogger(__name__)

_FIRST_RUN = 1  # `Health.recoveries` of a backend that has come up once.


class Backends:
    """Joins what the fleet knows of a backend with what its requests have shown."""

    def __init__(
        self, fleet: Fleet, history: History, outcomes: Outcomes, caches: Caches, live: Liveness
    ) -> None:
        self._fleet, self._history, self._outcomes = fleet, history, outcomes
        self._caches, self._liveness = caches, live
        self._runs: dict[str, tuple[int, int]] = {}
        self._warned: set[str] = set()

    def end_step(self) -> None:
        self._notice_restarts()
        members = self._fleet.members.values()
        for member in filter(self._has_foreign_traffic, members):
            if member.name not in self._warned:
                self._warned.add(member.name)
                log.warning(
                    "Backend %s has requests that this replica did not send, so no conversation "
                    "waits for room in its cache. If they come from other replicas of lbproxy, "
                    "give all of them one LBPROXY_REDIS_URL",
                    member.name,
                )
        self._warned &= self._runs.keys()

    def describer(self) -> Callable[[Member], dict[str, Any]]:
        """Gathers once what concerns all backends, for describing many."""
        self._notice_restarts()
        faults, hanging = self._outcomes.faults(), self._liveness.hanging()
        return lambda m: self._describe(m, faults.get(m.name, {}), hanging.get(m.name))

    def _notice_restarts(self) -> None:
        members, earlier = self._fleet.members.values(), self._runs
        self._runs = {m.name: (m.health.recoveries, m.backend.cache.id) for m in members}
        for name, (recoveries, cache_id) in self._runs.items():
            recovered, was_id = earlier.get(name, (_FIRST_RUN, cache_id))
            if recoveries > recovered or cache_id != was_id:
                self._outcomes.forget_faults(name)

    def _has_foreign_traffic(self, member: Member) -> bool:
        scheduler = self._fleet.scheduler
        would_admit = scheduler.admission.enabled and scheduler.policy.max_cache_wait > 0
        return would_admit and member.backend.cache.has_foreign_traffic

    def _describe(
        self, member: Member, faults: dict[str, int], hanging: float | None
    ) -> dict[str, Any]:
        backend, stats = member.backend, member.stats
        history = self._history.backends.get(member.name)
        is_failing = bool(faults) and self._outcomes.is_failing(member.name)
        refuses_key = self._outcomes.sends_own_key and (
            member.models_status in (401, 403) or (is_failing and "denied" in faults)
        )
        reports_cache = stats is not None and stats.cache_queries is not None
        return {
            "name": member.name,
            "url": member.endpoint.url,
            "state": member.health.state.value,
            "cause": member.health.cause,
            "standing": member.health.standing.value,
            "faults": faults,
            "failing": is_failing,
            "refuses_key": refuses_key,
            "hanging_seconds": hanging,
            "up": self._fleet.is_up(member),
            "drained": member.drained,
            "role": member.options.role,
            "leases": member.leases,
            "leaving": member.leaving,
            "on_hold": member.admin_paused,
            "lacks_engine": member.lacks_engine,
            "weight": backend.weight,
            "models": None if backend.models is None else sorted(backend.models),
            "inflight": backend.inflight,
            "load": backend.load,
            "bound": self._fleet.bound(member),
            "pending_tokens": backend.backlog,
            "cache": self._caches.of_backend(member),
            "cache_source": "reported" if reports_cache else "predicted",
            "thrashing": history.hits.thrashing if history else None,
            "foreign_traffic": self._has_foreign_traffic(member),
            "history": list(history.steps) if history else [],
        }

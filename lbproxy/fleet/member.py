"""What the fleet knows of one backend."""

import logging
from collections.abc import Callable, Collection

from lbproxy.fleet.health import Health, State
from lbproxy.fleet.sources.addresses import Options
from lbproxy.scheduler.backend import Backend, Standing
from lbproxy.upstream.endpoint import Endpoint
from lbproxy.vllm.pages import Cards, EngineStats

log = logging.getLogger(__name__)

# Preempted requests come back one after another, so a first token does not show that all have.
RECOMPUTE_REPORTS = 3


class Member:
    """One backend of the fleet: a vLLM server, or one of its data-parallel ranks.

    After changing an attribute, call `sync` to pass it on to the scheduler's `Backend`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        options: Options,
        on_change: Callable[["Member", Collection[str]], None],
    ) -> None:
        self.endpoint, self.options = endpoint, options
        self.name = endpoint.name
        self.backend = Backend(self.name, options.weight)
        self.backend.standing = Standing.OUT
        self.health = Health()
        self.cards: Cards | None = None  # Its `/v1/models`, once that has been read.
        self.models_status: int | None = None  # Of the latest read; 0 if it had no answer.
        self.stats: EngineStats | None = None
        self.last_token = 0.0  # When its present silence began.
        self.probes_while_down = 0
        self.drained = self.present_at_start = self.has_served = False
        self.leaving = False  # No source lists it, and it is about to be removed.
        self.is_refusing = False  # Its latest answer was a 4xx.
        self.tells_pauses = True  # Until `/is_paused` turns out not to exist.
        self.admin_paused = False  # A call through `/admin/fleet` makes its new requests wait.
        self.in_control_call = False  # It has yet to answer a call through `/admin/fleet`.
        self.recomputing = 0
        """After a control call: how many reports in a row must still show tokens."""
        self.models_asked_at = self.pause_asked_at = 0.0  # Of the answers that are in use.
        self.legs = 0  # Prompts that it is prefilling for decode servers.
        self.leases = 0  # Prefilled prompts whose KV blocks may still be pinned on it.
        self.ease = 1.0  # The share of its weight that it has reached since it joined.
        self._on_change = on_change
        self._logged = State.STARTING
        self._synced: tuple[object, ...] = ()

    @property
    def is_paused(self) -> bool:
        return self.admin_paused or self.health.state is State.PAUSED

    @property
    def lacks_engine(self) -> bool:
        """It is a rank that its server does not have."""
        rank, engines = self.endpoint.rank, self.stats.engines if self.stats else None
        return rank is not None and engines is not None and rank >= engines

    def woke_since(self, moment: float) -> bool:
        """Whether an admin's pause has ended since, which outdates a probe from then."""
        return not self.admin_paused and moment <= self.backend.paused_until

    def expect_recompute(self, now: float) -> None:
        """A pause or a cache reset preempts open requests, which then prefill from the start."""
        self.last_token = now
        self.recomputing = RECOMPUTE_REPORTS if self.backend.load else 0

    def note_adapter(self, name: str, now: float) -> None:
        """List an adapter that another replica has loaded, until we read the real list."""
        if self.cards and name not in self.cards:
            base = next(iter(self.cards))
            card = {"id": name, "object": "model", "created": 0, "owned_by": "vllm", "parent": base}
            self.cards, self.models_asked_at = self.cards | {name: card}, now
            self.sync()

    def sync(self) -> None:
        backend, health = self.backend, self.health
        if health.state is not self._logged:
            self._logged = health.state
            if health.cause:
                log.warning("Backend %s is %s: %s", self.name, health.state.value, health.cause)
            else:
                log.info("Backend %s is %s", self.name, health.state.value)
        before, earlier_models = backend.standing, backend.models or ()
        backend.standing = self._standing()
        listed = self.cards is not None or self.options.models
        backend.models = {*(self.cards or ()), *self.options.models} if listed else None
        if self.admin_paused and backend.models:
            # A trainer may unload an adapter to load its next version, so its requests must wait.
            backend.models = {*backend.models, *earlier_models}
        # Reading a thousand lists takes 20 s, and the first few read must not get all the traffic.
        backend.presumed = self.present_at_start and self.models_status is None and not listed
        backend.weight, backend.easing = self.options.weight * self.ease, self.ease < 1
        backend.cache.resize(
            self.options.cache_tokens or (self.stats.capacity if self.stats else None)
        )
        facts = (backend.models, backend.presumed, backend.weight)
        if facts != self._synced or before is not backend.standing:
            self._synced = facts
            self._on_change(self, earlier_models)

    def _standing(self) -> Standing:
        standing = self.health.standing
        if self.drained or self.admin_paused or self.lacks_engine or standing is Standing.OUT:
            return Standing.OUT
        if self.leaving or (standing is Standing.TRIAL and self.backend.inflight):
            return Standing.RESERVE
        return standing

"""The settings that steer the scheduler. docs/settings.md explains each under the same name."""

from dataclasses import dataclass

from lbproxy.scheduler.backend import Backend, Group


@dataclass(frozen=True, slots=True)
class Policy:
    """The scheduler's settings, as plain numbers."""

    mean_load_factor: float = 1.25
    min_load_threshold: int = 0
    load_slack: float = 0
    replication: int = 256
    max_backend_inflight: int | None = None
    prefill_budget: int | None = None
    prefill_delay_factor: float = 0
    max_queue: int = 10_000
    max_queue_bytes: int = 512 << 20
    queue_timeout: float = 60
    no_backend_wait: float = 0
    max_cache_wait: float = 0
    """0 turns admission by working set off."""
    max_cache_wait_bytes: int = 512 << 20
    split_threshold: int = 2048
    waits_for_cache: bool = True
    """Whether a waiting request may pass up a free backend for the one that has its prefix."""

    @property
    def limits_backends(self) -> bool:
        """Whether the operator has set a cap or a prefill control."""
        return bool(
            self.max_backend_inflight or self.prefill_budget or self.prefill_delay_factor > 0
        )

    def load_per_weight(self, group: Group) -> float:
        return self.mean_load_factor * (group.load + 1) / group.weight

    def bound(self, backend: Backend, share: float) -> float:
        """The most requests that a backend may have open and still take another."""
        if backend.easing:
            return share
        return max(self.min_load_threshold, share + self.load_slack)

"""The scheduler's 429s and 503s, each with a `Retry-After` that says how long it may take."""

from collections.abc import Collection
from math import ceil

from lbproxy import errors
from lbproxy.errors import ProxyError
from lbproxy.scheduler.backend import Backend, Standing
from lbproxy.scheduler.backend_set import BackendSet
from lbproxy.scheduler.clock import Clock

# An outage is expected to last this long yet, plus this share of its age. A client that follows
# the header then makes its sixth try after a minute; opencode gives up after about seven.
OUTAGE_SECONDS, OUTAGE_SHARE = 5, 0.5
MAX_RETRY_AFTER = 60  # The OpenAI and Anthropic SDKs ignore a larger value.


class Refusals:
    """Builds refusals, and keeps the time at which each backend was last fit."""

    def __init__(self, backend_set: BackendSet, clock: Clock) -> None:
        self._backend_set, self._clock = backend_set, clock
        self._unfit_since: dict[Backend, float] = {}
        self._last_removal = clock.time()

    def note_standings(self) -> None:
        """Call after any backend's standing has changed."""
        now, earlier = self._clock.time(), self._unfit_since
        self._unfit_since = {
            backend: earlier.get(backend, now)
            for backend in self._backend_set
            if backend.standing is not Standing.FIT
        }

    def note_removal(self) -> None:
        self._last_removal = self._clock.time()

    def no_backend(self, model: str | None, only: Collection[Backend] | None = None) -> ProxyError:
        now, backends = self._clock.time(), only or self._backend_set.serving(model, [*Standing])
        starts = (self._unfit_since.get(backend, now) for backend in backends)
        age = now - max(starts, default=self._last_removal)
        return _retry_after(errors.no_backend(), OUTAGE_SECONDS + OUTAGE_SHARE * age)

    def queue_full(self, oldest: float | None) -> ProxyError:
        """`oldest` is the arrival of the request that has waited longest, if any waits."""
        waited = 0 if oldest is None else self._clock.time() - oldest
        return _retry_after(errors.queue_full(), waited)

    def queue_timeout(self, waited: float) -> ProxyError:
        return _retry_after(errors.queue_timeout(), waited)


def _retry_after(refusal: ProxyError, seconds: float) -> ProxyError:
    refusal.headers["Retry-After"] = str(min(MAX_RETRY_AFTER, max(1, ceil(seconds))))
    return refusal

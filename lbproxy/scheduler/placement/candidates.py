"""What a strategy is given, and what it returns."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

from lbproxy.scheduler.backend import Backend, Group
from lbproxy.scheduler.placement.first_tokens import FirstTokenTimes
from lbproxy.scheduler.placement.index import Index, Match
from lbproxy.scheduler.placement.ring import Ring
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import Prompt


class Choice(NamedTuple):
    """A strategy's answer: the backend, and why."""

    backend: Backend
    reason: str
    """One of a few fixed words: it becomes a response header and a metric label."""


class Strategy(Protocol):
    """Picks a backend for each request. Users may supply their own."""

    def choose(self, prompt: Prompt, candidates: "Candidates") -> Choice:
        """Pick one of `candidates.backends`, without blocking."""


class Candidates:
    """The backends that may take one request: fit, serving its model, untried and with room.

    Strategies may use `backends`, `within_bound`, `on_ring`, `least_loaded` and `cached_tokens`.
    The other attributes are private to lbproxy.
    """

    __slots__ = (
        "_policy",
        "backends",
        "first",
        "first_tokens",
        "group",
        "index",
        "load_per_weight",
        "match",
        "ring",
        "scores",
        "steps",
    )  # fmt: skip

    def __init__(
        self,
        backends: Collection[Backend],
        group: Group,
        policy: Policy,
        ring: Ring,
        index: Index,
        match: Match,
        first_tokens: FirstTokenTimes,
    ) -> None:
        self.backends = backends
        """Never empty."""
        self.index, self.match, self.first_tokens = index, match, first_tokens
        self.first: Backend | None = None  # The first on the ring, within the bound or not.
        self.steps = 0  # Backends passed on the ring before one was within the bound.
        self.scores: dict[Backend, float] | None = None  # Collected only for an explanation.
        self._policy, self.ring, self.group = policy, ring, group
        self.load_per_weight = policy.load_per_weight(group)

    def within_bound(self, backend: Backend) -> bool:
        # `load`, not `load + 1`: below one request per backend, nobody would meet that bound.
        load, share = backend.load, self.load_per_weight * backend.weight
        return load <= share or load <= self._policy.bound(backend, share)

    def on_ring(self, key: int) -> Iterator[Backend]:
        """Yield the candidates within the bound, clockwise from a 64-bit key.

        If none is within it, yield the least loaded alone.
        """
        found, load_per_weight = False, self.load_per_weight
        for backend in self.ring.walk(key, self.backends):
            self.first = self.first or backend
            # The first test only spares most backends the call.
            if backend.load <= load_per_weight * backend.weight or self.within_bound(backend):
                found = True
                yield backend
            elif not found:
                self.steps += 1
        if not found:
            yield self.least_loaded()

    def least_loaded(self) -> Backend:
        """Ties go to whichever took a request longest ago, so cold caches fill evenly."""
        return min(self.backends, key=lambda b: (b.load / b.weight, b.last_chosen))

    def cached_tokens(self, backend: Backend) -> int:
        """How many of the prompt's leading tokens the backend probably has cached."""
        return self.match.cached_on(backend)

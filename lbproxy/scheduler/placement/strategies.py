"""The simple strategies, and the table of all strategies by name."""

import logging
import re
from collections.abc import Callable

from lbproxy.scheduler.placement.adaptive import Adaptive, WeightedRandom
from lbproxy.scheduler.placement.candidates import Candidates, Choice, Strategy
from lbproxy.scheduler.plugins import load_class
from lbproxy.scheduler.prompt import Prompt

log = logging.getLogger(__name__)

# Without slack, the bound moves conversations off their caches whenever few requests are open.
ADAPTIVE_LOAD_SLACK = 8


class PrefixHash:
    """Consistent hashing with bounded loads, on the prompt's opening or the session id."""

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        key = prompt.prefix_key if prompt.affinity is None else prompt.affinity
        if key is None:
            return Choice(candidates.least_loaded(), "load")
        backend = next(candidates.on_ring(key))
        return Choice(backend, "ring" if backend is candidates.first else "overflow")


class LeastLoad:
    """The backend with the fewest open requests for its weight."""

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        return Choice(candidates.least_loaded(), "load")


class RoundRobin:
    """Smooth weighted round robin, as in nginx."""

    def __init__(self) -> None:
        self._credit: dict[str, float] = {}

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        credit, backends = self._credit, candidates.backends
        if len(credit) > 10_000 + len(backends):  # Most of these names have left the fleet.
            credit.clear()
        for backend in backends:
            credit[backend.name] = credit.get(backend.name, 0) + backend.weight
        best = max(backends, key=lambda backend: credit[backend.name])
        credit[best.name] -= sum(backend.weight for backend in backends)
        return Choice(best, "turn")


class _Guarded:
    """Wraps a user's strategy: if that fails, the request goes to the least loaded backend."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._reported = False

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        try:
            backend, reason = self._strategy.choose(prompt, candidates)
            if backend not in candidates.backends:
                raise ValueError(f"{backend!r} is not one of the candidates")
            if not re.fullmatch(r"[\w.-]{1,64}", reason, re.ASCII):
                raise ValueError(f"the reason {reason!r} is not a single word")
        except Exception:
            if not self._reported:
                self._reported = True
                log.exception("The strategy failed; such requests go to the least loaded backend")
            return Choice(candidates.least_loaded(), "strategy-error")
        return Choice(backend, reason)


STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "adaptive": Adaptive,
    "prefix-hash": PrefixHash,
    "least-load": LeastLoad,
    "round-robin": RoundRobin,
    "weighted-random": WeightedRandom,
}
CACHE_BLIND = ("least-load", "round-robin")


def make_strategy(name: str) -> Strategy:
    """Build a strategy from a key of `STRATEGIES` or from `package.module:Class`."""
    if name in STRATEGIES:
        return STRATEGIES[name]()
    return _Guarded(load_class(name, "choose")())

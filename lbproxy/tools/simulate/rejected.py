"""Rules that lbproxy does not offer, kept so that the `ramp` workload can show why."""

from collections.abc import Callable
from itertools import islice

from lbproxy.scheduler.placement.candidates import Candidates, Choice, Strategy
from lbproxy.scheduler.placement.strategies import PrefixHash
from lbproxy.scheduler.prompt import Prompt


class OldBound:
    """Counts the new request against the bound, and takes the first backend if none meets it."""

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        key, backends = prompt.prefix_key or 0, candidates.backends
        if candidates.load_per_weight >= 1:  # Otherwise not even an idle backend meets it.
            for backend in candidates.ring.walk(key, backends):
                if backend.load + 1 <= candidates.load_per_weight * backend.weight:
                    return Choice(backend, "ring")
        return Choice(next(candidates.ring.walk(key, backends)), "fallback")


class NextNeighbour(PrefixHash):
    """With fewer requests than backends, takes the less loaded of a backend and its successor."""

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        if candidates.group.load >= len(candidates.backends):
            return super().choose(prompt, candidates)
        pair = islice(candidates.ring.walk(prompt.prefix_key or 0, candidates.backends), 2)
        return Choice(min(pair, key=lambda backend: backend.load), "ring")


REJECTED: dict[str, Callable[[], Strategy]] = {
    "old-bound": OldBound,
    "next-neighbour": NextNeighbour,
}

"""Compares a backend's recent cache hits with those that it could have had."""

from collections import deque

from lbproxy.observe.recorder import Tally

# What is left of each sum after a step: half after 15 s. A backend counts a prompt some seconds
# after we do, so a shorter memory would compare different prompts.
MEMORY = 0.8
# A cache thrashes when it loses this share of its prompt tokens. Agents' prompts are about a tenth
# new, so their prefill has then grown fourfold.
THRASHING_SHARE = 0.3
LEAST_TOKENS = 5_000  # Losing fewer costs a GPU under a second.


class Hits:
    """Sums that fade from step to step.

    A finding must last two steps, since in one the backend's counters may only be late.
    """

    def __init__(self) -> None:
        self._sent = self._sent_before = self._predicted = 0.0  # In our estimated tokens.
        self._evicted = 0.0  # By the usage in its answers.
        self._queried = self._found = 0.0  # By its counters, or by our prediction if it has none.
        self._lost_shares, self._found_shares = deque([0.0], maxlen=2), deque([1.0], maxlen=2)

    def add(self, was: Tally, now: Tally, queried: float, found: float) -> None:
        self._sent = MEMORY * self._sent + now.estimated_tokens - was.estimated_tokens
        self._sent_before = MEMORY * self._sent_before + now.sent_before - was.sent_before
        self._predicted = MEMORY * self._predicted + now.predicted_hits - was.predicted_hits
        self._evicted = MEMORY * self._evicted + now.evicted - was.evicted
        self._queried, self._found = MEMORY * self._queried + queried, MEMORY * self._found + found
        hits = self._sent * self._found / self._queried if self._queried else self._predicted
        lost = max(self._sent_before - hits, self._evicted)
        lost = min(lost, self._sent)
        self._lost_shares.append(lost / self._sent if lost >= LEAST_TOKENS else 0)
        self._found_shares.append(min(1, hits / self._predicted) if self._predicted else 1)

    @property
    def thrashing(self) -> float | None:
        """The share of prompt tokens that it had computed before and has lost, if that is large."""
        return share if (share := min(self._lost_shares)) >= THRASHING_SHARE else None

    @property
    def found_share(self) -> float:
        """How much of the hits that we predicted it has had."""
        return max(self._found_shares)

"""What one backend's cache holds, and whether it is too small for its conversations.

Reported sizes mislead: they leave out most offload tiers, and our token counts are estimates. So
the hits that we expect are compared with those that the backend counts, a round at a time.
"""

from typing import NamedTuple

ASSUMED_TOKENS, LEAST_TOKENS = 1_000_000, 16_000  # Of a cache whose size is not given.
LEAST_SCALE = 0.25  # If even this little of the given size is lost, the size is not the cause.

ROUND = 0.25  # Of the cache: the prompt tokens that make a round of evidence.
LOSSY, CLEAN = 0.15, 0.04  # The share of prompt tokens that were expected to hit, and did not.
SPELL = 1.5  # Losses that last for this many passes over the working set are no accident.
PROBE = 1e-4  # While requests wait, the size grows by this times the square of its clean passes.
UNEXPLORED = 1.5  # A cache that has held more than its size is taken to hold half as much again.
STRANGERS = 1.5  # With this many times our requests, a backend has clients that we cannot hold.
BUSY = 0.5  # A backend that could prefill all its prompts in this share of its time needs no help.
MEMORY = 0.7  # Of the averages, from one round to the next.


class Reading(NamedTuple):
    """From a backend: prompt tokens since the last reading, and its requests now."""

    queried: float
    found: float
    running: float
    waiting: float


class Cache:
    def __init__(self) -> None:
        self.tokens = ASSUMED_TOKENS
        """Its size, as far as it has been learnt."""
        self.given: int | None = None
        """Its size by the backend's metrics or the operator."""
        self.working_set = 0
        """The tokens of its live conversations, each shared prefix once."""
        self.leaving = 0
        """The tokens of those that have just given up their place."""
        self.overflows = False
        """Whether it has been seen to lose conversations, and cannot afford to."""

        self.id = 0  # Changes on a restart, which voids the index's entries for it.
        self.written = 0  # Tokens that have passed through it: the index's clock.

        self.sent = self.expected = 0  # Prompt tokens in this round, and the hits among them.
        self.wanted = False  # Somebody has waited for it in this round.
        self._queried = self._found = self._began = 0.0
        self._congested = self._futile = False
        self._expected_before, self._set_before = 0.0, 0
        self._spell = self._spell_lost = 0.0  # Tokens queried, and lost, since a clean round.
        self._ours = self._theirs = self._busy = self._clean_passes = 0.0

    def resize(self, tokens: int | None) -> None:
        if tokens != self.given:
            self.given, self.tokens = tokens, tokens or ASSUMED_TOKENS

    def read(self, reading: Reading, load: int, token_seconds: float, now: float) -> None:
        """`load` is what we know to be open there; `token_seconds` is its time to prefill one."""
        self._queried += reading.queried
        self._found += reading.found
        self._congested |= reading.waiting > 0
        if self._queried < ROUND * self.tokens or now <= self._began:
            return
        self._ours = MEMORY * self._ours + load + 1
        self._theirs = MEMORY * self._theirs + reading.running + reading.waiting
        busy = self._queried * token_seconds / (now - self._began)
        self._busy = max(busy, MEMORY * self._busy + (1 - MEMORY) * busy)
        # A backend counts a request when it starts it, which may be a round after we did.
        expected = self.expected / (self.sent or 1)
        fewest, most = sorted((expected, self._expected_before))
        found = self._found / self._queried
        if self._theirs > STRANGERS * self._ours:
            self.overflows = False
        elif fewest - found > CLEAN:
            self._note_loss(fewest - found)
        elif fewest > 0.5:
            self._note_success(surplus=max(0, found - most))
        self.overflows &= self._busy > BUSY
        self._expected_before, self._set_before, self._began = expected, self.working_set, now
        self._queried = self._found = self.sent = self.expected = 0
        self._congested = self.wanted = False

    def _note_success(self, surplus: float) -> None:
        self._spell = self._spell_lost = 0
        self._futile = False
        kept = min(self._set_before, self.working_set)
        if not self.overflows:
            beyond = kept > (self.given or ASSUMED_TOKENS)
            self.tokens = max(self.tokens, round(UNEXPLORED * kept) if beyond else kept)
        elif self.wanted:
            self._clean_passes += self._queried / self.tokens
            self.tokens += round(min(0.1, PROBE * self._clean_passes**2 + surplus) * self._queried)
        elif self.working_set < self.tokens / 2:
            self.overflows = False

    def _note_loss(self, lost: float) -> None:
        self._clean_passes = 0
        if self._futile:
            return
        needed = max(self._set_before, self.working_set)
        if needed > 1.1 * self.tokens:  # No wonder, and no reason to doubt the size.
            self._spell = self._spell_lost = 0
            self.overflows |= self._congested and lost > LOSSY
            return
        self._spell += self._queried
        self._spell_lost += lost * self._queried
        lost = self._spell_lost / self._spell
        if (
            self._spell < SPELL * needed
            or lost < (2 * CLEAN if self.overflows else LOSSY)
            or not (self._congested or self.overflows)
        ):
            return
        self._spell = self._spell_lost = 0
        self.tokens, self.overflows = round(min(needed, self.tokens) * (1 - lost / 3)), True
        if self.tokens < (LEAST_SCALE * self.given if self.given else LEAST_TOKENS):
            self.tokens, self.overflows, self._futile = self.given or ASSUMED_TOKENS, False, True

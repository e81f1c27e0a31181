"""Divides a request's uncached tokens among their causes."""

from collections.abc import Callable

import msgspec

from lbproxy.misses.changes import Change, Changes, Forgotten, Part
from lbproxy.recent import Recent
from lbproxy.scheduler.admission.cache import Cache
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation

CAUSES = ("new", "changed", "evicted", "moved", "reset")
# A template ends a prompt with a few tokens of its own, which the next turn may not repeat.
TEMPLATE_TOKENS = 32
# A hit on fewer tokens of messages than this, or than the turn adds, is within `_found`'s doubt.
TELLING_TOKENS = 2048
KEPT_CACHES = 10_000  # Ten for each backend of a fleet of a thousand.
KEPT_MODELS = 1_000


class Miss(msgspec.Struct, gc=False):
    """One request's uncached tokens, by cause."""

    new: int
    changed: int
    evicted: int
    moved: int
    reset: int
    change: Change | None

    @property
    def largest(self) -> str:
        tokens = (self.new, self.changed, self.evicted, self.moved, self.reset)
        return CAUSES[tokens.index(max(tokens))]


class _Stretches(msgspec.Struct, gc=False):
    """What was known of an open request's prompt. Tokens are the proxy's estimates."""

    computed: int
    """The leading tokens that some backend had computed."""
    reset_from: int
    """From here on, the cache that had those last has been emptied since."""
    change: Change | None
    # Of its latest attempt.
    backend: Backend
    cache_id: int
    sent_here: int


class Misses:
    """Call `placed` for each attempt and `finished` once, all with the same `Prompt` object."""

    def __init__(self, block_tokens: Callable[[Backend], int]) -> None:
        """`block_tokens` gives a backend's block size: it caches only whole blocks."""
        self._block_tokens = block_tokens
        self._changes = Changes()
        self._open: dict[int, _Stretches] = {}  # By the identity of their prompts.
        self._caches: Recent[tuple[bool, int], Cache] = Recent(KEPT_CACHES)
        """By their pool and the ids that they have had."""
        self._keep_order: Recent[str | None, bool] = Recent(KEPT_MODELS)
        """The models whose templates were seen to leave a late system message in its place."""

    def placed(self, prompt: Prompt, reservation: Reservation) -> int:
        """Return how many of its leading tokens had been sent to that backend before."""
        entry, backend = reservation.entry, reservation.backend
        assert entry is not None
        known, cache_id = entry.known_blocks, backend.cache.id
        sent_here = entry.prompt.block_ends[known - 1] if known else 0
        self._caches.put([(backend.is_prefiller, cache_id)], backend.cache)
        if first := self._open.get(id(prompt)):
            # The index now has the request's own first attempt, which is not "sent before".
            first.backend, first.cache_id = backend, cache_id
            first.sent_here = min(sent_here, first.computed)
            return sent_here
        start, computed, last_id = entry.last_copy
        last_cache = self._caches.get((backend.is_prefiller, last_id))
        if last_cache is None or last_cache.id == last_id:
            reset_from = prompt.tokens
        else:  # What comes before `start` has gone to a live cache since, but this one lost it too.
            reset_from = 0 if last_cache is backend.cache else start
        change = None
        if outline := prompt.outline:
            if not entry.continues:
                change = self._changes.find(prompt, outline, entry.matched_tokens)
            self._changes.remember(prompt, outline, entry.matched_tokens)
        if isinstance(change, Forgotten):  # The index outlasts a cache of its backend's size.
            computed = sent_here = change.tokens
            change = None
        self._open[id(prompt)] = _Stretches(
            computed, reset_from, change, backend, cache_id, sent_here
        )
        return sent_here

    def abandon(self, prompt: Prompt) -> None:
        """In place of `finished`, for a request that has no prefill to explain."""
        self._open.pop(id(prompt), None)

    def finished(
        self, prompt: Prompt, tokens: int, cached: int, *, is_reported: bool
    ) -> Miss | None:
        """`tokens` and `cached` are the bill's. Return None if all that was uncached is new."""
        if (known := self._open.pop(id(prompt), None)) is None or cached >= tokens:
            return None
        found = self._found(prompt, known, cached * prompt.tokens / tokens)
        evicted = max(0, known.sent_here - found)
        elsewhere = max(0, known.computed - max(found, known.sent_here))
        change, changed = known.change, 0.0
        if change:
            changed = max(0, change.tokens - max(0, found - known.computed))
        if is_reported and (moved_up := self._moved_to_the_front(prompt, known, evicted)):
            change, changed, evicted = change or moved_up, changed + evicted, 0
        if not (evicted or elsewhere or changed):
            return None
        reset = min(elsewhere, max(0, known.computed - known.reset_from))
        moved = elsewhere - reset
        if known.backend.cache.id != known.cache_id:  # The restart was noticed only since.
            evicted, reset = 0, reset + evicted
        scale = (tokens - cached) / (prompt.tokens - found)
        parts = (int(scale * changed), int(scale * evicted), int(scale * moved), int(scale * reset))
        return Miss(tokens - cached - sum(parts), *parts, change)

    def _found(self, prompt: Prompt, known: _Stretches, found: float) -> float:
        """Take a hit for whole if it falls short by no more than our estimates can explain.

        Tokens are estimated from characters. If the prompt's new end has twice as many to the
        character as the rest, as JSON has over prose, the hit seems `uneven` tokens shorter.
        """
        expected = known.sent_here
        if found >= expected:
            return found
        uneven = min(found, expected * (prompt.tokens - expected) / prompt.tokens)
        doubt = uneven + self._block_tokens(known.backend) + TEMPLATE_TOKENS
        return expected if expected - found <= doubt else found

    def _moved_to_the_front(self, prompt: Prompt, known: _Stretches, lost: float) -> Change | None:
        """Some templates move a late system message up, which looks like an eviction.

        One hit on a model's earlier messages, behind such a message, shows that its own does not.
        """
        outline = prompt.outline
        if outline is None or outline.late_system is None or self._keep_order.get(prompt.model):
            return None
        if lost:
            return Change(round(lost), Part.LATE_SYSTEM, outline.late_system)
        if known.sent_here - outline.tools.end > max(
            TELLING_TOKENS, prompt.tokens - known.sent_here
        ):
            self._keep_order.put([prompt.model], True)
        return None

"""Counts each backend's working set: the tokens that its resident conversations need.

A conversation is resident while it has a request open, and afterwards for about as long as most
pauses last. An LRU cache keeps a conversation through its pause only if everything else that is
used meanwhile fits too, which is just this sum.
"""

from collections import OrderedDict, deque

from lbproxy.scheduler.admission.hit_sample import Lookup
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.index import Match, Node, Residency
from lbproxy.scheduler.prompt import Prompt

NEGLIGIBLE = 2048  # A prompt that would fit in a cache this many times is not worth counting.
SAME_CONVERSATION = 0.9  # The share of a prompt that the next turn repeats: some rewrite the tail.
SHORT = 0.25  # Of a typical prompt. Below it, a prefill costs less than any wait for room.
# A place is kept for longer than 4 in 5 pauses last. The part of a turn covers mere jitter.
PAUSE_QUANTILE, PAUSE_MARGIN, TURN_MARGIN = 0.8, 1.4, 0.25
SAMPLES = 256  # The latest pauses, from which those are learnt.
MAX_PAUSED = 100_000  # Bounds memory.


class WorkingSet:
    """The resident conversations of all backends, and how long their pauses last."""

    def __init__(self, clock: Clock) -> None:
        self.typical_tokens = 0.0
        """The size of the prompt to which the average token belongs."""
        self.pause_seconds = 0.0
        """How long a conversation stays live after its answer; 0 until some have come back."""
        self.mean_pause = 0.0
        """The mean pause, with each counted as `pause_seconds` at most."""
        self.sessions: dict[int, Residency] = {}
        """The latest live residency of each session hint."""
        self._clock = clock
        self._paused: OrderedDict[Residency, None] = OrderedDict()
        self._returns: deque[tuple[float, float]] = deque(maxlen=SAMPLES)
        self._unsorted = 0

    def is_short(self, tokens: int) -> bool:
        return tokens < SHORT * self.typical_tokens

    def previous(self, match: Match) -> Residency | None:
        """The turn before, of the conversation that a prompt continues."""
        residency = match.path[-1][0].residency if match.path else None
        return (
            residency
            if residency and match.tokens >= SAME_CONVERSATION * residency.tokens
            else None
        )

    def look_up(self, prompt: Prompt, match: Match, backend: Backend) -> Lookup:
        """What the backend will find of the prompt, whatever the size of its cache."""
        blocks, before = match.sent_to(backend), self.previous(match)
        sent = prompt.block_ends[blocks - 1] if blocks else 0
        repeated = 0 if _branches_off_open_request(prompt, match) else match.tokens
        if not (before and before.own and before.cache_id == backend.cache.id):
            return Lookup(prompt.tokens, repeated, min(sent, match.live_on(backend)))
        shared = min(sent, before.tokens - before.own)
        if before.ended_at is None:
            return Lookup(prompt.tokens, repeated, shared, sent - shared)
        depth = backend.cache.lru.depth(before.stamp, before.own)
        return Lookup(prompt.tokens, repeated, shared, sent - shared, depth)

    def begin(
        self,
        prompt: Prompt,
        before: Residency | None,
        backend: Backend,
        lookup: Lookup,
        nodes: list[Node],
    ) -> Residency:
        """Call once the index has recorded the prompt as `nodes`."""
        cache, tokens, now = backend.cache, prompt.tokens, self._clock.time()
        residency = Residency(
            backend, cache.id, nodes[-1], lookup, tokens, prompt.affinity, now, before
        )
        residency.own = tokens - lookup.shared
        cache.lru.open_tokens += residency.own
        if cache.sample:
            cache.sample.add(lookup, cache.tokens)
        if before:
            self.note_return(before)
            if before.node:
                residency.turns += before.turns
            if lookup.own:  # Those tokens move to the top, as a part of this residency's.
                self._lift(before)
        for node in nodes:
            node.residency = residency
        if prompt.affinity is not None:
            self.sessions[prompt.affinity] = residency
        nodes[-1].retain(backend)
        return residency

    def note_return(self, before: Residency) -> None:
        if before.ended_at is None or before.returned:
            return
        before.returned = True
        if self.is_short(before.tokens):
            return
        pause, turn = self._clock.time() - before.ended_at, before.ended_at - before.began_at
        self._returns.append((pause, turn))
        self._unsorted += 1
        if self._unsorted > (count := len(self._returns)) // 8:
            self._unsorted = 0
            pauses, turns = map(sorted, zip(*self._returns, strict=True))
            pause = pauses[int(count * PAUSE_QUANTILE)]
            self.pause_seconds = PAUSE_MARGIN * pause + TURN_MARGIN * turns[count // 2]
            self.mean_pause = sum(min(each, self.pause_seconds) for each in pauses) / count

    def end(self, residency: Residency, *, refused: bool) -> None:
        cache, lookup = residency.backend.cache, residency.lookup
        before, residency.before, residency.ended_at = residency.before, None, self._clock.time()
        cache.lru.open_tokens -= residency.own
        if refused:
            lookup.refused, residency.own = True, 0
            if before and lookup.own and before.ended_at is not None:
                before.own, before.stamp = lookup.own, cache.lru.put(lookup.own, cache.tokens)
            node = residency.node
            while node and node.residency is residency:
                node.residency, node = before, node.parent
            self._drop(residency)
            return
        residency.stamp = cache.lru.put(residency.own, cache.tokens)
        weight = min(1, residency.tokens / cache.tokens)
        self.typical_tokens += (residency.tokens - self.typical_tokens) * weight
        self._paused[residency] = None
        if before and before.node and before in self._paused:
            del self._paused[before]
            self._drop(before)
        if residency.is_dismissed:
            self.dismiss(residency)
        self.expire()

    def dismiss(self, residency: Residency) -> None:
        """End a residency early. Its blocks count as `leaving` until it would have expired."""
        if (
            residency.ended_at is None
        ):  # A quick client's next turn can overtake the news of its end.
            residency.is_dismissed = True
        elif residency.node:
            cache = residency.backend.cache
            before = cache.working_set
            self._drop(residency)
            residency.leaving = before - cache.working_set
            cache.leaving += residency.leaving

    def expire(self) -> None:
        paused, oldest = self._paused, self._clock.time() - self.pause_seconds
        while paused:
            residency = next(iter(paused))
            assert residency.ended_at is not None
            if residency.ended_at > oldest and len(paused) <= MAX_PAUSED:
                return
            del paused[residency]
            self._drop(residency)
            residency.backend.cache.leaving -= residency.leaving

    def _lift(self, residency: Residency) -> None:
        lru = residency.backend.cache.lru
        if residency.ended_at is None:
            lru.open_tokens -= residency.own
        else:
            lru.take(residency.stamp, residency.own)
        residency.own = 0

    def _drop(self, residency: Residency) -> None:
        if residency.node:
            residency.node.release(residency.backend)
            residency.node = None
            if residency.session is not None and self.sessions.get(residency.session) is residency:
                del self.sessions[residency.session]


def _branches_off_open_request(prompt: Prompt, match: Match) -> bool:
    """It branches off a request that is still open, as questions about a popular document do.

    Such requests arrive whether or not others wait, so they cannot take turns.
    """
    latest = match.path[-1][0].residency if 2 * match.tokens > prompt.tokens else None
    return latest is not None and latest.ended_at is None and not match.continues

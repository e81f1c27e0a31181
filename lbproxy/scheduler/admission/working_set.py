"""Counts the tokens that each backend's live conversations need.

A request is a `Visit` to a backend. It keeps the index's runs of its prompt alive there while it
is open, and afterwards for about as long as most pauses last. An LRU cache keeps a conversation
through its pause only if everything else that is used meanwhile fits too, which is just this sum.
"""

from collections import OrderedDict, deque

from lbproxy.scheduler.admission.evidence import Lookup
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.index import Match, Run, Visit
from lbproxy.scheduler.prompt import Prompt

NEGLIGIBLE = 2048  # A prompt of which a cache holds this many is not worth counting.
SAME_CONVERSATION = 0.9  # The share of a prompt that the next turn repeats: some rewrite the tail.
SHORT = 0.25  # Of a typical prompt.
# A place is kept for longer than 4 in 5 pauses last. The part of a turn covers mere jitter.
PAUSE_QUANTILE, PAUSE_MARGIN, TURN_MARGIN = 0.8, 1.4, 0.25
SAMPLES = 256
MAX_PAUSED = 100_000


class WorkingSet:
    def __init__(self, clock: Clock) -> None:
        self.typical_tokens = 0.0
        """The size of the prompt to which the average token belongs."""
        self.pause_seconds = 0.0
        """How long a conversation stays live after its answer; 0 until some have come back."""
        self.mean_pause = 0.0
        """With each counted for no longer than that."""
        self.sessions: dict[int, Visit] = {}
        """The latest live visit of each session hint."""
        self._clock = clock
        self._paused: OrderedDict[Visit, None] = OrderedDict()
        self._returns: deque[tuple[float, float]] = deque(maxlen=SAMPLES)
        self._unsorted = 0

    def is_short(self, tokens: int) -> bool:
        return tokens < SHORT * self.typical_tokens

    def previous(self, match: Match) -> Visit | None:
        """The turn before, of the conversation that a prompt continues."""
        visit = match.path[-1][0].visit if match.path else None
        return visit if visit and match.tokens >= SAME_CONVERSATION * visit.tokens else None

    def look_up(self, prompt: Prompt, match: Match, backend: Backend) -> Lookup:
        """What the backend will find of the prompt, whatever the size of its cache."""
        blocks, before = match.sent_to(backend), self.previous(match)
        sent = prompt.block_ends[blocks - 1] if blocks else 0
        repeated = 0 if _is_one_of_a_crowd(prompt, match) else match.tokens
        if not (before and before.own and before.cache_id == backend.cache.id):
            return Lookup(prompt.tokens, repeated, min(sent, match.live_on(backend)))
        shared = min(sent, before.tokens - before.own)
        if before.ended_at is None:
            return Lookup(prompt.tokens, repeated, shared, sent - shared)
        depth = backend.cache.recency.depth(before.stamp, before.own)
        return Lookup(prompt.tokens, repeated, shared, sent - shared, depth)

    def begin(
        self,
        prompt: Prompt,
        before: Visit | None,
        backend: Backend,
        lookup: Lookup,
        runs: list[Run],
    ) -> Visit:
        """Call once the index has recorded the prompt as `runs`."""
        cache, tokens, now = backend.cache, prompt.tokens, self._clock.time()
        visit = Visit(backend, cache.id, runs[-1], lookup, tokens, prompt.affinity, now, before)
        visit.own = tokens - lookup.shared
        cache.recency.open_tokens += visit.own
        if cache.evidence:
            cache.evidence.add(lookup, cache.tokens)
        if before:
            self.note_return(before)
            if before.run:
                visit.turns += before.turns
            if lookup.own:  # Those tokens move to the top, as a part of this visit's.
                self._lift(before)
        for run in runs:
            run.visit = visit
        if prompt.affinity is not None:
            self.sessions[prompt.affinity] = visit
        runs[-1].pin(backend)
        return visit

    def note_return(self, before: Visit) -> None:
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

    def end(self, visit: Visit, *, refused: bool) -> None:
        cache, lookup = visit.backend.cache, visit.lookup
        before, visit.before, visit.ended_at = visit.before, None, self._clock.time()
        cache.recency.open_tokens -= visit.own
        if refused:
            lookup.refused, visit.own = True, 0
            if before and lookup.own and before.ended_at is not None:
                before.own, before.stamp = lookup.own, cache.recency.put(lookup.own, cache.tokens)
            run = visit.run
            while run and run.visit is visit:
                run.visit, run = before, run.parent
            self._drop(visit)
            return
        visit.stamp = cache.recency.put(visit.own, cache.tokens)
        weight = min(1, visit.tokens / cache.tokens)
        self.typical_tokens += (visit.tokens - self.typical_tokens) * weight
        self._paused[visit] = None
        if before and before.run and before in self._paused:
            del self._paused[before]
            self._drop(before)
        if visit.is_dismissed:
            self.dismiss(visit)
        self.expire()

    def dismiss(self, visit: Visit) -> None:
        """Take a conversation's place. Its blocks are in the way until its pause is over."""
        if visit.ended_at is None:  # A quick client's next turn can overtake the news of its end.
            visit.is_dismissed = True
        elif visit.run:
            cache = visit.backend.cache
            before = cache.working_set
            self._drop(visit)
            visit.leaving = before - cache.working_set
            cache.leaving += visit.leaving

    def expire(self) -> None:
        paused, oldest = self._paused, self._clock.time() - self.pause_seconds
        while paused:
            visit = next(iter(paused))
            assert visit.ended_at is not None
            if visit.ended_at > oldest and len(paused) <= MAX_PAUSED:
                return
            del paused[visit]
            self._drop(visit)
            visit.backend.cache.leaving -= visit.leaving

    def _lift(self, visit: Visit) -> None:
        recency = visit.backend.cache.recency
        if visit.ended_at is None:
            recency.open_tokens -= visit.own
        else:
            recency.take(visit.stamp, visit.own)
        visit.own = 0

    def _drop(self, visit: Visit) -> None:
        if visit.run:
            visit.run.unpin(visit.backend)
            visit.run = None
            if visit.session is not None and self.sessions.get(visit.session) is visit:
                del self.sessions[visit.session]


def _is_one_of_a_crowd(prompt: Prompt, match: Match) -> bool:
    """It branches off a request that is still open, as questions about a popular document do.

    Those arrive whether or not others are held, so they cannot take turns.
    """
    latest = match.path[-1][0].visit if 2 * match.tokens > prompt.tokens else None
    return latest is not None and latest.ended_at is None and not match.continues

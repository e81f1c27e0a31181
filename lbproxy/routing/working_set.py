"""Counts the tokens that each backend's live conversations need.

A request is a `Visit` to a backend. It keeps the index's runs of its prompt alive there while it
is open, and afterwards for about as long as most pauses last. An LRU cache keeps a conversation
through its pause only if everything else that is used meanwhile fits too, which is just this sum.
"""

from collections import OrderedDict, deque

from lbproxy.routing.backend import Backend
from lbproxy.routing.clock import Clock
from lbproxy.routing.index import Match, Run, Visit
from lbproxy.routing.prompt import Prompt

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
        self.turn_seconds = 0.0
        """How long a conversation's request is usually open."""
        self.pause_seconds = 0.0
        """How long a conversation stays live after its answer; 0 until some have come back."""
        self.sessions: dict[int, Visit] = {}
        """The latest live visit of each session hint."""
        self._clock = clock
        self._paused: OrderedDict[Visit, None] = OrderedDict()
        self._pauses: deque[float] = deque(maxlen=SAMPLES)
        self._turns: deque[float] = deque(maxlen=SAMPLES)
        self._unsorted = 0

    def is_short(self, tokens: int) -> bool:
        return tokens < SHORT * self.typical_tokens

    def previous(self, match: Match) -> Visit | None:
        """The turn before, of the conversation that a prompt continues."""
        visit = match.path[-1][0].visit if match.path else None
        return visit if visit and match.tokens >= SAME_CONVERSATION * visit.tokens else None

    def begin(
        self, prompt: Prompt, before: Visit | None, backend: Backend, runs: list[Run]
    ) -> Visit:
        """Call once the index has recorded the prompt as `runs`."""
        cache, tokens, now = backend.cache, prompt.tokens, self._clock.time()
        self.typical_tokens += (tokens - self.typical_tokens) * min(1, tokens / cache.tokens)
        visit = Visit(backend, runs[-1], tokens, prompt.affinity, now)
        if before:
            self.note_return(before)
            visit.before = before
            visit.turns = before.turns + 1 if before.run and not before.leaving else 1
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
        self._pauses.append(self._clock.time() - before.ended_at)
        self._turns.append(before.ended_at - before.began_at)
        self._unsorted += 1
        if self._unsorted > len(self._pauses) // 8:
            self._unsorted, count = 0, len(self._pauses)
            self.turn_seconds = sorted(self._turns)[count // 2]
            pause = sorted(self._pauses)[int(count * PAUSE_QUANTILE)]
            self.pause_seconds = PAUSE_MARGIN * pause + TURN_MARGIN * self.turn_seconds

    def end(self, visit: Visit, *, refused: bool) -> None:
        before, visit.before, visit.ended_at = visit.before, None, self._clock.time()
        if refused:
            if visit.run and visit.run.visit is visit:
                visit.run.visit = before
            self._drop(visit)
            return
        self._paused[visit] = None
        if before and before in self._paused and not before.leaving:
            del self._paused[before]
            self._drop(before)
        self.expire()

    def dismiss(self, visit: Visit) -> None:
        """Take a paused conversation's place. Its blocks are in the way until its pause is over."""
        if visit.run and visit.ended_at is not None:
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

    def _drop(self, visit: Visit) -> None:
        if visit.run:
            visit.run.unpin(visit.backend)
            visit.run = None
            if visit.session is not None and self.sessions.get(visit.session) is visit:
                del self.sessions[visit.session]

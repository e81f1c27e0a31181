"""Counts each backend's working set: the tokens that its resident conversations need.

A conversation is resident while it has a request open, and afterwards for about as long as most
pauses last (`pauses.py`). An LRU cache keeps a conversation through its pause only if everything
else that is used meanwhile fits too, which is just this sum.
"""

from collections import OrderedDict

from msgspec.structs import replace

from lbproxy.scheduler.admission.hit_sample import Lookup
from lbproxy.scheduler.admission.lru_stack import PINNED
from lbproxy.scheduler.admission.pauses import Pauses
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.index import Match, Node, Residency
from lbproxy.scheduler.prompt import Prompt, TurnKind

NEGLIGIBLE = 2048  # A prompt that would fit in a cache this many times is not worth counting.
SAME_CONVERSATION = 0.9  # The share of a prompt that the next turn repeats: some rewrite the tail.
SHORT = 0.25  # Of a typical prompt. Below it, a prefill costs less than any wait for room.
MAX_PAUSED = 100_000  # Bounds memory.


class WorkingSet:
    """The resident conversations of all backends."""

    def __init__(self, clock: Clock) -> None:
        self.typical_tokens = 0.0
        """The size of the prompt to which the average token belongs."""
        self.pauses = Pauses(clock)
        self.sessions: dict[int, Residency] = {}
        """The latest live residency of each session hint."""
        self._clock = clock
        self._paused: OrderedDict[Residency, None] = OrderedDict()

    def is_short(self, tokens: int) -> bool:
        return tokens < SHORT * self.typical_tokens

    def previous(self, match: Match) -> Residency | None:
        """The turn before, of the conversation that a prompt continues."""
        latest = match.path[-1][0].residency if match.path else None
        return latest if latest and match.tokens >= SAME_CONVERSATION * latest.tokens else None

    def begin(self, prompt: Prompt, match: Match, backend: Backend) -> Residency:
        """Prepare a turn's residency. Call `enter` once the index has recorded the prompt."""
        blocks, before, cache = match.sent_to(backend), self.previous(match), backend.cache
        # A client may ask again for a turn that still waits.
        while before and not before.is_sent:
            before = before.before
        sent = prompt.block_ends[blocks - 1] if blocks else 0
        repeated = 0 if _branches_off_open_request(prompt, match) else match.tokens
        if before and before.own and before.cache_id == cache.id:
            shared = min(sent, before.tokens - before.own)
            lookup = Lookup(prompt.tokens, repeated, shared, sent - shared)
        else:
            lookup = Lookup(prompt.tokens, repeated, min(sent, match.live_on(backend)))
        now = self._clock.time()
        turn = Residency(
            backend, cache.id, None, lookup, prompt.tokens, prompt.affinity, now, before
        )
        self.pauses.note_turn(prompt)
        if cache.sample:
            cache.sample.note_arrival(lookup, cache.tokens)
        if before:
            self.note_return(prompt, before)
            turn.agent_mark = before.agent_mark
            if before.node:
                turn.turns += before.turns
        turn.uses_tools = prompt.turn in (TurnKind.TOOL, TurnKind.TYPED)
        return turn

    def enter(self, residency: Residency, nodes: list[Node]) -> None:
        """Add the index's nodes of its prompt to its backend's working set."""
        residency.node = nodes[-1]
        for node in nodes:
            node.residency = residency
        if residency.session is not None:
            self.sessions[residency.session] = residency
        nodes[-1].retain(residency.backend)

    def was_evicted(self, residency: Residency) -> bool:
        """Whether the backend has lost half of a turn that is about to be sent."""
        cache, lookup, before = residency.backend.cache, residency.lookup, residency.before
        if not (before and lookup.own):
            return False
        lookup = replace(lookup, depth=cache.lru.depth(before.stamp, before.own))
        return not lookup.is_mostly_found(cache.tokens)

    def note_sent(self, residency: Residency) -> None:
        """The request leaves the proxy. Only now do its blocks rise to the top of the LRU order."""
        cache, lookup, before = residency.backend.cache, residency.lookup, residency.before
        residency.began_at, residency.is_sent = self._clock.time(), True
        if before and lookup.own:
            lookup.depth = cache.lru.depth(before.stamp, before.own)
            cache.lru.take(before.stamp, before.own)
            before.own = 0
        own = residency.own = residency.tokens - lookup.shared
        # In a tier, a prompt ages from its request's start. In a GPU's cache, from the end.
        residency.stamp = cache.lru.put(own, cache.tokens) if cache.has_tier else cache.lru.pin(own)
        if cache.sample:
            cache.sample.uncounted.append(lookup)

    def note_return(self, prompt: Prompt, before: Residency) -> None:
        self.pauses.note_return(prompt, before, is_short=self.is_short(before.tokens))

    def keep(self, prompt: Prompt, before: Residency) -> None:
        """Its next turn has arrived, and waits for a backend. That wait is no pause."""
        self.note_return(prompt, before)
        before.awaited += 1

    def stop_keeping(self, before: Residency) -> None:
        before.awaited -= 1
        if before.node and before.ended_at is not None:
            self._paused.setdefault(before)

    def end(self, residency: Residency, *, refused: bool, in_tool_call: bool | None) -> None:
        residency.ended_in_tool_call = in_tool_call
        cache, lookup = residency.backend.cache, residency.lookup
        before, residency.before, residency.ended_at = residency.before, None, self._clock.time()
        if refused:
            cache.lru.take(residency.stamp, residency.own)
            lookup.refused, residency.own = True, 0
            if residency.is_sent and before and lookup.own and before.ended_at is not None:
                before.own, before.stamp = lookup.own, cache.lru.put(lookup.own, cache.tokens)
            node = residency.node
            while node and node.residency is residency:
                node.residency, node = before, node.parent
            self._drop(residency)
            return
        if residency.stamp == PINNED:
            cache.lru.take(PINNED, residency.own)
            residency.stamp = cache.lru.put(residency.own, cache.tokens)
        weight = min(1, residency.tokens / cache.tokens)
        self.typical_tokens += (residency.tokens - self.typical_tokens) * weight
        self._paused[residency] = None
        if before and before.node and before in self._paused:
            del self._paused[before]
            self._drop(before)
        is_far = cache.overflows and residency.finished_task and self.pauses.tasks_end_residency
        if residency.is_dismissed or is_far:
            self.dismiss(residency)
        self.expire()

    def dismiss(self, residency: Residency) -> None:
        """End a residency early. Its blocks count as `leaving` until it would have expired."""
        # A quick client's next turn can overtake the news of its end.
        if residency.ended_at is None:
            residency.is_dismissed = True
        elif residency.node:
            cache = residency.backend.cache
            before = cache.working_set
            self._drop(residency)
            residency.leaving = before - cache.working_set if residency in self._paused else 0
            cache.leaving += residency.leaving

    def expire(self) -> None:
        paused, oldest = self._paused, self._clock.time() - self.pauses.residency_seconds
        while paused:
            residency = next(iter(paused))
            assert residency.ended_at is not None
            if residency.ended_at > oldest and len(paused) <= MAX_PAUSED:
                return
            del paused[residency]
            if not residency.awaited:
                self._drop(residency)
            residency.backend.cache.leaving -= residency.leaving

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

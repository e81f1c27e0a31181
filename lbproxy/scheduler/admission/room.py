"""Which backend has room for a conversation, and which resident has to make room."""

from collections.abc import Collection
from typing import NamedTuple

from lbproxy.scheduler.admission.cache import FILL
from lbproxy.scheduler.admission.working_set import WorkingSet
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement.index import Match
from lbproxy.scheduler.prompt import Prompt

# Urgent turns may fill a cache this far, at once. Others then leave as their turns come.
FILL_FOR_THE_URGENT = 1.1
# The turns that a resident gets for its prefill, before an equal may claim its place.
MIN_TURNS = 3


class Claim(NamedTuple):
    """Room that is kept for a waiting request, so that smaller ones cannot starve it."""

    tokens: int
    priority: int
    overdue: bool
    """It may take the place of a tool's turn of its priority: it is typed, or has waited long."""


class Room:
    """The free room in each backend's cache."""

    def __init__(self, working_set: WorkingSet) -> None:
        self.claims: dict[Backend, list[Claim]] = {}
        self._working_set = working_set

    def home(self, prompt: Prompt, match: Match, among: Collection[Backend]) -> Backend | None:
        """The backend on which the request is resident: half of it is in that working set."""
        for node, _, tokens in reversed(match.path):
            if 2 * tokens < prompt.tokens:
                break
            if homes := [backend for backend in node.refs if backend in among]:
                return max(homes, key=self.unclaimed)
        if prompt.affinity is not None and not self._working_set.previous(match):
            latest = self._working_set.sessions.get(prompt.affinity)
            # Its history was summed up or rewritten. With a turn open, it is another conversation.
            if latest and latest.ended_at is not None and latest.backend in among:
                return latest.backend
        return None

    def best_place(
        self, prompt: Prompt, match: Match, among: Collection[Backend], is_urgent: bool
    ) -> Backend:
        """Where a conversation that is not resident should enter, whether or not it fits."""
        if former := self.former_home(prompt, match, among, is_urgent):
            return former
        roomiest = max(among, key=lambda b: self._free(b, is_urgent) + match.live_on(b))
        if self.fits(prompt, match, roomiest, is_urgent):
            return roomiest
        return next((backend for backend in among if not backend.load), roomiest)

    def former_home(
        self, prompt: Prompt, match: Match, among: Collection[Backend], is_urgent: bool
    ) -> Backend | None:
        """Where some of it may still be cached, if it fits there."""
        before = self._working_set.previous(match)
        if before is None or before.backend not in among:
            return None
        return before.backend if self.fits(prompt, match, before.backend, is_urgent) else None

    def unclaimed(self, backend: Backend) -> float:
        """Its room once those that are leaving have left, and those that wait for it are in."""
        claimed = sum(claim.tokens for claim in self.claims.get(backend, ()))
        return FILL * backend.cache.tokens - backend.cache.working_set - claimed

    def fits(self, prompt: Prompt, match: Match, backend: Backend, is_urgent: bool) -> bool:
        return tokens_needed(prompt, match, backend) <= self._free(backend, is_urgent)

    def reason_to_leave(
        self,
        home: Backend,
        growth: int,
        priority: int,
        turns: int,
        *,
        is_typed: bool,
        is_urgent: bool,
    ) -> str | None:
        """Why a resident that has had so many turns must give up its place, if it must."""
        cache = home.cache
        if cache.working_set + growth > cache.tokens * (FILL_FOR_THE_URGENT if is_urgent else 1):
            return "its backend's cache is overfull"
        if self.is_claimed(home, priority, 0 if is_typed else turns):
            return "it is another conversation's turn in the cache"
        return None

    def is_claimed(self, home: Backend, priority: int, turns: int) -> bool:
        """Whether requests lack room that may take the place of a resident with so many turns."""
        claimed = sum(
            claim.tokens
            for claim in self.claims.get(home, ())
            if claim.priority < priority
            or (claim.priority == priority and claim.overdue and turns >= MIN_TURNS)
        )
        return claimed > 0 and home.cache.working_set + claimed > FILL * home.cache.tokens

    def _free(self, backend: Backend, is_urgent: bool) -> float:
        """An urgent turn does not wait for the blocks of those that have left to be evicted."""
        if is_urgent:
            return self.unclaimed(backend) + (FILL_FOR_THE_URGENT - FILL) * backend.cache.tokens
        return self.unclaimed(backend) - backend.cache.leaving


def tokens_needed(prompt: Prompt, match: Match, backend: Backend) -> int:
    """What the prompt would add to the backend's working set."""
    return prompt.tokens - match.live_on(backend)

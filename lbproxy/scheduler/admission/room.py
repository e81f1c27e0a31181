"""Which backend has room for a conversation, given its working set and the claims on it."""

from collections.abc import Collection
from typing import NamedTuple

from lbproxy.scheduler.admission.cache import FILL
from lbproxy.scheduler.admission.working_set import WorkingSet
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement.index import Match
from lbproxy.scheduler.prompt import Prompt


class Claim(NamedTuple):
    """Room that is kept for a waiting request, so that smaller ones cannot starve it."""

    tokens: int
    priority: int
    overdue: bool
    """It has waited long enough to take the place of a resident of its own priority."""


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

    def best_place(self, prompt: Prompt, match: Match, among: Collection[Backend]) -> Backend:
        """Where a conversation that is not resident should enter, whether or not it fits."""
        if former := self.former_home(prompt, match, among):
            return former
        roomiest = max(among, key=lambda b: self._free(b) + match.live_on(b))
        if self.fits(prompt, match, roomiest):
            return roomiest
        return next((backend for backend in among if not backend.load), roomiest)

    def former_home(
        self, prompt: Prompt, match: Match, among: Collection[Backend]
    ) -> Backend | None:
        """Where some of it may still be cached, if it fits there."""
        before = self._working_set.previous(match)
        if before and before.backend in among and self.fits(prompt, match, before.backend):
            return before.backend
        return None

    def unclaimed(self, backend: Backend) -> float:
        """Its room once those that are leaving have left, and those that wait for it are in."""
        claimed = sum(claim.tokens for claim in self.claims.get(backend, ()))
        return FILL * backend.cache.tokens - backend.cache.working_set - claimed

    def fits(self, prompt: Prompt, match: Match, backend: Backend) -> bool:
        return tokens_needed(prompt, match, backend) <= self._free(backend)

    def _free(self, backend: Backend) -> float:
        return self.unclaimed(backend) - backend.cache.leaving


def tokens_needed(prompt: Prompt, match: Match, backend: Backend) -> int:
    """What the prompt would add to the backend's working set."""
    return prompt.tokens - match.live_on(backend)

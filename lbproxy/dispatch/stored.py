"""Finds the backend that has a stored response. vLLM keeps each in one process's memory."""

import asyncio
from collections import OrderedDict
from typing import NamedTuple
from urllib.parse import quote

from lbproxy.errors import ProxyError, no_backend
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.survey import survey
from lbproxy.scheduler.backend import Standing
from lbproxy.scheduler.prompt import Prompt

# These bound the memory and the requests to backends that callers can cause with made-up ids.
MAX_REMEMBERED = 100_000
MAX_ID_LENGTH = 256
MISS_SECONDS = 10.0  # An id that no backend had is not searched for again so soon.
SEARCH_SECONDS = 5.0
MAX_SEARCHES = 256
MAX_OPEN_QUESTIONS = 32


class _Known(NamedTuple):
    """Where a response is stored, and who made it."""

    backend: str
    tenant: str | None = None
    """None, like the model, for a response that was found by asking."""
    model: str | None = None
    tokens: int = 0
    """Its input and output, which a request that follows it has before its own input."""


_UNKNOWN = _Known("")


class StoredResponses:
    """Remembers where recent responses were made, and asks every backend about any other."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._loop = asyncio.get_running_loop()
        self._holders: OrderedDict[str, _Known] = OrderedDict()
        self._misses: OrderedDict[str, tuple[float, int]] = OrderedDict()
        """For each id that nobody had: until when we trust that, and how many were asked."""
        self._searches: dict[tuple[str, bytes], asyncio.Task[None]] = {}
        self._questions = asyncio.Semaphore(MAX_OPEN_QUESTIONS)

    def remember(self, response_id: str, backend: str, maker: Prompt | None = None) -> None:
        known = _Known(backend, maker.tenant, maker.model) if maker else _Known(backend)
        if (earlier := self._holders.get(response_id, known)).tenant not in (None, known.tenant):
            # Callers can choose ids. Naming another tenant's must not make it theirs.
            known = earlier if maker else earlier._replace(backend=backend)
        self._holders[response_id] = known
        self._holders.move_to_end(response_id)
        if len(self._holders) > MAX_REMEMBERED:
            self._holders.popitem(last=False)

    def note_tokens(self, response_id: str, tokens: int) -> None:
        if known := self._holders.get(response_id):
            self._holders[response_id] = known._replace(tokens=tokens)

    def tokens(self, response_id: str) -> int:
        return self._holders.get(response_id, _UNKNOWN).tokens

    async def models(self, response_id: str, tenant: str, credentials: bytes) -> list[list[str]]:
        """The model that made the response, if known; then all the models of its backend."""
        holder = await self.holder(response_id, tenant, credentials)
        maker = self._holders.get(response_id, _UNKNOWN).model
        return [[maker] if maker else [], [*(holder.backend.models or ())] if holder else []]

    async def holder(self, response_id: str, tenant: str, credentials: bytes) -> Member | None:
        """The backend that has the response. Raises a 404 if none has, or it is another tenant's.

        Returns None if no backend would tell, as when the key is wrong. Then any may answer.
        """
        if len(response_id) > MAX_ID_LENGTH:
            return None
        if self._holders.get(response_id, _UNKNOWN).tenant not in (None, tenant):
            raise not_stored(response_id)
        if not self._known_holder(response_id) and not self._is_missing(response_id):
            if len(self._fleet.members) <= 1:
                return None
            key = (response_id, credentials)
            if key not in self._searches:
                if len(self._searches) >= MAX_SEARCHES:
                    raise no_backend()
                self._searches[key] = asyncio.create_task(self._search(*key))
            await asyncio.shield(self._searches[key])
        if member := self._known_holder(response_id):
            if member.health.standing is Standing.OUT and not member.admin_paused:
                raise no_backend()
            return member
        if self._is_missing(response_id):
            raise not_stored(response_id)
        return None

    def _known_holder(self, response_id: str) -> Member | None:
        member = self._fleet.by_name.get(self._holders.get(response_id, _UNKNOWN).backend)
        return member if member and member.endpoint in self._fleet.members else None

    def _is_missing(self, response_id: str) -> bool:
        until, asked = self._misses.get(response_id, (0, 0))
        return until > self._loop.time() and asked >= len(self._servers())

    def _servers(self) -> dict[str, Member]:
        members = self._fleet.members.values()
        return {m.endpoint.url: m for m in members if m.health.state is not State.DOWN}

    async def _search(self, response_id: str, credentials: bytes) -> None:
        path = "/v1/responses/" + quote(response_id, safe="", errors="replace")
        servers = self._servers()

        async def ask(member: Member) -> int:
            async with self._questions:
                fetch = self._fleet.prober.pool.fetch
                return (await fetch(member.endpoint, path, credentials, SEARCH_SECONDS)).status

        try:
            statuses = await survey(servers.values(), ask, SEARCH_SECONDS, until=lambda s: s == 200)
        finally:
            del self._searches[response_id, credentials]
        for member, status in statuses.items():
            if status == 200:
                self.remember(response_id, member.name)
        if servers and (denials := [*statuses.values()].count(404)) == len(servers):
            self._misses[response_id] = (self._loop.time() + MISS_SECONDS, denials)
            if len(self._misses) > MAX_REMEMBERED:
                self._misses.popitem(last=False)


def not_stored(response_id: str) -> ProxyError:
    return ProxyError(404, "response_not_found", f"Response with id '{response_id}' not found.")

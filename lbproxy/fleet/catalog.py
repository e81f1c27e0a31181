"""The fleet's models."""

import asyncio
from collections.abc import Collection
from functools import partial

from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.pages import Cards, parse_models
from lbproxy.fleet.prober import READ_TIMEOUT, Prober
from lbproxy.fleet.survey import survey
from lbproxy.routing.refusal import Refusal, no_backend

REFRESH_GAP = 1.0
REFRESH_WAIT = 2.0
MAX_LOCKED_READS = 16


class Catalog:
    def __init__(self, members: Collection[Member], prober: Prober) -> None:
        self.named: set[str] = set()
        """Every model that a backend or a source has ever named."""
        self._members, self._prober = members, prober
        self._loop = asyncio.get_running_loop()
        self._refresh: asyncio.Task[None] | None = None
        self._next_refresh = 0.0

    def note(self, member: Member) -> None:
        self.named.update(member.backend.models or ())

    async def require(self, model: str) -> None:
        """Raise a 404 if the fleet surely lacks a model that nobody has named so far."""
        if not self._all_listed():
            return
        if self._refresh is None and self._loop.time() >= self._next_refresh:
            self._refresh = asyncio.create_task(self._read_all())
        if self._refresh:
            await asyncio.wait([self._refresh], timeout=REFRESH_WAIT)
        if model not in self.named:
            raise unknown_model(model)

    def require_single_base(self) -> None:
        """Raise a 400 if a request without a model could mean more than one."""
        bases = [
            {
                name: card.get("root") or name
                for name, card in cards.items()
                if not card.get("parent")
            }
            for member in self._members
            if (cards := _cards_of(member))
        ]
        # Several names for one `root` are aliases.
        one_each = all(len({str(root) for root in base.values()}) <= 1 for base in bases)
        names = sorted({name for base in bases for name in base})
        if len(names) > 1 and not (one_each and set(names).intersection(*bases)):
            message = f"The request names no model. Choose one of: {', '.join(names)}."
            raise Refusal(400, "model_required", message)

    async def cards(self, credentials: bytes) -> Cards:
        """Merge the lists. Those that the proxy may not read are read with the caller's key."""
        merged: Cards = {}
        for member in self._members:
            merged |= _cards_of(member)
        locked = [
            member
            for member in self._members
            if member.models_status in (401, 403) and member.health.state is State.UP
        ]
        read = partial(self._prober.read_models_as, credentials=credentials)
        asked = locked[:MAX_LOCKED_READS] if credentials else ()
        pages = (await survey(asked, read, READ_TIMEOUT)).values()
        for page in filter(None, pages):
            merged |= parse_models(page.body) or {}
        if locked and not merged:
            if credentials and not any(pages):
                raise no_backend()
            raise Refusal(401, "invalid_api_key", "The backends want a valid API key.")
        return merged

    def _all_listed(self) -> bool:
        return bool(self._members) and all(m.backend.models is not None for m in self._members)

    async def _read_all(self) -> None:
        reachable = [m for m in self._members if m.health.state is State.UP]
        started = self._loop.time()
        try:
            await survey(reachable, partial(self._prober.read_models, urgent=True))
        finally:
            # Made-up names must leave a large fleet's routine reads half of the time.
            now = self._loop.time()
            self._refresh, self._next_refresh = None, now + max(REFRESH_GAP, now - started)


def unknown_model(model: str) -> Refusal:
    return Refusal(404, "model_not_found", f"The model `{model[:200]}` does not exist.")


def _cards_of(member: Member) -> Cards:
    cards = member.cards or {}
    declared = {
        name: {"id": name, "object": "model", "created": 0, "owned_by": "vllm"}
        for name in member.options.models
        if name not in cards
    }
    return cards | declared

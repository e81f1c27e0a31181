"""Which models the fleet serves, and with what context lengths."""

import asyncio
import math
from collections.abc import Callable, Collection
from functools import partial

from lbproxy.errors import ProxyError, no_backend
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.prober import READ_TIMEOUT, Prober
from lbproxy.fleet.survey import survey
from lbproxy.scheduler.backend import Backend, Standing
from lbproxy.scheduler.prompt import Prompt
from lbproxy.vllm.pages import Cards, parse_models

REFRESH_GAP = 1.0  # An unknown model has all lists read again, but no more often than this.
REFRESH_WAIT = 2.0  # The longest that its request waits for them.
MAX_LOCKED_READS = 16  # Backends that one caller's `GET /v1/models` may have us ask with its key.


class Catalog:
    """The members' `/v1/models` lists, taken together."""

    def __init__(self, members: Collection[Member], prober: Prober) -> None:
        self.named: set[str] = set()
        """Every model that a backend or a source has named, until it is unloaded everywhere."""
        self.uneven: dict[str | None, dict[Backend, int]] = {}
        """For each model whose backends differ in their longest context: those lengths."""
        self.unload_listeners: list[Callable[[str], None]] = []
        self._contexts: dict[str, dict[Backend, int]] = {}
        self._members, self._prober = members, prober
        self._loop = asyncio.get_running_loop()
        self._refresh: asyncio.Task[None] | None = None
        self._next_refresh = 0.0

    def note(self, member: Member, earlier: Collection[str]) -> None:
        """Take in a change to the member, which used to list the `earlier` models."""
        backend, cards = member.backend, member.cards or {}
        self.named.update(backend.models or ())
        for model in {*earlier, *cards}:
            card = cards.get(model, {})
            length = cards.get(str(card.get("parent")), card).get("max_model_len")
            self._set_context(model, backend, length if isinstance(length, int) else None)
        for model in set(earlier).difference(backend.models or ()):
            if not any(model in (each.backend.models or ()) for each in self._members):
                self.named.discard(model)
                for listener in self.unload_listeners:
                    listener(model)

    def forget(self, member: Member) -> None:
        for model in member.cards or ():
            self._set_context(model, member.backend, None)

    def too_short_for(self, prompt: Prompt) -> set[Backend]:
        """The backends whose context is too short. Never the longest: we only estimate tokens."""
        lengths = self.uneven[prompt.model]
        needed = min(prompt.tokens + (prompt.max_tokens or 0), max(lengths.values()))
        short = {backend for backend, length in lengths.items() if length < needed}
        others = (backend for backend in lengths.keys() - short if not backend.is_prefiller)
        return short if any(other.standing is not Standing.OUT for other in others) else set()

    def no_longer_than(self, member: Member, model: str | None) -> set[Backend]:
        """The backends that would also refuse a prompt that was too long for this member."""
        lengths = self.uneven.get(model, {})
        own = lengths.get(member.backend, math.inf)
        return {each.backend for each in self._members if lengths.get(each.backend, 0) <= own}

    def _set_context(self, model: str, backend: Backend, length: int | None) -> None:
        lengths = self._contexts.setdefault(model, {})
        if lengths.get(backend) != length:
            lengths.pop(backend, None)
            lengths |= {} if length is None else {backend: length}
            self.uneven.pop(model, None)
            self.uneven |= {model: lengths} if len(set(lengths.values())) > 1 else {}
        if not lengths:
            del self._contexts[model]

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

    def require_known(self, model: str) -> None:
        """Like `require`, but without reading the lists again."""
        if model not in self.named and self._all_listed():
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
            raise ProxyError(400, "model_required", message)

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
            raise ProxyError(401, "invalid_api_key", "The backends want a valid API key.")
        return merged

    def _all_listed(self) -> bool:
        return bool(self._members) and all(m.backend.models is not None for m in self._members)

    async def _read_all(self) -> None:
        reachable = [m for m in self._members if m.health.state is State.UP]
        started = self._loop.time()
        try:
            await survey(reachable, partial(self._prober.read_models, urgent=True))
        finally:
            # Rest as long as this took, or made-up model names would crowd out routine reads.
            now = self._loop.time()
            self._refresh, self._next_refresh = None, now + max(REFRESH_GAP, now - started)


def unknown_model(model: str) -> ProxyError:
    return ProxyError(404, "model_not_found", f"The model `{model[:200]}` does not exist.")


def _cards_of(member: Member) -> Cards:
    cards = member.cards or {}
    declared = {
        name: {"id": name, "object": "model", "created": 0, "owned_by": "vllm"}
        for name in member.options.models
        if name not in cards
    }
    return cards | declared

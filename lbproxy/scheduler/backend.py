"""A backend, and a group of backends, as the scheduler sees them."""

from collections.abc import Collection
from enum import Enum
from math import inf

from lbproxy.scheduler.admission.cache import Cache
from lbproxy.scheduler.load import Load
from lbproxy.scheduler.placement.prefill import PrefillState


class Standing(Enum):
    """Whether a backend may be given requests, as decided by its health and by admins."""

    FIT = "fit"
    TRIAL = "trial"
    """Fit for one request; taking it puts the backend in reserve."""
    RESERVE = "reserve"
    """Used only by a request that has no fit backend left."""
    OUT = "out"


class Backend:
    """A vLLM server, or one data-parallel rank of it.

    Strategies may read `name`, `weight`, `load` and `backlog`, and change nothing. The other
    attributes are private to lbproxy.
    """

    __slots__ = (
        "answered",
        "backlog",
        "cache",
        "easing",
        "groups",
        "held_tokens",
        "inflight",
        "is_prefiller",
        "last_chosen",
        "load",
        "models",
        "name",
        "paused_until",
        "peer_load",
        "pending",
        "prefill",
        "presumed",
        "sequences",
        "standing",
        "unanswered",
        "weight",
    )  # fmt: skip

    def __init__(self, name: str, weight: float = 1.0) -> None:
        self.name = name
        self.weight = weight
        """Its share of the traffic; lower than configured while it is being eased in."""
        self.load = 0
        """Open requests, those of other lbproxy replicas included."""
        self.backlog = 0
        """Uncached prompt tokens that it has yet to prefill, other replicas' included."""

        self.inflight = 0  # This replica's part of `load`.
        self.pending = 0  # This replica's part of `backlog`.
        self.held_tokens = 0  # The part of `pending` that is still in the proxy.
        self.peer_load = Load()  # The other replicas' part of `load` and `backlog`.
        self.sequences = 0  # That vLLM makes of those `inflight`.
        self.unanswered = 0  # Those `inflight` that have shown no output yet.
        self.answered = 0  # All that have ever ceased to be `unanswered`.
        self.last_chosen = 0
        self.prefill = PrefillState()

        self.standing = Standing.FIT
        self.easing = False
        self.paused_until = -inf  # When an admin's pause ended; infinite while it lasts.
        self.is_prefiller = False  # It belongs to the prefill pool's scheduler.
        self.models: Collection[str] | None = None  # None: its list has never been read.
        self.presumed = False  # Taken to serve every model until its list is asked for.
        self.groups: list[Group] = []

        self.cache = Cache()

    @property
    def own_load(self) -> Load:
        return Load(self.inflight, self.pending, self.held_tokens)

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, load={self.load})"


class Group:
    """The backends that may take some request, with their total load and weight."""

    __slots__ = ("load", "members", "weight")

    def __init__(self, members: Collection[Backend]) -> None:
        self.members = dict.fromkeys(members)
        self.weight = sum(backend.weight for backend in members)
        self.load = sum(backend.load for backend in members)

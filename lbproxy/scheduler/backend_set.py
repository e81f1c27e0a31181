"""The scheduler's backends, grouped by the models that they serve."""

from collections.abc import Collection, Iterator, Mapping
from math import inf

from lbproxy.scheduler.backend import Backend, Group, Standing
from lbproxy.scheduler.placement.ring import Ring

_UNLISTED = ""  # Stands for every model that no backend lists; no request can name it.


class BackendSet:
    """All backends of one scheduler. Groups are built on first use and dropped on any change."""

    def __init__(self, replication: int) -> None:
        self.ring = Ring(replication)
        self.version = 0  # Rises whenever the groups may have changed.
        self._backends: dict[Backend, None] = {}
        self._listed: set[str] | None = None
        self._by_model: dict[str | None, Group] = {}
        self._by_members: dict[tuple[Backend, ...], Group] = {}
        self._paused_until: dict[str | None, float] = {}

    def __iter__(self) -> Iterator[Backend]:
        return iter(self._backends)

    def add(self, weights: Mapping[Backend, float]) -> None:
        self._backends.update(dict.fromkeys(weights))
        self.ring.add(weights)
        self.invalidate()

    def remove(self, backends: Collection[Backend]) -> None:
        for backend in backends:
            del self._backends[backend]
        self.ring.remove(backends)
        self.invalidate()

    def invalidate(self) -> None:
        for group in self._by_members.values():
            for backend in group.members:
                backend.groups.clear()
        self.version += 1
        self._listed = None
        self._by_model.clear()
        self._paused_until.clear()
        self._by_members.clear()

    def group(self, model: str | None) -> Group:
        """The fit backends that serve `model`; None stands for any model."""
        if group := self._by_model.get(model):
            return group
        if model and not self.is_listed(model):
            return self.group(_UNLISTED)
        members = self.serving(model, (Standing.FIT, Standing.TRIAL))
        # Adapters that are loaded everywhere share one group, so few sums need updating.
        if (group := self._by_members.get(members)) is None:
            group = self._by_members[members] = Group(members)
            for backend in members:
                backend.groups.append(group)
        self._by_model[model] = group
        return group

    def serving(self, model: str | None, standings: Collection[Standing]) -> tuple[Backend, ...]:
        backends = (backend for backend in self._backends if backend.standing in standings)
        if model is None:
            return tuple(backends)
        if self.is_listed(model):
            return tuple(b for b in backends if b.presumed or (b.models and model in b.models))
        return tuple(backend for backend in backends if backend.models is None)

    def paused_until(self, model: str | None, only: Collection[Backend] | None) -> float:
        """The end of the latest pause of any backend that such a request could go to."""
        if only is not None:
            return max((backend.paused_until for backend in only), default=-inf)
        model = model if model is None or self.is_listed(model) else _UNLISTED
        if model not in self._paused_until:
            self._paused_until[model] = self.paused_until(None, self.serving(model, [*Standing]))
        return self._paused_until[model]

    def is_listed(self, model: str) -> bool:
        if self._listed is None:
            self._listed = set().union(*(backend.models or () for backend in self._backends))
        return model in self._listed

"""Sums of many requests' uncached tokens."""

import msgspec

from lbproxy.misses.causes import Miss
from lbproxy.misses.changes import Part


class Prefill(msgspec.Struct, gc=False):
    """Prompt tokens, and the causes of those that were not cached. The rest of them are new."""

    requests: int = 0
    prompt: int = 0
    cached: int = 0
    evicted: int = 0
    moved: int = 0
    reset: int = 0
    changed_requests: int = 0
    # One for each `Part`.
    changed_options: int = 0
    changed_system: int = 0
    changed_tools: int = 0
    changed_message: int = 0
    changed_late_system: int = 0

    def add_miss(self, miss: Miss) -> None:
        self.evicted += miss.evicted
        self.moved += miss.moved
        self.reset += miss.reset
        if miss.change and miss.changed:
            self.changed_requests += 1
            name = f"changed_{miss.change.part}"
            setattr(self, name, getattr(self, name) + miss.changed)

    @property
    def uncached(self) -> int:
        return self.prompt - self.cached

    @property
    def changed(self) -> int:
        in_head = self.changed_options + self.changed_system + self.changed_tools
        return in_head + self.changed_message + self.changed_late_system

    @property
    def new(self) -> int:
        return self.uncached - self.changed - self.evicted - self.moved - self.reset

    def changed_by_part(self) -> dict[Part, int]:
        return {part: getattr(self, f"changed_{part}") for part in Part}

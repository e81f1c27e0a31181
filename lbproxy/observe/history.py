"""The last minutes of each backend, for the dashboard."""

import asyncio
from collections import deque

import msgspec

from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.observe.recorder import Recorder

STEP_SECONDS = 5
STEPS = 60


class Step(msgspec.Struct, array_like=True, gc=False):
    """Sums over one step, so that a reader can add steps and backends up."""

    requests: float
    prompt_tokens: float
    cached_tokens: float
    ttft_sum: float
    ttft_count: float


class History:
    def __init__(self, fleet: Fleet, recorder: Recorder) -> None:
        self.steps: dict[str, deque[Step]] = {}
        self.decisions: deque[dict[str, int]] = deque([{}], maxlen=STEPS)
        """The running totals by reason at the end of each step."""
        self._fleet, self._recorder = fleet, recorder
        self._totals: dict[str, tuple[float, ...]] = {}

    async def run(self) -> None:
        while True:
            self._sample()
            await asyncio.sleep(STEP_SECONDS)

    def _sample(self) -> None:
        totals = {member.name: self._totals_of(member) for member in self._fleet.members.values()}
        self.steps = {name: self.steps.get(name) or deque(maxlen=STEPS) for name in totals}
        for name, now in totals.items():
            before = self._totals.get(name, now)
            change = (round(max(0, a - b), 3) for a, b in zip(now, before, strict=True))
            self.steps[name].append(Step(*change))
        self._totals = totals
        self.decisions.append(dict(self._recorder.decisions))
        for name in self._recorder.tallies.keys() - totals.keys():  # Backends that have left.
            del self._recorder.tallies[name]

    def _totals_of(self, member: Member) -> tuple[float, ...]:
        tally, stats = self._recorder.tallies[member.name], member.stats
        cache: tuple[float, float] = (tally.estimated_tokens, tally.predicted_hits)
        if stats and stats.cache_queries is not None:
            cache = (stats.cache_queries, stats.cache_hits or 0)
        return (tally.final_choices, *cache, tally.ttft_sum, tally.ttft_count)

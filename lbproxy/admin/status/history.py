"""The last minutes of the fleet and of each backend, in steps of a few seconds."""

import asyncio
import copy
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import astuple

from lbproxy.admin.status import waiting
from lbproxy.admin.status.hits import Hits
from lbproxy.disagg.splitter import Verdict
from lbproxy.dispatch.progress import Progress
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.observe.bills import MINUTE_STEPS, MINUTES, STEP_SECONDS
from lbproxy.observe.recorder import Recorder, Tally
from lbproxy.observe.slices import in_slices
from lbproxy.vllm.pages import EngineStats

STEPS = MINUTES * MINUTE_STEPS


class Step(msgspec.Struct, array_like=True, gc=False):
    """Sums over one step, so that a reader can add steps up."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    ttft_ms: int = 0
    ttft_count: int = 0


@dataclass(slots=True)
class BackendHistory:
    """One backend's steps, and its totals at the end of the last."""

    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=STEPS))
    hits: Hits = field(default_factory=Hits)
    tally: Tally = field(default_factory=Tally)
    stats: EngineStats | None = None

    def end_step(self, tally: Tally, stats: EngineStats | None) -> Step:
        prompt = tally.estimated_tokens - self.tally.estimated_tokens
        cached = tally.predicted_hits - self.tally.predicted_hits
        # A backend's counters run from its own start: only two readings of one run make a step.
        old = self.stats
        if old and stats and not stats.restarted_since(old) and old.cache_queries is not None:
            queries = int((stats.cache_queries or 0) - old.cache_queries)
            hits = int((stats.cache_hits or 0) - (old.cache_hits or 0))
            if 0 <= hits <= queries:
                prompt, cached = queries, hits
        self.steps.append(
            step := Step(tally.final_choices - self.tally.final_choices, prompt, cached)
        )
        # A hit in an offload tier is no loss, though the step leaves it out.
        reading = old and stats and not stats.restarted_since(old) and stats.reading_since(old)
        self.hits.add(self.tally, tally, *(reading[:2] if reading else (prompt, cached)))
        self.tally, self.stats = copy.copy(tally), stats
        return step


class History:
    """Ends a step every few seconds, and tells the other parts of the status."""

    def __init__(self, fleet: Fleet, recorder: Recorder, progress: Progress) -> None:
        self.backends: dict[str, BackendHistory] = {}
        self.fleet_steps: deque[Step] = deque(maxlen=STEPS)
        """Backends that have since left count here too, and a retried request only once."""
        self.queue_depths: deque[int] = deque(maxlen=STEPS)
        self.decisions: deque[dict[str, int]] = deque([{}], maxlen=STEPS + 1)
        """The running totals by reason at the end of each step."""
        self.splits: deque[Counter[Verdict]] = deque([Counter()], maxlen=MINUTE_STEPS + 1)
        self._typed: deque[tuple[float, int]] = deque([(0, 0)], maxlen=MINUTE_STEPS + 1)
        """The running totals of typed turns' TTFT: its sum, and their number."""
        self.step_listeners: list[Callable[[], None]] = []
        self._fleet, self._recorder, self._progress = fleet, recorder, progress

    async def run(self) -> None:
        while True:
            await asyncio.sleep(STEP_SECONDS)
            await self.end_step()

    async def end_step(self) -> None:
        members, earlier, progress = [*self._fleet.members.values()], self.backends, self._progress
        self.backends = {m.name: earlier.get(m.name) or BackendHistory() for m in members}
        requests, first_tokens = progress.requests, progress.first_tokens
        progress.requests, progress.first_tokens = 0, {}
        total = Step()
        async for some in in_slices(members):
            steps = (self._end_step_of(each, *first_tokens.get(each.name, (0, 0))) for each in some)
            total = Step(*map(sum, zip(*map(astuple, (total, *steps)), strict=True)))
        total.requests = requests
        self.fleet_steps.append(total)
        self.queue_depths.append(waiting.depth(self._fleet.splitter))
        self.splits.append(self._fleet.splitter.outcomes.copy())
        self._typed.append(self._typed_totals())
        self.decisions.append(dict(self._recorder.decisions))
        for name in self._recorder.tallies.keys() - {m.name for m in self._fleet.members.values()}:
            del self._recorder.tallies[name]
        for listener in self.step_listeners:
            await asyncio.sleep(0)
            listener()

    def typed_ttft(self) -> float | None:
        """The mean, of the streamed turns that a user typed and that ended in the last minute."""
        (seconds, turns), (earlier_seconds, earlier_turns) = self._typed_totals(), self._typed[0]
        return (seconds - earlier_seconds) / more if (more := turns - earlier_turns) else None

    def _typed_totals(self) -> tuple[float, int]:
        return self._recorder.typed_ttft.sum, sum(self._recorder.typed_ttft.counts)

    def _end_step_of(self, member: Member, streams: int, seconds: float) -> Step:
        history, tally = self.backends[member.name], self._recorder.tallies[member.name]
        step = history.end_step(tally, member.stats)
        step.ttft_count, step.ttft_ms = streams, round(seconds * 1000)
        tally.found_share = history.hits.found_share
        return step

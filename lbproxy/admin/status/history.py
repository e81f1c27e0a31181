"""The last minutes of the fleet and of each backend, for the dashboard."""

import asyncio
import copy
from collections import Counter, deque
from collections.abc import Callable

import msgspec

from lbproxy.admin.status import waiting
from lbproxy.disagg.splitter import Verdict
from lbproxy.dispatch.progress import Progress
from lbproxy.fleet.fleet import Fleet
from lbproxy.observe.bills import MINUTE_STEPS, MINUTES, STEP_SECONDS
from lbproxy.observe.recorder import Recorder, Tally
from lbproxy.vllm.pages import EngineStats

STEPS = MINUTES * MINUTE_STEPS


class Step(msgspec.Struct, array_like=True, gc=False):
    """Sums over one step, so that a reader can add steps up."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    ttft_ms: int = 0
    ttft_count: int = 0


class History:
    def __init__(self, fleet: Fleet, recorder: Recorder, progress: Progress) -> None:
        self.steps: dict[str, deque[Step]] = {}
        self.fleet_steps: deque[Step] = deque(maxlen=STEPS)
        """Backends that have since left count here too, and a retried request only once."""
        self.queue_depths: deque[int] = deque(maxlen=STEPS)
        self.decisions: deque[dict[str, int]] = deque([{}], maxlen=STEPS + 1)
        """The running totals by reason at the end of each step."""
        self.splits: deque[Counter[Verdict]] = deque([Counter()], maxlen=MINUTE_STEPS + 1)
        self.step_listeners: list[Callable[[], None]] = []
        self._fleet, self._recorder, self._progress = fleet, recorder, progress
        self._totals: dict[str, tuple[Tally, EngineStats | None]] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(STEP_SECONDS)
            self.sample()

    def sample(self) -> None:
        """End the present step."""
        tallies, earlier = self._recorder.tallies, self._totals
        members = self._fleet.members.values()
        self._totals = {m.name: (copy.copy(tallies[m.name]), m.stats) for m in members}
        self.steps = {name: self.steps.get(name) or deque(maxlen=STEPS) for name in self._totals}
        progress = self._progress
        for name, now in self._totals.items():
            step = _step(*earlier.get(name, (Tally(), None)), *now)
            step.ttft_count, seconds = progress.first_tokens.get(name, (0, 0))
            step.ttft_ms = round(seconds * 1000)
            self.steps[name].append(step)
        latest = (msgspec.structs.astuple(steps[-1]) for steps in self.steps.values())
        self.fleet_steps.append(Step(*map(sum, zip(*latest, strict=True))))
        self.fleet_steps[-1].requests = progress.requests
        progress.requests, progress.first_tokens = 0, {}
        self.queue_depths.append(waiting.depth(self._fleet.splitter))
        self.splits.append(self._fleet.splitter.outcomes.copy())
        self.decisions.append(dict(self._recorder.decisions))
        for name in tallies.keys() - self._totals.keys():  # Backends that have left.
            del tallies[name]
        for listener in self.step_listeners:
            listener()


def _step(was: Tally, old: EngineStats | None, now: Tally, new: EngineStats | None) -> Step:
    prompt = now.estimated_tokens - was.estimated_tokens
    cached = now.predicted_hits - was.predicted_hits
    # A backend's counters run from its own start: only two readings of one run make a step.
    if old and new and not new.restarted_since(old) and old.cache_queries is not None:
        queries = int((new.cache_queries or 0) - old.cache_queries)
        hits = int((new.cache_hits or 0) - (old.cache_hits or 0))
        if 0 <= hits <= queries:
            prompt, cached = queries, hits
    return Step(now.final_choices - was.final_choices, prompt, cached)

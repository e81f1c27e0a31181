"""The last minutes of the fleet and of each backend, in steps of a few seconds."""

import asyncio
import copy
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from lbproxy.admin.status import waiting
from lbproxy.disagg.splitter import Verdict
from lbproxy.dispatch.progress import Progress
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.observe.bills import MINUTE_STEPS, MINUTES, STEP_SECONDS
from lbproxy.observe.recorder import Recorder, Tally
from lbproxy.vllm.pages import EngineStats

STEPS = MINUTES * MINUTE_STEPS
# What is left of `Hits` after each step: half after 15 s. A backend counts a prompt some seconds
# after we do, so a shorter memory would compare different prompts.
_MEMORY = 0.8


class Step(msgspec.Struct, array_like=True, gc=False):
    """Sums over one step, so that a reader can add steps up."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    ttft_ms: int = 0
    ttft_count: int = 0


@dataclass(slots=True)
class Hits:
    """A backend's recent cache hits, against those that it could have had."""

    # In our estimated tokens.
    sent: float = 0
    sent_before: float = 0
    predicted: float = 0
    # In its own, or in ours again if it has no counters.
    queried: float = 0
    found: float = 0

    def add(self, was: Tally, now: Tally, step: Step) -> None:
        self.sent = _MEMORY * self.sent + now.estimated_tokens - was.estimated_tokens
        self.sent_before = _MEMORY * self.sent_before + now.sent_before - was.sent_before
        self.predicted = _MEMORY * self.predicted + now.predicted_hits - was.predicted_hits
        self.queried = _MEMORY * self.queried + step.prompt_tokens
        self.found = _MEMORY * self.found + step.cached_tokens

    @property
    def found_tokens(self) -> float:
        """In our estimated tokens."""
        return self.sent * self.found / self.queried if self.queried else self.predicted

    @property
    def lost_tokens(self) -> float:
        """Those that it had been sent before, and did not find."""
        return max(0, self.sent_before - self.found_tokens)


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
        self.hits.add(self.tally, tally, step)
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
        self.step_listeners: list[Callable[[], None]] = []
        self._fleet, self._recorder, self._progress = fleet, recorder, progress

    async def run(self) -> None:
        while True:
            await asyncio.sleep(STEP_SECONDS)
            self.sample()

    def sample(self) -> None:
        """End the present step."""
        members, earlier, progress = self._fleet.members.values(), self.backends, self._progress
        self.backends = {m.name: earlier.get(m.name) or BackendHistory() for m in members}
        latest = [msgspec.structs.astuple(self._end_step_of(member)) for member in members]
        self.fleet_steps.append(Step(*map(sum, zip(*latest, strict=True))))
        self.fleet_steps[-1].requests = progress.requests
        progress.requests, progress.first_tokens = 0, {}
        self.queue_depths.append(waiting.depth(self._fleet.splitter))
        self.splits.append(self._fleet.splitter.outcomes.copy())
        self.decisions.append(dict(self._recorder.decisions))
        for name in self._recorder.tallies.keys() - self.backends.keys():  # Those that have left.
            del self._recorder.tallies[name]
        for listener in self.step_listeners:
            listener()

    def _end_step_of(self, member: Member) -> Step:
        history, tally = self.backends[member.name], self._recorder.tallies[member.name]
        step, hits = history.end_step(tally, member.stats), history.hits
        step.ttft_count, seconds = self._progress.first_tokens.get(member.name, (0, 0))
        step.ttft_ms = round(seconds * 1000)
        tally.found_share = min(1, hits.found_tokens / hits.predicted) if hits.predicted else 1
        return step

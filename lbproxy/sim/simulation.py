"""Plays a workload through the real scheduler onto simulated engines."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from lbproxy.routing.backend import Backend
from lbproxy.routing.clock import Clock
from lbproxy.routing.lease import Lease
from lbproxy.routing.refusal import Refusal
from lbproxy.routing.scheduler import Scheduler
from lbproxy.sim.clock import VirtualClock
from lbproxy.sim.engine import Engine, EngineSpec, Sequence
from lbproxy.sim.results import Results, Sample
from lbproxy.sim.workload import Turn, Workload

# Each way. So a prompt that is sent on a first token misses the step that starts then, as it would.
NETWORK_SECONDS = 0.001
_PROGRESS_EVERY = 1000


@dataclass(frozen=True)
class Cluster:
    engines: list[EngineSpec]
    replicas: int = 1
    """Proxies that share no state; each request goes to one at random."""
    cold_start: float = 0
    """Seconds from the first request until the backends are up."""


class Simulation:
    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        make_scheduler: Callable[[Clock], Scheduler],
        seed: int,
    ) -> None:
        self._workload, self._random = workload, Random(seed)
        self._clock = clock = VirtualClock()
        self._engines = {
            f"backend-{n}": Engine(clock, spec) for n, spec in enumerate(cluster.engines)
        }
        self._schedulers = [make_scheduler(clock) for _ in range(cluster.replicas)]
        for scheduler in self._schedulers:
            backends = [Backend(name) for name in self._engines]
            for backend, spec in zip(backends, cluster.engines, strict=True):
                backend.cache_tokens = spec.cache_tokens
            if cluster.cold_start:
                clock.call_later(cluster.cold_start, partial(scheduler.add, backends))
            else:
                scheduler.add(backends)
        self._results = Results(list(self._engines.values()))
        self._inflight: Counter[str] = Counter()
        self._started = self._open = 0  # Conversations.
        self._progress: Callable[[int], object] | None = None

    def run(self, progress: Callable[[int], object] | None = None) -> Results:
        """`progress` is told the number of requests that have been answered, now and then."""
        self._progress = progress
        conversations = self._workload.conversations
        if self._workload.peak_open:
            self._fill_open()
        else:
            for start, turns in conversations:
                self._clock.run(until=start - conversations[0].start)
                self._send(turns, 0)
        self._clock.run()
        return self._results

    def _fill_open(self) -> None:
        conversations, peak = self._workload.conversations, self._workload.peak_open or 0
        total = len(conversations)
        while self._started < total and self._open <= self._started * peak // total:
            self._started += 1
            self._open += 1
            self._send(conversations[self._started - 1].turns, 0)

    def _send(self, turns: list[Turn], number: int) -> None:
        scheduler, prompt = self._random.choice(self._schedulers), turns[number].prompt
        deliver = partial(self._deliver, turns, number, self._clock.time())
        try:
            answer: Lease | Refusal | None = scheduler.place(prompt)
        except Refusal as refusal:
            answer = refusal
        if answer:
            deliver(answer)
        else:
            scheduler.hold(prompt, deliver)

    def _deliver(self, turns: list[Turn], number: int, sent: float, lease: Lease | Refusal) -> None:
        if isinstance(lease, Refusal):
            self._results.refused[turns[number].prompt.tenant] += 1
            self._go_on(turns, number)
            return
        name = lease.backend.name
        self._inflight[name] += 1
        self._results.peak_inflight = max(self._results.peak_inflight, self._inflight[name])
        finish = partial(self._finish, turns, number, sent)
        call = _Call(turns[number], lease, self._clock, finish)
        self._clock.call_later(NETWORK_SECONDS, partial(self._engines[name].submit, call))

    def _finish(self, turns: list[Turn], number: int, sent: float, call: "_Call") -> None:
        name, samples, now = call.lease.backend.name, self._results.samples, self._clock.time()
        self._inflight[name] -= 1
        samples.append(Sample(turns[number], name, sent, call.first_token_at, now))
        if self._progress and len(samples) % _PROGRESS_EVERY == 0:
            self._progress(len(samples))
        call.lease.release()
        self._go_on(turns, number)

    def _go_on(self, turns: list[Turn], number: int) -> None:
        if number + 1 < len(turns):
            self._clock.call_later(turns[number].pause, partial(self._send, turns, number + 1))
        elif self._workload.peak_open:
            self._open -= 1
            self._clock.call_later(0, self._fill_open)


class _Call(Sequence):
    def __init__(
        self, turn: Turn, lease: Lease, clock: Clock, finish: Callable[["_Call"], None]
    ) -> None:
        super().__init__(turn.prompt, turn.output_tokens)
        self.lease, self._clock, self._finish = lease, clock, finish
        self.first_token_at = 0.0

    def on_first_token(self) -> None:
        self.first_token_at = self._clock.time() + NETWORK_SECONDS
        if self.prompt.stream:
            self._clock.call_later(NETWORK_SECONDS, self.lease.first_token)

    def on_finish(self) -> None:
        self._clock.call_later(NETWORK_SECONDS, partial(self._finish, self))

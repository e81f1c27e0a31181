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
from lbproxy.sim.outcome import Outcome, Sample
from lbproxy.sim.workload import Request, Workload

# Each way. So a prompt that is sent on a first token misses the step that starts then, as it would.
NETWORK_SECONDS = 0.001
_PROGRESS_EVERY = 1000


@dataclass(frozen=True)
class Fleet:
    engines: list[EngineSpec]
    replicas: int = 1
    """Proxies that share no state; each request goes to one at random."""
    cold_start: float = 0
    """Seconds from the first request until the backends are up."""


class Simulation:
    def __init__(
        self,
        workload: Workload,
        fleet: Fleet,
        make_scheduler: Callable[[Clock], Scheduler],
        seed: int,
    ) -> None:
        self._workload, self._random = workload, Random(seed)
        self._clock = clock = VirtualClock()
        self._engines = {
            f"backend-{n}": Engine(clock, spec) for n, spec in enumerate(fleet.engines)
        }
        self._schedulers = [make_scheduler(clock) for _ in range(fleet.replicas)]
        for scheduler in self._schedulers:
            backends = [Backend(name) for name in self._engines]
            for backend, spec in zip(backends, fleet.engines, strict=True):
                backend.cache_tokens = spec.cache_tokens
            if fleet.cold_start:
                clock.call_later(fleet.cold_start, partial(scheduler.add, backends))
            else:
                scheduler.add(backends)
        self._outcome = Outcome(list(self._engines.values()))
        self._inflight: Counter[str] = Counter()
        self._started = self._open = 0  # Conversations.
        self._progress: Callable[[int], object] | None = None

    def run(self, progress: Callable[[int], object] | None = None) -> Outcome:
        """`progress` is told the number of requests that have been answered, now and then."""
        self._progress = progress
        conversations = self._workload.conversations
        if self._workload.peak_open:
            self._fill_open()
        else:
            for start, requests in conversations:
                self._clock.run(until=start - conversations[0].start)
                self._send(requests, 0)
        self._clock.run()
        return self._outcome

    def _fill_open(self) -> None:
        conversations, peak = self._workload.conversations, self._workload.peak_open or 0
        total = len(conversations)
        while self._started < total and self._open <= self._started * peak // total:
            self._started += 1
            self._open += 1
            self._send(conversations[self._started - 1].requests, 0)

    def _send(self, requests: list[Request], turn: int) -> None:
        scheduler, prompt = self._random.choice(self._schedulers), requests[turn].prompt
        deliver = partial(self._deliver, requests, turn, self._clock.time())
        try:
            answer: Lease | Refusal | None = scheduler.place(prompt)
        except Refusal as refusal:
            answer = refusal
        if answer:
            deliver(answer)
        else:
            scheduler.hold(prompt, deliver)

    def _deliver(
        self, requests: list[Request], turn: int, sent: float, lease: Lease | Refusal
    ) -> None:
        if isinstance(lease, Refusal):
            self._outcome.refused[requests[turn].prompt.tenant] += 1
            self._go_on(requests, turn)
            return
        name = lease.backend.name
        self._inflight[name] += 1
        self._outcome.peak_inflight = max(self._outcome.peak_inflight, self._inflight[name])
        finish = partial(self._finish, requests, turn, sent)
        call = _Call(requests[turn], lease, self._clock, finish)
        self._clock.call_later(NETWORK_SECONDS, partial(self._engines[name].submit, call))

    def _finish(self, requests: list[Request], turn: int, sent: float, call: "_Call") -> None:
        name, samples, now = call.lease.backend.name, self._outcome.samples, self._clock.time()
        self._inflight[name] -= 1
        samples.append(Sample(requests[turn], name, sent, call.first_token_at, now))
        if self._progress and len(samples) % _PROGRESS_EVERY == 0:
            self._progress(len(samples))
        call.lease.release()
        self._go_on(requests, turn)

    def _go_on(self, requests: list[Request], turn: int) -> None:
        if turn + 1 < len(requests):
            self._clock.call_later(requests[turn].pause, partial(self._send, requests, turn + 1))
        elif self._workload.peak_open:
            self._open -= 1
            self._clock.call_later(0, self._fill_open)


class _Call(Sequence):
    def __init__(
        self, request: Request, lease: Lease, clock: Clock, finish: Callable[["_Call"], None]
    ) -> None:
        super().__init__(request.prompt, request.output_tokens)
        self.lease, self._clock, self._finish = lease, clock, finish
        self.first_token_at = 0.0

    def on_first_token(self) -> None:
        self.first_token_at = self._clock.time() + NETWORK_SECONDS
        if self.prompt.stream:
            self._clock.call_later(NETWORK_SECONDS, self.lease.first_token)

    def on_finish(self) -> None:
        self._clock.call_later(NETWORK_SECONDS, partial(self._finish, self))

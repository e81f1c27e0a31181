"""Plays a workload through the real scheduler onto simulated engines."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from random import Random

from lbproxy.disagg.splitter import Splitter
from lbproxy.errors import ProxyError
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.reservation import Reservation
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.tools.simulate.clock import VirtualClock
from lbproxy.tools.simulate.cluster import Cluster, Deployment
from lbproxy.tools.simulate.engine import Sequence
from lbproxy.tools.simulate.misses import SimulatedMisses
from lbproxy.tools.simulate.results import Results, Sample
from lbproxy.tools.simulate.split import Links, Split
from lbproxy.tools.simulate.workload import Turn, Workload

# Each way. So a prompt that is sent on a first token misses the step that starts then, as it would.
NETWORK_SECONDS = 0.001
_PROGRESS_EVERY = 1000


class Simulation:
    """One run of a workload on a cluster."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        make_scheduler: Callable[[Clock], Scheduler],
        seed: int,
        misses: SimulatedMisses | None = None,
    ) -> None:
        self._misses = misses
        self._workload, self._random = workload, Random(seed)
        self._clock = VirtualClock()
        self._deployment = Deployment(cluster, make_scheduler, self._clock)
        self._engines = self._deployment.engines
        prefillers = [self._engines[name] for name in self._deployment.prefillers]
        decoders = [engine for engine in self._engines.values() if engine not in prefillers]
        self._results, self._links = (
            Results(decoders, prefillers),
            Links(self._clock, cluster.link_gigabits),
        )
        self._inflight: Counter[str] = Counter()
        self._unanswered: set[_Call] = set()
        self._started = self._open = 0  # Conversations.
        self._progress: Callable[[float], object] = lambda _: None
        self._requests = workload.requests

    def run(self, progress: Callable[[float], object] | None = None) -> Results:
        """`progress` is told the share that is done, now and then."""
        self._progress = progress or self._progress
        clock, results = self._clock, self._results
        conversations, window = self._workload.conversations, self._workload.window
        if window:
            clock.call_later(window[0], partial(results.open_window, window[0]))
        if self._workload.peak_open:
            self._fill_open()
        else:
            for start, turns in conversations:
                clock.run(until=start - conversations[0].start)
                self._go_on(iter(turns), None)
        if window:
            clock.run(until=window[1])
            waits = (window[1] - call.sent for call in self._unanswered)
            results.close_window(window[1], max(waits, default=0))
        else:
            clock.run()
        results.working_sets = self._deployment.working_sets(since=results.opened)
        return results

    def _fill_open(self) -> None:
        conversations, peak = self._workload.conversations, self._workload.peak_open or 0
        total = len(conversations)
        while self._started < total and self._open <= self._started * peak // total:
            self._started += 1
            self._open += 1
            self._go_on(iter(conversations[self._started - 1].turns), None)

    def _go_on(self, turns: Iterator[Turn], last: Turn | None) -> None:
        if (turn := next(turns, None)) is None:
            if self._workload.peak_open:
                self._open -= 1
                self._clock.call_later(0, self._fill_open)
        elif last:
            self._clock.call_later(last.pause, partial(self._send, turn, turns))
        else:
            self._send(turn, turns)

    def _send(self, turn: Turn, turns: Iterator[Turn]) -> None:
        call = _Call(turn, turns, self._clock, self._begin, self._finish)
        self._unanswered.add(call)
        self._deployment.keep_reading()
        scheduler = self._random.choice(self._deployment.schedulers)
        call.splitter = self._deployment.splitters[scheduler]
        try:
            answer: Reservation | ProxyError | None = scheduler.place(turn.prompt)
        except ProxyError as refusal:
            answer = refusal
        if answer:
            self._deliver(call, answer)
        else:
            scheduler.enqueue(turn.prompt, partial(self._deliver, call))

    def _deliver(self, call: "_Call", reservation: Reservation | ProxyError) -> None:
        if isinstance(reservation, ProxyError):
            self._unanswered.remove(call)
            self._results.refused[call.prompt.tenant] += 1
            self._go_on(call.following, call.turn)
            return
        call.reservation, name = reservation, reservation.backend.name
        self._inflight[name] += 1
        self._results.peak_inflight = max(self._results.peak_inflight, self._inflight[name])
        send = partial(self._engines[name].submit, call)
        if self._misses:
            self._misses.placed(call.splitter, call.prompt, reservation)
        is_long = self._results.prefillers and call.splitter.is_long(call.prompt, reservation)
        if is_long and isinstance(leg := call.splitter.book(call.prompt, reservation), Reservation):
            call.split = Split(call, call.splitter, (leg, reservation), self._engines, self._links)
            send = call.split.start
            if self._misses:
                self._misses.placed(call.splitter, call.prompt, leg)
        self._clock.call_later(NETWORK_SECONDS, send)

    def _begin(self, call: "_Call") -> None:
        self._unanswered.remove(call)
        call.first_token_at = self._clock.time()
        if call.split:
            call.split.end()
        if call.prompt.stream:
            call.reservation.first_token()

    def _finish(self, call: "_Call") -> None:
        name, samples, now = (
            call.reservation.backend.name,
            self._results.samples,
            self._clock.time(),
        )
        self._inflight[name] -= 1
        if self._misses:
            cached = call.split.cached_tokens if call.split else call.cached_tokens
            self._misses.finished(call.splitter, call.prompt, cached)
        about = (call.prompt.tenant, call.prompt.tokens, call.turn.output_tokens, name)
        times = (call.sent, call.first_token_at, now)
        samples.append(Sample(*about, *times, bool(call.split), call.turn.is_typed))
        if len(samples) % _PROGRESS_EVERY == 0:
            window = self._workload.window
            self._progress(now / window[1] if window else len(samples) / self._requests)
        call.reservation.ended_in_tool_call = call.turn.calls_tool
        call.reservation.release()
        self._go_on(call.following, call.turn)


class _Call(Sequence):
    """One request, from its client's point of view."""

    reservation: Reservation
    splitter: Splitter
    split: Split | None = None

    def __init__(
        self,
        turn: Turn,
        following: Iterator[Turn],
        clock: Clock,
        begin: Callable[["_Call"], None],
        finish: Callable[["_Call"], None],
    ) -> None:
        super().__init__(turn.prompt, turn.output_tokens)
        self.turn, self.following = turn, following
        self.sent = self.first_token_at = clock.time()
        self._clock, self._begin, self._finish = clock, begin, finish

    def on_first_token(self) -> None:
        self._clock.call_later(NETWORK_SECONDS, partial(self._begin, self))

    def on_finish(self) -> None:
        self._clock.call_later(NETWORK_SECONDS, partial(self._finish, self))

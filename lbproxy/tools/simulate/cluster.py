"""The simulated engines and proxies, and what passes between them besides requests."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from operator import attrgetter, sub
from typing import Self

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.admission.cache import Reading
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.journal import Journal
from lbproxy.scheduler.load import total
from lbproxy.scheduler.peer import Peer
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.tools.simulate.engine import Engine, EngineSpec
from lbproxy.tools.simulate.split import LINK_GIGABITS

REDIS_SECONDS = 0.01
_counters = attrgetter(
    "prompt_tokens", "cached_tokens", "offloaded_tokens", "prefill_tokens", "prefill_seconds"
)


@dataclass(frozen=True)
class Cluster:
    """What to simulate on: the engines, the proxies before them, and their links."""

    engines: list[EngineSpec]
    replicas: int = 1
    """Proxies. Each request goes to one at random."""
    cold_start: float = 0
    """Seconds from the first request until the backends are up."""
    shared: bool = False
    """Whether the replicas share their state, as through Redis."""
    metrics_seconds: float = 2
    """Between two readings of a backend's metrics."""
    prefillers: int = 0
    """The last so many engines have the role `prefill`."""
    link_gigabits: float = LINK_GIGABITS
    splitter: Callable[[Scheduler], Splitter] = Splitter

    @classmethod
    def of(cls, spec: EngineSpec, backends: int, slowdown: float = 1) -> Self:
        """`slowdown` is that of every eighth backend."""
        return cls([spec if n % 8 else replace(spec, slowdown=slowdown) for n in range(backends)])


class Deployment:
    """A running `Cluster`. It carries metrics from engines to proxies, and news between proxies."""

    def __init__(
        self, cluster: Cluster, make_scheduler: Callable[[Clock], Scheduler], clock: Clock
    ) -> None:
        specs = {f"backend-{number}": spec for number, spec in enumerate(cluster.engines)}
        self.engines = {name: Engine(clock, spec) for name, spec in specs.items()}
        self.schedulers = [make_scheduler(clock) for _ in range(cluster.replicas)]
        self.splitters = {scheduler: cluster.splitter(scheduler) for scheduler in self.schedulers}
        self.prefillers = {*list(specs)[len(specs) - cluster.prefillers :]}
        self._cluster, self._clock = cluster, clock
        self._backends = {s: {name: Backend(name) for name in specs} for s in self.schedulers}
        self._counted = {name: _counters(engine) for name, engine in self.engines.items()}
        self._working_sets: list[tuple[float, int]] = []
        self._reading = False
        self._publishing: set[Scheduler] = set()
        for scheduler, backends in self._backends.items():
            for name, backend in backends.items():
                backend.cache.resize(specs[name].cache_tokens)  # Most offload is in no metric.
                backend.is_prefiller = name in self.prefillers
            if cluster.cold_start:
                clock.call_later(cluster.cold_start, partial(self._add_backends, scheduler))
            else:
                self._add_backends(scheduler)
        self._peers = {
            (sender, hearer): Peer(self.splitters[hearer], self._backends[hearer].get)
            for sender, hearer in permutations(self.schedulers if cluster.shared else (), 2)
        }
        for sender, _ in self._peers:
            sender.placer.journal = Journal(partial(self._publish_soon, sender))
            self.splitters[sender].prefillers.placer.journal = sender.placer.journal

    def keep_reading(self) -> None:
        """Call on each request: readings stop when all is quiet, so that a run can end."""
        if not self._reading:
            self._reading = True
            self._clock.call_later(self._cluster.metrics_seconds, self._read_metrics)

    def working_sets(self, since: float) -> list[float]:
        """As the first proxy saw it at each reading, over the decoders' own caches."""
        size = sum(e.cache.capacity for n, e in self.engines.items() if n not in self.prefillers)
        return [tokens / size for time, tokens in self._working_sets if time >= since]

    def _add_backends(self, scheduler: Scheduler) -> None:
        backends = self._backends[scheduler].values()
        self.splitters[scheduler].prefillers.add([b for b in backends if b.is_prefiller])
        scheduler.add([b for b in backends if not b.is_prefiller])

    def _read_metrics(self) -> None:
        self._reading = False
        for name, engine in self.engines.items():
            gains = map(sub, _counters(engine), self._counted[name])
            queried, found, offloaded, prefilled, seconds = gains
            self._counted[name] = _counters(engine)
            reading = Reading(queried, found, engine.running, len(engine.waiting), offloaded)
            for scheduler, backends in self._backends.items():
                if prefilled:
                    backends[name].prefill.learn(prefilled, seconds)
                pool = self.splitters[scheduler].scheduler_of(backends[name])
                pool.read_queue(backends[name], reading.running, reading.waiting)
                pool.read_cache(backends[name], reading)
            if engine.running or engine.waiting:
                self.keep_reading()
        demand = self.schedulers[0].admission.demand()[None]
        self._working_sets.append((self._clock.time(), demand.working_set))

    def _publish_soon(self, sender: Scheduler) -> None:
        if sender not in self._publishing:
            self._publishing.add(sender)
            self._clock.call_later(REDIS_SECONDS, partial(self._publish, sender))

    def _publish(self, sender: Scheduler) -> None:
        self._publishing.remove(sender)
        assert sender.placer.journal is not None
        news = sender.placer.journal.take()
        for hearer, backends in self._backends.items():
            if hearer is not sender:
                self._peers[sender, hearer].hear(news)
            for name, backend in backends.items():
                others = [self._backends[s][name] for s in self.schedulers if s is not hearer]
                hearer.set_peer_load(backend, total(other.own_load for other in others))

"""The built-in workloads. Rates are per backend, and keep the default engine about half busy."""

from collections.abc import Callable, Iterator
from itertools import accumulate, count
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from lbproxy.scheduler.prompt import Prompt
from lbproxy.tools.simulate.workload import Conversation, Turn, Workload, extend

EMPTY = Prompt(stream=True)

Source = Callable[[Random, int], Iterator[list[Turn]]]
"""Yields conversations without end, for a fleet of the given size."""


class Scenario(NamedTuple):
    """A built-in workload: its conversations, their rate, and the fleet that suits it."""

    summary: str
    source: Source
    rate: float
    """Conversations a second, for each backend."""
    wave: int = 1
    """Conversations that start at the same instant, for each 8 backends."""
    backends: int = 8
    requests: int = 4000
    peak_open: int | None = None
    slowdown: float = 1
    """Of every eighth backend."""

    def build(self, seed: int, backends: int, requests: int) -> Workload:
        random, now = Random(seed), 0.0
        source, conversations = self.source(random, backends), list[Conversation]()
        wave = 1 if self.wave == 1 else max(1, self.wave * backends // 8)
        while requests > 0:
            if wave == 1:
                now += random.expovariate(self.rate * backends)
            elif len(conversations) % wave == 0:
                now += wave / (self.rate * backends)
            conversations.append(Conversation(now, turns := next(source)[:requests]))
            requests -= len(turns)
        return Workload(conversations, peak_open=self.peak_open)


def _about(random: Random, mean: int) -> int:
    return max(1, round(random.gammavariate(6, mean / 6)))


def _popular(random: Random, choices: int) -> Iterator[int]:
    """Draw from a Zipf-like law: a few choices are hot, and the tail is long."""
    weights = list(accumulate(rank**-0.8 for rank in range(1, choices + 1)))
    while True:
        yield random.choices(range(choices), cum_weights=weights)[0]


def _turns(random: Random, prompt: Prompt, turns: int, ask: int, answer: int) -> list[Turn]:
    requests = []
    for _ in range(turns):
        requests.append(Turn(prompt, _about(random, answer), random.expovariate(1 / 3)))
        prompt = extend(prompt, random.random(), requests[-1].output_tokens)
        prompt = extend(prompt, random.random(), _about(random, ask))
    return requests


def _chat(random: Random, backends: int) -> Iterator[list[Turn]]:
    system = extend(EMPTY, "assistant", 1000, system=True)
    for number in count():
        opening = extend(system, number, _about(random, 1200))
        yield _turns(random, opening, random.randint(2, 12), ask=600, answer=200)


def _sessions(random: Random, backends: int) -> Iterator[list[Turn]]:
    for turns in _chat(random, backends):
        session = random.getrandbits(64)
        yield [turn._replace(prompt=replace(turn.prompt, affinity=session)) for turn in turns]


def _agents(random: Random, backends: int) -> Iterator[list[Turn]]:
    system = extend(EMPTY, "tools", 10_000, system=True)
    while True:
        task = extend(system, random.randrange(4), 300)
        yield _turns(random, task, random.randint(6, 16), ask=1500, answer=100)


def _tenants(random: Random, backends: int) -> Iterator[list[Turn]]:
    for number, tenant in enumerate(_popular(random, 40 * backends)):
        system = extend(EMPTY, tenant, 5000, system=True)
        yield [Turn(extend(system, number, _about(random, 500)), _about(random, 150))]


def _documents(random: Random, backends: int) -> Iterator[list[Turn]]:
    for number, document in enumerate(_popular(random, 8 * backends)):
        context = extend(EMPTY, document, 20_000)
        yield [Turn(extend(context, number, _about(random, 100)), _about(random, 150))]


def _questions(random: Random, backends: int) -> Iterator[list[Turn]]:
    system = extend(EMPTY, "handbook", 5000, system=True)
    for number in count():
        yield [Turn(extend(system, number, _about(random, 20)), _about(random, 300))]


def _bursts(random: Random, backends: int) -> Iterator[list[Turn]]:
    for number in count():
        context = extend(EMPTY, random.randrange(5 * backends) if number % 2 else "hot", 4000)
        yield [Turn(extend(context, number, _about(random, 300)), _about(random, 150))]


def _unshared(random: Random, backends: int) -> Iterator[list[Turn]]:
    for number in count():
        tokens = min(50_000, 100 + round(random.lognormvariate(7.4, 1)))
        yield [Turn(extend(EMPTY, number, tokens), _about(random, 150))]


def _mixed(random: Random, backends: int) -> Iterator[list[Turn]]:
    reader, chats = Prompt(stream=True, tenant="long"), _chat(random, backends)
    for number in count():
        if random.random() < 0.5:
            yield [Turn(extend(reader, number, _about(random, 20_000)), _about(random, 200))]
        else:
            yield [
                turn._replace(prompt=replace(turn.prompt, tenant="chat")) for turn in next(chats)
            ]


def _priorities(random: Random, backends: int) -> Iterator[list[Turn]]:
    urgent = Prompt(stream=True, priority=-1, tenant="interactive")
    batch = Prompt(stream=True, tenant="batch")
    for number in count():
        sender = batch if number % 10 else urgent
        yield [Turn(extend(sender, number, _about(random, 2000)), _about(random, 150))]


def _flood(random: Random, backends: int) -> Iterator[list[Turn]]:
    steady, flood = Prompt(stream=True, tenant="steady"), Prompt(stream=True, tenant="flood")
    for number in count():
        sender = flood if number % 5 else steady
        yield [Turn(extend(sender, number, _about(random, 2000)), _about(random, 150))]


def batch_beside_chats(seed: int, backends: int, *, stream: bool = True) -> Workload:
    """One tenant keeps 200 long requests open on each backend, and another asks short questions."""
    random, job = Random(seed), Prompt(stream=stream, tenant="batch")

    def worker(number: int) -> Iterator[Turn]:
        for turn in count():
            yield Turn(extend(job, (number, turn), 4000), _about(random, 100))

    chat = Prompt(stream=True, tenant="chat")
    workers = [Conversation(0, worker(number)) for number in range(200 * backends)]
    starts = (second + random.random() for second in range(150))
    chats = [Conversation(at, [Turn(extend(chat, at, 50), 50)]) for at in starts]
    return Workload(workers + chats, window=(50, 150))


def _ramp(random: Random, backends: int) -> Iterator[list[Turn]]:
    for number in count():
        prefix = extend(EMPTY, "hot" if random.random() < 0.25 else number, 1024)
        yield [Turn(extend(prefix, number, 256), 100)]


SCENARIOS = {
    "chat": Scenario("conversations under one system prompt", _chat, 1.2),
    "sessions": Scenario("the same, from clients that send session ids", _sessions, 1.2),
    "straggler": Scenario("chats, with every eighth backend half as fast", _chat, 1.2, slowdown=2),
    "agents": Scenario("long tool loops with a shared preamble", _agents, 0.4),
    "tenants": Scenario("more system prompts than fit in one cache", _tenants, 4),
    "documents": Scenario("short questions about long documents", _documents, 2),
    "questions": Scenario("short questions under one long system prompt", _questions, 2),
    "bursts": Scenario("waves of requests, half of them on one prefix", _bursts, 4, wave=128),
    "unshared": Scenario("no common prefix, and a few very long prompts", _unshared, 5),
    "mixed": Scenario("chats beside new prompts of 20,000 tokens", _mixed, 0.8),
    "priorities": Scenario("twice what the fleet can serve; a tenth is urgent", _priorities, 22),
    "flood": Scenario("twice what the fleet can serve; one tenant sends four fifths", _flood, 22),
    "ramp": Scenario(
        "a quarter on one prefix, rising to 100 open requests on 300 backends",
        _ramp,
        rate=1,
        backends=300,
        requests=15_000,
        peak_open=100,
    ),
}

"""Agents on simulated caches, behind the real scheduler, with the true cause of every miss.

The truth comes from the text itself: its lines are random, so the test knows which
had been sent before, behind what, and to which cache.
"""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import count, pairwise

from lbproxy.misses.causes import CAUSES, Misses
from lbproxy.scheduler.backend import Backend, Standing
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.cache import PrefixCache
from lbproxy.tools.simulate.clock import VirtualClock
from lbproxy.vllm.prompt_hash import describe


def words(rng, tokens):
    """Lines of uneven length that no other call returns."""
    text = rng.randbytes(2 * tokens).hex()
    cuts = sorted(rng.sample(range(len(text)), len(text) // 80))
    return "\n".join(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))


@dataclass
class Habits:
    clock: bool = False
    shuffles: bool = False
    trims: bool = False


class Agent:
    def __init__(self, rng, system, tools, habits):
        self._rng, self._system, self._tools, self._habits = rng, system, list(tools), habits
        self._messages = [{"role": "user", "content": words(rng, rng.randint(30, 1500))}]
        self._calls = count()

    def request(self):
        rng, habits = self._rng, self._habits
        if habits.shuffles:
            rng.shuffle(self._tools)
        if habits.trims and len(self._messages) > 9:
            self._messages[1:-6] = []
        clock = f"The time is {rng.random() * 10 ** rng.randint(1, 9):.4f}. " * habits.clock
        system = {"role": "system", "content": clock + self._system}
        body = {"model": "m", "tools": list(self._tools), "messages": [system, *self._messages]}
        calls = [
            {"id": str(next(self._calls)), "function": {"name": "f", "arguments": words(rng, 30)}}
            for _ in range(rng.choice((1, 1, 1, 4)))
        ]
        self._messages.append({"role": "assistant", "content": None, "tool_calls": calls})
        for call in calls:
            result = words(rng, rng.randint(20, 700))
            self._messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        if habits.trims:  # A trim must not part a call from its results.
            del self._messages[len(self._messages) - len(calls) + 1 :]
        return body


def agents(seed, number, *habits):
    rng = random.Random(seed)
    system = words(rng, 2500)
    tools = [{"function": {"name": f"t{n}", "description": words(rng, 150)}} for n in range(12)]
    return [Agent(rng, system, tools, habits[n % len(habits)]) for n in range(number)]


class Fleet:
    """`truth` and `told` sum each cause; `right` is what they agreed on, request by request."""

    def __init__(self, backends=4, cache_tokens=10**7, reports_cached=True):
        self.clock = VirtualClock()
        policy = Settings.from_values({"max_cache_wait": 0}).policy()
        self.scheduler = Scheduler(policy, make_strategy("adaptive"), self.clock)
        self.backends = [Backend(f"backend-{number}") for number in range(backends)]
        for backend in self.backends:
            backend.cache.resize(cache_tokens)
        self.scheduler.add(self.backends)
        self.misses = Misses(lambda _: 16)
        self.start_counting()
        self._caches = {backend: PrefixCache(cache_tokens) for backend in self.backends}
        self._computed = {}  # For each block, the caches that it went to, the latest last.
        self._sent, self._lost = set(), {}
        self._reports_cached = reports_cached

    def start_counting(self):
        self.truth, self.told, self.places, self.right = Counter(), Counter(), Counter(), 0

    @property
    def accuracy(self):
        return self.right / self.truth.total()

    def drain(self, backend):
        backend.standing = Standing.OUT
        self.scheduler.refresh()

    def restart(self, backend):
        self._lost[self._caches[backend]] = backend
        self._caches[backend] = PrefixCache(self._caches[backend].capacity)
        self.scheduler.index.forget(backend)

    def play(self, agents, turns):
        for _ in range(turns):
            for reservation in [self.send(agent.request()) for agent in agents]:
                reservation.release()

    def miss_of(self, body):
        _, reservation, _, _, miss = self._serve(body)
        reservation.release()
        return miss

    def _serve(self, body):
        prompt = describe(body, 256)
        self.clock.run(self.clock.time() + 1)
        reservation = self.scheduler.place(prompt)
        if prompt.outline:
            self.misses.placed(prompt, reservation)
        cache = self._caches[reservation.backend]
        cached = cache.pin(prompt, 0)
        cache.unpin(prompt, 0)
        billed = cached if self._reports_cached else reservation.cached_tokens
        miss = self.misses.finished(prompt, prompt.tokens, billed, is_reported=self._reports_cached)
        return prompt, reservation, cached, billed, miss

    def send(self, body):
        """Its reservation is left open, so that the next requests spread over the fleet."""
        prompt, reservation, cached, billed, miss = self._serve(body)
        truth = self._true_causes(body, prompt, reservation.backend, cached)
        told = Counter(new=prompt.tokens - billed)
        if miss:
            told = Counter({cause: getattr(miss, cause) for cause in CAUSES})
            assert told.total() == prompt.tokens - billed and min(told.values()) >= 0
            if miss.changed:
                self.places[miss.change.place] += miss.changed
        self.truth += truth
        self.told += told
        self.right += (truth & told).total()
        return reservation

    def _true_causes(self, body, prompt, backend, cached):
        cache = self._caches[backend]
        truth, computed = Counter(), 0
        for block, (start, end) in zip(
            prompt.blocks, pairwise([0, *prompt.block_ends]), strict=True
        ):
            if caches := self._computed.setdefault(block, []):
                computed = end
                if end > cached:
                    is_lost = any(self._lost.get(each) is backend for each in caches)
                    is_lost |= caches[-1] in self._lost
                    cause = "evicted" if cache in caches else "reset" if is_lost else "moved"
                    truth[cause] += end - start
            caches.append(cache)
        lines = [*_lines(body)]
        per_char, position = prompt.tokens / sum(map(len, lines)), 0
        for line in lines:
            start, position = position, position + len(line) * per_char
            if position > computed:
                truth["changed" if line in self._sent else "new"] += position - max(start, computed)
        self._sent.update(line for line in lines if len(line) > 8)
        return truth


def _lines(body):
    """The prompt's text, in the order in which it is rendered."""
    system, *messages = body["messages"]
    yield from system["content"].split("\n")
    yield from map(str, body.get("tools", ()))
    for message in messages:
        yield from (message["content"] or str(message["tool_calls"])).split("\n")

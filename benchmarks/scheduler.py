"""Measures what the scheduler costs: per decision, per waiting request, and in memory.

python benchmarks/scheduler.py [decisions] [queue] [conversations] [memory]

Filling the queues takes about four minutes.
"""

import asyncio
import sys
import time
import tracemalloc
from collections import deque
from functools import partial
from itertools import count
from random import Random

import uvloop

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.fair_queue import Waiter
from lbproxy.scheduler.reservation import Reservation
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.clock import VirtualClock
from lbproxy.tools.simulate.scenarios import EMPTY, SCENARIOS
from lbproxy.tools.simulate.workload import extend

ROUNDS = 5  # The fastest counts: the others were disturbed.
OPEN_PER_BACKEND = 4


def make_scheduler(backends: int, **values: object) -> Scheduler:
    settings = Settings.from_values(values)
    strategy = make_strategy(settings.strategy)
    scheduler = Scheduler(settings.policy(), strategy, asyncio.get_running_loop())
    scheduler.add([Backend(f"http://vllm-{number}:8000") for number in range(backends)])
    return scheduler


def decision_microseconds(strategy: str, backends: int, workload: str) -> float:
    """Place, first token and release, with four requests open on each backend."""
    conversations = SCENARIOS[workload].build(1, backends, 30_000).conversations
    turns = [
        (start + 5 * turn, request.prompt)
        for start, requests in conversations
        for turn, request in enumerate(requests)
    ]
    prompts = [prompt for _, prompt in sorted(turns, key=lambda turn: turn[0])]
    scheduler, reservations, times = (
        make_scheduler(backends, strategy=strategy),
        deque[Reservation](),
        [],
    )
    for first in range(0, len(prompts), size := len(prompts) // (ROUNDS + 1)):
        began = time.process_time()
        for prompt in prompts[first : first + size]:
            reservation = scheduler.place(prompt)
            assert reservation is not None
            reservation.first_token()
            reservations.append(reservation)
            if len(reservations) > OPEN_PER_BACKEND * backends:
                reservations.popleft().release()
        times.append((time.process_time() - began) / size)
    return min(times[1:]) * 1e6  # The first round fills the fleet.


async def decisions() -> None:
    print("Microseconds per request, by the number of backends")
    for workload in ("chat", "tenants", "unshared"):
        for strategy in ("adaptive", "prefix-hash"):
            few, many = (decision_microseconds(strategy, n, workload) for n in (8, 1000))
            print(
                f"{workload:9} {strategy:12} 8: {few:4.1f}  1,000: {many:4.1f}  {many / few:.2f}x"
            )


async def waiting_microseconds(depth: int, tenants: int, cancelled: bool, models: int = 1) -> float:
    """One request joins the queue and one leaves it, so that its depth stays the same."""
    scheduler = make_scheduler(8, max_backend_inflight=4, max_queue=10**6, queue_timeout="1h")
    random, numbers, reservations, waiters = (
        Random(1),
        count(),
        deque[Reservation](),
        list[Waiter](),
    )

    def arrive() -> None:
        tenant = Prompt(stream=True, tenant=str(random.randrange(tenants)))
        prompt = extend(tenant, next(numbers), 200)
        prompt.model = f"adapter-{random.randrange(models)}"
        if reservation := scheduler.place(prompt):
            reservations.append(reservation)
        else:
            waiters.append(scheduler.enqueue(prompt, reservations.append))

    def cancel_any() -> None:
        while True:
            position = random.randrange(len(waiters))
            waiters[position], waiters[-1] = waiters[-1], waiters[position]
            if (waiter := waiters.pop()).lane is not None:
                return scheduler.cancel(waiter)

    while scheduler.queue.count < depth:
        arrive()
    times, steps = [], 10_000
    for _ in range(ROUNDS):
        began = time.process_time()
        for step in range(steps):
            arrive()
            if cancelled and step % 2:
                cancel_any()
            else:
                reservations.popleft().release()
        await asyncio.sleep(0)  # The loop frees the cancelled timers.
        times.append((time.process_time() - began) / steps)
    assert scheduler.queue.count == depth
    for waiter in waiters:
        scheduler.cancel(waiter)
    return min(times) * 1e6


async def queue() -> None:
    print("Microseconds per waiting request, by the number that wait")
    for tenants, cancelled in ((1, False), (1000, False), (1, True), (1000, True)):
        few, many = [await waiting_microseconds(n, tenants, cancelled) for n in (1000, 500_000)]
        case = f"tenants: {tenants:,}{', half cancelled' if cancelled else ''}"
        print(f"{case:30} 1,000: {few:5.1f}  500,000: {many:5.1f}  {many / few:.2f}x")
    few, many = [await waiting_microseconds(600, 1, False, models) for models in (6, 600)]
    print(f"600 waiting, by adapters       6: {few:5.1f}  600: {many:5.1f}  {many / few:.2f}x")


def turn_microseconds(total: int) -> float:
    """Half of the conversations fit in four caches. Turns and pauses take a second each."""
    clock, tokens, random = VirtualClock(), 8000, Random(1)
    policy = Settings.from_values({}).policy()
    scheduler, turns = Scheduler(policy, make_strategy("adaptive"), clock), count()
    scheduler.add(backends := [Backend(str(number)) for number in range(4)])
    for backend in backends:
        backend.cache.resize(total * tokens // 8)
        backend.cache.overflows, backend.cache.payoff.token_seconds = True, 40 / total / tokens
        scheduler.admission.review(backend)

    def ask(prompt: Prompt) -> None:
        def serve(reservation: object) -> None:
            assert isinstance(reservation, Reservation)
            next(turns)
            reservation.first_token()
            clock.call_later(1, reservation.release)
            clock.call_later(1.5 + random.random(), lambda: ask(prompt))

        if reservation := scheduler.place(prompt):
            serve(reservation)
        else:
            scheduler.enqueue(prompt, serve)

    for name in range(total):
        clock.call_later(2 * random.random(), partial(ask, extend(EMPTY, name, tokens)))
    clock.run(until=10)
    first, began = next(turns), time.process_time()
    clock.run(until=10 + 400_000 / total)
    assert scheduler.admission.queue.count > total / 3
    return (time.process_time() - began) / (next(turns) - first) * 1e6


async def conversations() -> None:
    few, many = map(turn_microseconds, (100, 10_000))
    print("Microseconds per turn past the cliff, by the number of conversations")
    print(f"100: {few:.0f}  10,000: {many:.0f}  {many / few:.2f}x")


async def memory() -> None:
    print("MiB in use under endless unique prompts, after each 200,000 requests")
    for backends, tokens in ((8, 2000), (1000, 100)):
        scheduler, sizes = make_scheduler(backends, strategy="prefix-hash"), []
        tracemalloc.start()
        for number in range(1, 800_001):
            reservation = scheduler.place(extend(EMPTY, number, tokens))
            assert reservation is not None
            reservation.release()
            if number % 200_000 == 0:
                sizes.append(f"{tracemalloc.get_traced_memory()[0] / 2**20:.1f}")
        tracemalloc.stop()
        print(f"{backends:,} backends, {tokens:,} tokens a prompt: {', '.join(sizes)}")


if __name__ == "__main__":
    parts = {
        "decisions": decisions,
        "queue": queue,
        "conversations": conversations,
        "memory": memory,
    }
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"{', '.join(unknown)}: expected any of {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        uvloop.run(parts[name]())

"""A scheduler on simulated time, and prompts to give it."""

from random import Random

from lbproxy.errors import ProxyError
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement.strategies import make_strategy
from lbproxy.scheduler.queue.order import make_order
from lbproxy.scheduler.reservation import Reservation
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.settings import Settings
from lbproxy.tools.simulate.clock import VirtualClock
from lbproxy.vllm.prompt_hash import describe


def text(name, tokens):
    """The same text for the same name."""
    return Random(str(name)).randbytes(2 * tokens).hex()


def chat(*turns, system=None, **attributes):
    messages = [{"role": "system", "content": system}] if system else []
    for number, turn in enumerate(turns):
        messages.append({"role": "assistant" if number % 2 else "user", "content": turn})
    prompt = describe({"messages": messages, "stream": True}, prefix_chars=256)
    for name, value in attributes.items():
        setattr(prompt, name, value)
    return prompt


def ask(name, tokens=100, **attributes):
    return chat(text(name, tokens), **attributes)


class Sent:
    """A request, and what has become of it so far."""

    def __init__(self, prompt):
        self.prompt, self.reservation, self.refusal, self.waiter = prompt, None, None, None

    @property
    def waiting(self):
        return self.reservation is None and self.refusal is None

    def deliver(self, answer):
        assert self.waiting
        if isinstance(answer, Reservation):
            self.reservation = answer
        else:
            self.refusal = (answer.status, answer.code)
            self.retry_after = int(answer.headers["Retry-After"])


class Harness:
    def __init__(self, backends, tenant_weights=None, **values):
        """`backends` is their number, or their weights."""
        settings, self.clock = Settings.from_values(values), VirtualClock()
        strategy, order = make_strategy(settings.strategy), make_order(settings.queue_order)
        self.scheduler = Scheduler(settings.policy(), strategy, self.clock, order, tenant_weights)
        weights = [1] * backends if isinstance(backends, int) else backends
        self.backends = [Backend(f"http://vllm-{n}:8000", w) for n, w in enumerate(weights)]
        self.scheduler.add(self.backends)

    def send(self, prompt, tried=(), only=None):
        sent = Sent(prompt)
        try:
            if reservation := self.scheduler.place(prompt, tried, only):
                sent.deliver(reservation)
            else:
                sent.waiter = self.scheduler.enqueue(prompt, sent.deliver, tried, only)
        except ProxyError as refusal:
            sent.deliver(refusal)
        return sent

    def open(self, prompt):
        """Return the reservation of a request that is past its first token."""
        reservation = self.send(prompt).reservation
        reservation.first_token()
        return reservation

    def serve(self, prompt):
        with self.open(prompt) as reservation:
            return reservation.backend

    def wait(self, seconds):
        self.clock.run(until=self.clock.time() + seconds)

    def change(self, backend, **attributes):
        for name, value in attributes.items():
            setattr(backend, name, value)
        self.scheduler.refresh()

    @property
    def loads(self):
        return [backend.load for backend in self.backends]

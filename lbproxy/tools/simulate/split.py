"""A split request between two engines: the prefill leg, its kept blocks, and their transfer.

A decoder pulls only what it lacks, one transfer at a time, while it goes on decoding. Unlike in
vLLM, it does so before the request's turn in its queue, and takes no room in its cache until then.
"""

from collections.abc import Callable
from functools import partial

from lbproxy.disagg.splitter import Splitter
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation
from lbproxy.tools.simulate.engine import Engine, Sequence

TOKEN_BYTES = 128 << 10  # The keys and values of an 8B model in 16 bits.
LINK_GIGABITS = 200.0
HANDOVER_SECONDS = 0.02  # The way through the proxy, tokenizing again, and posting the read.


class Links:
    """Each decoder's network interface."""

    def __init__(self, clock: Clock, gigabits: float = LINK_GIGABITS) -> None:
        self._clock, self._token_seconds = clock, TOKEN_BYTES * 8 / (gigabits * 1e9)
        self._free_at: dict[Engine, float] = {}

    def reserve(self, decoder: Engine, prompt: Prompt) -> float:
        """Return the seconds until the blocks that the decoder lacks have arrived."""
        now = self._clock.time()
        start = max(now + HANDOVER_SECONDS, self._free_at.get(decoder, 0))
        lacking = prompt.tokens - decoder.cache.cached_tokens(prompt)
        self._free_at[decoder] = start + lacking * self._token_seconds
        return self._free_at[decoder] - now

    def pull(self, decoder: Engine, sequence: Sequence) -> None:
        sequence.is_pulled, seconds = True, self.reserve(decoder, sequence.prompt)
        self._clock.call_later(seconds, partial(decoder.submit, sequence))


class Leg(Sequence):
    """The prefill of a split request. Its blocks stay pinned from its end until `let_go`."""

    def __init__(self, prompt: Prompt, engine: Engine, on_handle: Callable[[], object]) -> None:
        super().__init__(prompt, 1)
        self._engine, self._on_handle = engine, on_handle

    def on_finish(self) -> None:
        self._engine.keep(self.prompt)
        self._on_handle()

    def let_go(self) -> None:
        self._engine.let_go(self.prompt)


class Split:
    """What the proxy does for one request, given the two reservations."""

    def __init__(
        self,
        sequence: Sequence,
        splitter: Splitter,
        reservations: tuple[Reservation, Reservation],
        engines: dict[str, Engine],
        links: Links,
    ) -> None:
        self._sequence, self._splitter, self._links = sequence, splitter, links
        self._prefill, self._decode = reservations
        prefiller, self._decoder = (
            engines[reservation.backend.name] for reservation in reservations
        )
        self._leg = Leg(sequence.prompt, prefiller, self._hand_over)
        self.start = partial(prefiller.submit, self._leg)

    @property
    def cached_tokens(self) -> int:
        """As in vLLM, the prefill backend's hit is the request's."""
        return self._leg.cached_tokens

    def end(self) -> None:
        """The decoder has its first token."""
        self._leg.let_go()
        self._prefill.release()

    def _hand_over(self) -> None:
        self._splitter.arrived(self._decode, prefilled=True)
        self._prefill.first_token()
        self._links.pull(self._decoder, self._sequence)

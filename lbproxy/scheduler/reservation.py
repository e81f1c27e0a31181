"""A request's place on the backend that was chosen for it."""

from collections.abc import Callable
from typing import Self

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.clock import Timer
from lbproxy.scheduler.placement.index import Entry


class Reservation:
    """One request on one backend. It counts as load from the choice until `release`."""

    __slots__ = (
        "_end_prefill",
        "_release",
        "ahead",
        "backend",
        "cached_tokens",
        "ended_in_tool_call",
        "entry",
        "estimate",
        "first_choice",
        "granted_at",
        "is_answered",
        "is_held",
        "pending_tokens",
        "prefilled",
        "reason",
        "released",
        "ring_steps",
        "tokens",
        "waited",
    )  # fmt: skip

    def __init__(
        self,
        backend: Backend,
        reason: str,
        end_prefill: Callable[["Reservation"], None],
        release: Callable[["Reservation"], None],
    ) -> None:
        self.backend, self.reason = backend, reason
        self.first_choice: Backend | None = None
        self.ring_steps = self.tokens = self.cached_tokens = 0
        self.granted_at = self.waited = 0.0
        self.pending_tokens = 0  # Its part of the backend's `pending`; 0 once prefill is over.
        self.ahead = 0  # Its backend's backlog when the request was sent, its own included.
        self.estimate: Timer | None = None  # Ends the prefill of a call that is not streamed.
        self.entry: Entry | None = None
        self.prefilled = True
        """Set to False before the release if the backend refused the prompt, or never got it."""
        self.ended_in_tool_call: bool | None = None
        """Set before the release, from the answer's finish reason. None if that is unknown."""
        self.is_held = False  # It has yet to leave the proxy.
        self.is_answered = self.released = False
        self._end_prefill, self._release = end_prefill, release

    def first_token(self) -> None:
        if self.pending_tokens:
            self._end_prefill(self)

    def release(self) -> None:
        if not self.released:
            self.released = True
            self._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

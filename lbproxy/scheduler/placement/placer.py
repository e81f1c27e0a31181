"""Lists the backends that can take a request, and keeps the counts of what each was given."""

from collections.abc import Callable, Collection
from functools import partial

from lbproxy.scheduler.admission.working_set import NEGLIGIBLE, WorkingSet
from lbproxy.scheduler.backend import Backend, Group, Standing
from lbproxy.scheduler.backend_set import BackendSet
from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.journal import Journal
from lbproxy.scheduler.placement.candidates import Candidates, Choice, Strategy
from lbproxy.scheduler.placement.first_tokens import MIN_TIMED_TOKENS, FirstTokenTimes
from lbproxy.scheduler.placement.index import Entry, Index, Match
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation

_NEGLIGIBLE_SECONDS = 0.004  # A prefill shorter than any engine step is not worth a timer.


class Placer:
    """Grants and releases reservations. `on_room` is called when a backend may have gained room."""

    def __init__(
        self, policy: Policy, strategy: Strategy, clock: Clock, on_room: Callable[[Backend], None]
    ) -> None:
        self.backend_set, self.index, self.first_tokens = (
            BackendSet(policy.replication),
            Index(),
            FirstTokenTimes(),
        )
        self.strategy, self.working_set = strategy, WorkingSet(clock)
        self.journal: Journal | None = None
        self.batch: set[Backend] = set()  # Backends whose next batch of prompts is being filled.
        self._policy, self._clock, self._on_room = policy, clock, on_room
        self._has_limits = policy.limits_backends
        self._grants = 0

    def eligible(
        self, model: str | None, tried: Collection[Backend], only: Collection[Backend] | None
    ) -> Group:
        """The backends that may take a request, room aside: fit ones, else those in reserve."""
        if only is not None:
            return Group([b for b in only if b not in tried])
        group = self.backend_set.group(model)
        if tried:
            group = Group([backend for backend in group.members if backend not in tried])
        if not group.members:
            reserve = self.backend_set.serving(model, (Standing.RESERVE,))
            group = Group([backend for backend in reserve if backend not in tried])
        return group

    def candidates(self, prompt: Prompt, group: Group, with_room: bool = True) -> Candidates | None:
        """Those of the group that have room, if any."""
        backends, match = group.members, self.index.match(prompt)
        if self._has_limits and with_room:
            backends = {b: None for b in backends if self._has_room(b, prompt, match)}
        if not backends:
            return None
        ring = self.backend_set.ring
        return Candidates(backends, group, self._policy, ring, self.index, match, self.first_tokens)

    def _has_room(self, backend: Backend, prompt: Prompt, match: Match) -> bool:
        policy, prefill = self._policy, backend.prefill
        if policy.max_backend_inflight and backend.inflight >= policy.max_backend_inflight:
            return False
        if policy.prefill_delay_factor > 0 and prefill.decoding:
            between_batches = not backend.pending and prefill.rest is None
            if not (between_batches or backend in self.batch):
                return False
        if policy.prefill_budget and backend.pending:  # An idle backend takes a prompt of any size.
            uncached = max(1, prompt.tokens - match.cached_on(backend))
            return backend.pending + uncached <= policy.prefill_budget
        return True

    def grant(
        self, prompt: Prompt, candidates: Candidates, choice: Choice, *, is_sent: bool = True
    ) -> Reservation:
        """Without `is_sent`, call `note_sent` when the request leaves the proxy."""
        backend = choice.backend
        reservation = Reservation(backend, choice.reason, self._end_prefill, self._release)
        reservation.first_choice, reservation.ring_steps = candidates.first, candidates.steps
        reservation.tokens, reservation.cached_tokens = (
            prompt.tokens,
            candidates.match.cached_on(backend),
        )
        uncached = prompt.tokens - reservation.cached_tokens or 1
        reservation.granted_at = self._clock.time()
        self._grants += 1
        backend.last_chosen = self._grants
        backend.inflight += 1
        backend.unanswered += 1
        backend.sequences += prompt.sequences
        reservation.entry = self.record(prompt, candidates.match, backend, uncached)
        if self.journal:
            self.journal.began(reservation, prompt, backend)
        self._begin_prefill(reservation, uncached, prompt.stream)
        self.shift_load(backend, 1, reservation.pending_tokens)
        if is_sent:
            self._record_sent(reservation)
        else:
            reservation.is_held = True
            backend.held_tokens += reservation.pending_tokens
        if backend.standing is Standing.TRIAL:
            backend.standing = Standing.RESERVE
            self.backend_set.invalidate()
        return reservation

    def note_sent(self, reservation: Reservation) -> None:
        backend, reservation.is_held = reservation.backend, False
        backend.held_tokens -= reservation.pending_tokens
        if (now := self._clock.time()) > reservation.granted_at:  # Time its first token from here.
            reservation.granted_at = now
            reservation.ahead = _tokens_ahead(backend) - backend.held_tokens
        self._record_sent(reservation)

    def _record_sent(self, reservation: Reservation) -> None:
        assert reservation.entry is not None
        if reservation.entry.residency:
            self.working_set.note_sent(reservation.entry.residency)
        if self.journal:
            self.journal.sent(reservation)

    def record(self, prompt: Prompt, match: Match, backend: Backend, uncached: int) -> Entry:
        """Count a placement, of this replica or another, in the index and the working set."""
        known, cache = match.sent_to(backend), backend.cache
        entry = Entry(
            prompt, backend, known, uncached, match.tokens, match.continues, match.last_copy()
        )
        if prompt.tokens * NEGLIGIBLE < cache.tokens or not prompt.blocks:
            self.index.record(prompt, match, backend, uncached)
            if cache.sample:
                cache.sample.add_tiny(prompt.tokens, prompt.tokens - uncached)
            return entry
        entry.residency = residency = self.working_set.begin(prompt, match, backend)
        self.working_set.enter(residency, self.index.record(prompt, match, backend, uncached))
        return entry

    def close(self, entry: Entry, *, prefilled: bool, in_tool_call: bool | None) -> None:
        if entry.residency:
            self.working_set.end(entry.residency, refused=not prefilled, in_tool_call=in_tool_call)
        if not prefilled:
            self.index.retract(entry)

    def shift_load(self, backend: Backend, requests: int, tokens: int) -> None:
        backend.load += requests
        backend.backlog += tokens
        for group in backend.groups:
            group.load += requests

    def skip_prefill(self, reservation: Reservation) -> None:
        """Another backend computes its prompt, so it adds nothing to this one's backlog."""
        if reservation.pending_tokens:
            reservation.backend.prefill.decoding += 1
            self._clear_pending(reservation)
            _count_answer(reservation)
            self._on_room(reservation.backend)

    def restore_prefill(self, reservation: Reservation, streamed: bool) -> None:
        """Undo `skip_prefill`."""
        reservation.backend.prefill.decoding -= 1
        reservation.granted_at = self._clock.time()  # Its first token is timed from here.
        self._begin_prefill(
            reservation, reservation.tokens - reservation.cached_tokens or 1, streamed
        )
        self.shift_load(reservation.backend, 0, reservation.pending_tokens)

    def _begin_prefill(self, reservation: Reservation, tokens: int, streamed: bool) -> None:
        backend, prefill = reservation.backend, reservation.backend.prefill
        ahead = _tokens_ahead(backend) + tokens
        if not streamed:  # It shows no first token.
            seconds = prefill.seconds_for(ahead)
            if seconds < _NEGLIGIBLE_SECONDS and not self._has_limits:
                prefill.decoding += 1
                return
            reservation.estimate = self._clock.call_later(seconds, reservation.first_token)
        if not backend.pending:
            prefill.batch_started = reservation.granted_at
        backend.pending += tokens
        reservation.pending_tokens, reservation.ahead = tokens, ahead

    def _end_prefill(self, reservation: Reservation) -> None:
        prefill = reservation.backend.prefill
        if reservation.estimate is None:
            _count_answer(reservation)
            seconds = self._clock.time() - reservation.granted_at
            prefill.learn(reservation.ahead, seconds)
            if reservation.ahead == reservation.pending_tokens > MIN_TIMED_TOKENS and _is_new_there(
                reservation.entry
            ):
                prefill.learn_cold(reservation.pending_tokens, seconds)
            self.first_tokens.observe(
                reservation.backend, reservation.pending_tokens, reservation.ahead, seconds
            )
        prefill.decoding += 1
        self._clear_pending(reservation)
        self._on_room(reservation.backend)

    def _release(self, reservation: Reservation) -> None:
        backend = reservation.backend
        assert reservation.entry is not None
        prefilled, in_tool_call = reservation.prefilled, reservation.ended_in_tool_call
        self.close(reservation.entry, prefilled=prefilled, in_tool_call=in_tool_call)
        if self.journal:
            self.journal.ended(reservation, served=prefilled, in_tool_call=in_tool_call)
        if reservation.pending_tokens:
            # The whole answer came before the estimated end of its prefill.
            if reservation.estimate and reservation.prefilled:
                backend.prefill.learn(
                    reservation.ahead, self._clock.time() - reservation.granted_at
                )
            self._clear_pending(reservation)
        else:
            backend.prefill.decoding -= 1
        _count_answer(reservation)
        backend.inflight -= 1
        backend.sequences -= reservation.entry.prompt.sequences
        self.shift_load(backend, -1, 0)
        self._on_room(backend)

    def _clear_pending(self, reservation: Reservation) -> None:
        backend, prefill = reservation.backend, reservation.backend.prefill
        backend.pending -= reservation.pending_tokens
        backend.backlog -= reservation.pending_tokens
        if reservation.is_held:
            backend.held_tokens -= reservation.pending_tokens
        reservation.pending_tokens = 0
        if reservation.estimate:
            reservation.estimate.cancel()
            reservation.estimate = None
        if self._policy.prefill_delay_factor > 0 and not backend.pending:
            if prefill.rest:
                prefill.rest.cancel()
            pause = self._policy.prefill_delay_factor * (self._clock.time() - prefill.batch_started)
            prefill.rest = self._clock.call_later(pause, partial(self._end_rest, backend))

    def _end_rest(self, backend: Backend) -> None:
        backend.prefill.rest = None
        self._on_room(backend)


def _tokens_ahead(backend: Backend) -> int:
    """Its backlog, less what other replicas still hold.

    Without their prompts, a backend that they keep busy would seem slow.
    """
    return max(backend.pending, backend.backlog - backend.peer_load.held_tokens)


def _count_answer(reservation: Reservation) -> None:
    if not reservation.is_answered:
        reservation.is_answered = True
        reservation.backend.unanswered -= 1
        reservation.backend.answered += 1


def _is_new_there(entry: Entry | None) -> bool:
    """Whether most of it was never sent there. One presumed evicted might still be a hit."""
    return entry is not None and 2 * entry.known_blocks < len(entry.prompt.blocks)

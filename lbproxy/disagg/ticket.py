"""A request's `Ticket` in a fleet with roles: it may add a prefill leg to the decoder's lease.

    What happens                                 What follows
    A prefill backend fails or is busy           another one, else the decoder alone
    It refuses the request, or has no handle     the decoder alone, which has the last word
    The decoder cannot be reached                another one, with the same handle
    It fails with the handle, before any output  the request starts over, unsplit and at no cost
    It refuses with the handle                   as for any request, with a new leg if it moves

A failed transfer counts against the prefill backend, once the same decoder has served without it.
"""

import asyncio
from typing import NamedTuple

from lbproxy.disagg.pinned_blocks import PinnedBlocks, is_absent
from lbproxy.disagg.splitter import Verdict
from lbproxy.dispatch.contract import (
    MAX_TRANSFER_AGE,
    KvTransferParams,
    Lease,
    Needs,
    RequestRecord,
    Ticket,
)
from lbproxy.dispatch.outcomes import Outcome, Stage
from lbproxy.dispatch.tickets import Dispatcher, LocalTicket
from lbproxy.errors import ProxyError, no_backend
from lbproxy.fleet.member import Member
from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.reservation import Reservation

MAX_FAILED_LEGS = 2  # Of those that were sent: the prompt itself may be what kills them.
_LIKE_A_FAILED_TRANSFER = (Outcome.ERROR, Outcome.UNCLEAR, Outcome.DROPPED, Outcome.STALLED)
_NO_FAILURE = (Outcome.SERVED, Outcome.LEFT)
_OWN_TRANSFER_REFUSED = (
    "This fleet splits prefill from decode, so it takes no `kv_transfer_params` from callers, "
    "no JSON body that it cannot read, and no `vllm_xargs` in a form."
)


class _Leg(NamedTuple):
    """A prefill leg, with its lease's number and its prefill backend."""

    number: int
    source: Member
    reservation: Reservation
    needs: Needs


class SplitTicket(LocalTicket):
    """Reserves a decoder as usual, and then a prefill backend if the split pays."""

    def __init__(self, dispatcher: Dispatcher, record: RequestRecord, pins: PinnedBlocks) -> None:
        super().__init__(dispatcher, record)
        self._fleet, self._splitter = dispatcher.fleet, dispatcher.fleet.splitter
        self._pins = pins
        self._verdict: Verdict | None = None
        self._decoder: tuple[Member, Reservation] | None = None  # The one that gets the handle.
        self._leg: _Leg | None = None  # While the prefill backend computes it.
        self._pinned: _Leg | None = None  # From its handle until its blocks are pulled or given up.
        self._pinned_at = 0.0
        self._unsent: KvTransferParams | None = None  # A handle that no decoder has seen.
        self._leg_failures = dispatcher.new_failures()
        self._barred: set[Backend] = set()
        self._legs_left = MAX_FAILED_LEGS
        self._suspect: tuple[Member, Member] | None = None  # The two ends of a failed transfer.
        self._failed_decoders: set[Member] = set()  # They may have died.

    async def acquire(self, needs: Needs) -> Lease:
        if needs.is_leg:
            return self._lease_leg(needs)
        if needs.names_transfer:
            raise ProxyError(400, "own_transfer", _OWN_TRANSFER_REFUSED)
        try:
            return await super().acquire(needs)
        except ProxyError as refusal:
            if refusal.code != "no_backend" or needs.stored_id:
                raise
            probes = map(self._fleet.prober.probe_soon, self._failed_decoders)
            await asyncio.shield(asyncio.gather(*probes))
            if self._splitter.scheduler_for(needs.prompt.model) is self._scheduler:
                raise
        return await super().acquire(needs)  # Its pool is gone, and the other takes over.

    def first_token(self, lease: int) -> None:
        if lease in self._leases:  # A prefill leg counts as served only in `_end_leg`.
            super().first_token(lease)

    def release(self, lease: int, outcome: Outcome, calls_tool: bool | None) -> None:
        if self._leg and self._leg.number == lease:
            return self._end_leg(self._leg, outcome)
        member, reservation, _ = self._leases[lease]
        if outcome in (Outcome.DROPPED, Outcome.CUT, Outcome.ERROR):
            self._failed_decoders.add(member)
        if self._pinned and self._decoder == (member, reservation):
            if outcome in _LIKE_A_FAILED_TRANSFER:
                self._transfer_failed(member, self._pinned.source)
                outcome = Outcome.PASSED
            elif outcome.stage is not Stage.NOT_SENT and outcome not in _NO_FAILURE:
                self._pins.leave_to_expire(self._release_pinned(Verdict.ABANDONED))
        return super().release(lease, outcome, calls_tool)

    def return_transfer(self, params: KvTransferParams) -> None:
        self._unsent = params

    def close(self) -> None:
        if self._leg:
            self._end_leg(self._leg, Outcome.LEFT)
        handle = self._unsent
        if self._pinned and self._decoder and handle:
            credentials = self._pinned.needs.credentials
            source = self._release_pinned(Verdict.ABANDONED)
            self._pins.free(source, handle, self._decoder[0], credentials)
        elif self._pinned:
            self._pins.leave_to_expire(self._release_pinned(Verdict.ABANDONED))
        self._leg_failures.settle(served=False)
        if self._verdict:
            self._splitter.outcomes[self._verdict] += 1
        super().close()

    def _lease(self, reservation: Reservation, needs: Needs) -> Lease:
        """Lease a decoder, and set `splits` if it is to get a handle."""
        lease, prompt = super()._lease(reservation, needs), needs.prompt
        if needs.resumes or not prompt.blocks:
            return lease
        if self._pinned and not self._may_still_pull(self._pinned.source, reservation):
            self._legs_left = 0
            self._pins.leave_to_expire(self._release_pinned(Verdict.UNAVAILABLE))
        if reservation.backend.is_prefiller:
            self._verdict = self._verdict or Verdict.UNAVAILABLE
        elif self._pinned:
            lease.splits = True
            self._splitter.decoders.placer.skip_prefill(reservation)
        elif not self._legs_left:
            pass
        elif not self._splitter.is_long(prompt, reservation):
            self._verdict = Verdict.SHORT
        elif not self._splitter.prefillers.backend_set.group(prompt.model).members:
            self._verdict = Verdict.UNAVAILABLE
        else:
            self._verdict, lease.splits = Verdict.UNSUPPORTED, needs.splittable
        if lease.splits:
            self._decoder = self._leases[lease.number][:2]
        return lease

    def _may_still_pull(self, source: Member, decoder: Reservation) -> bool:
        """Whether the handle is fit for this further attempt. A pause may change the weights."""
        is_late = decoder.granted_at - self._pinned_at > MAX_TRANSFER_AGE / 2  # Half is to connect.
        was_paused = source.admin_paused or source.woke_since(self._pinned_at)
        return not (is_late or was_paused or decoder.backend.is_prefiller)

    def _served(self, member: Member, needs: Needs) -> None:
        super()._served(member, needs)
        if self._pinned and self._decoder and self._decoder[0] is member:
            source = self._release_pinned(Verdict.SPLIT)
            self._pins.pulled(source)
            source.health.served()
            source.health.finished()
            source.sync()
        if self._suspect and self._suspect[1] is member:
            source, now = self._suspect[0], self._dispatcher.loop.time()
            source.health.doubt(self)
            source.health.settle(self, True, now, "decoders cannot pull its blocks")
            source.sync()
        self._suspect = None

    def _lease_leg(self, needs: Needs) -> Lease:
        # Over a worker's link, this may come after the decoder's release.
        if not (self._decoder and self._legs_left) or self._pinned or self._decoder[1].released:
            raise no_backend()
        barred = self._barred | self._pins.skipped
        reservation = self._splitter.book(needs.prompt, self._decoder[1], barred)
        if isinstance(reservation, Verdict):
            self._verdict = Verdict.PREFILL_FAILED if self._barred else reservation
            raise no_backend()
        source = self._fleet.by_name[reservation.backend.name]
        self._issued += 1
        source.legs += 1
        self._leg = _Leg(self._issued, source, reservation, needs)
        for observer in self._dispatcher.observers:
            observer.placed(self._prompt or needs.prompt, reservation, None)
        uncached = reservation.tokens - reservation.cached_tokens
        return Lease(self, self._issued, source.endpoint, reservation.reason, uncached)

    def _end_leg(self, leg: _Leg, outcome: Outcome) -> None:
        assert self._decoder is not None
        self._leg, (_, source, reservation, needs) = None, leg
        source.legs -= 1
        now, has_handle = self._dispatcher.loop.time(), outcome is Outcome.SERVED
        self._splitter.arrived(self._decoder[1], prefilled=has_handle)
        if has_handle:  # The reservation stays, so that a drain waits for the pinned blocks.
            self._pinned, self._pinned_at, source.last_token = leg, now, now
            source.has_served, source.is_refusing = True, False
            reservation.first_token()
            # A prompt that only a decoder could serve blames no prefill backend.
            self._leg_failures.settle(served=True)
            return self._pins.begin(source)
        if outcome is Outcome.PASSED:
            self._verdict, self._legs_left, source.last_token = Verdict.NO_HANDLE, 0, now
            self._pins.note_no_handle(source)
        elif outcome is Outcome.LEFT:
            self._verdict, self._legs_left = Verdict.ABANDONED, 0
        elif source.admin_paused:
            self._verdict, self._legs_left, reservation.prefilled = Verdict.UNAVAILABLE, 0, False
        else:
            self._verdict, reservation.prefilled = Verdict.PREFILL_FAILED, False
            self._barred.add(source.backend)
            self._legs_left -= outcome.stage is not Stage.NOT_SENT
            if outcome is Outcome.REFUSED or outcome is Outcome.TOO_LONG:
                self._legs_left = 0
            elif outcome is Outcome.STALLED:  # It may only be slower than we thought.
                source.backend.prefill.learn(reservation.ahead, now - reservation.granted_at)
            self._dispatcher.progress.failures[source.name, outcome] += 1
            self._leg_failures.add(source, outcome, needs, reservation.granted_at)
        reservation.release()
        return source.sync()

    def _transfer_failed(self, decoder: Member, source: Member) -> None:
        """Do not blame the decoder. If it serves the retry, the prefill backend gets a strike."""
        self._suspect, self._legs_left = None if is_absent(decoder) else (source, decoder), 0
        self._pins.leave_to_expire(self._release_pinned(Verdict.TRANSFER_FAILED))
        for member in (source, decoder):
            self._fleet.prober.probe_soon(member)

    def _release_pinned(self, verdict: Verdict) -> Member:
        """Release the prefill backend's reservation, and return that backend."""
        assert self._pinned is not None
        (_, source, reservation, _), self._pinned, self._verdict = self._pinned, None, verdict
        reservation.release()
        source.sync()
        return source


class TicketFactory:
    """Makes each request's ticket. A fleet without roles gets plain ones, which cost less."""

    def __init__(self, dispatcher: Dispatcher, stall_timeout: float) -> None:
        self._dispatcher, self.pinned_blocks = dispatcher, PinnedBlocks(dispatcher, stall_timeout)

    def ticket(self, record: RequestRecord) -> Ticket:
        if self._dispatcher.fleet.has_roles:
            return SplitTicket(self._dispatcher, record, self.pinned_blocks)
        return LocalTicket(self._dispatcher, record)

"""Turns each finished request into a bill, and settles it with its tenant's limits.

How it ended                            What is billed
With an answer that reports usage       that usage
With an answer that is cut or left      its prompt, and an estimate of the output that was sent
Left or timed out before any answer     its prompt, and an estimate from the time that it ran
As a background response                what its backend reports in the end (`background.py`)
With an error, before any answer        nothing
"""

from collections.abc import Callable

from lbproxy.dispatch.contract import RequestRecord
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.dispatch.stored import StoredResponses
from lbproxy.fleet.fleet import Fleet
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation
from lbproxy.tenants.background import BackgroundResponses, Running
from lbproxy.tenants.charge import GENERATING_ROUTES, Charge
from lbproxy.tenants.limits import Limits
from lbproxy.vllm.usage import Usage

_GIVEN_UP = ("client_left", "request_timeout")
_PROXY_IS_BUSY = ("no_backend", "queue_full", "queue_timeout", "no_descriptors", "shutting_down")
_ASSUMED_TOKENS_PER_SECOND = 30.0  # Until a model's own speed is known. It is a slow GPU's.
_MAX_UNSEEN_TOKENS = 32_768  # Of one sequence that has no limit of its own.
_MIN_TOKENS_TO_TIME = 16
_MAX_SPEEDS = 1000  # A trainer makes new models without end.


class Accounts:
    """The first observer. It leaves in each record the usage that counts, for the others."""

    def __init__(
        self,
        limits: Limits,
        fleet: Fleet,
        stored: StoredResponses,
        report: Callable[[Prompt, RequestRecord], None],
    ) -> None:
        """`report` takes the record of a background response, which ends after its request."""
        self._limits, self._stored, self._report = limits, stored, report
        self.background = BackgroundResponses(fleet, self._end_background)
        self._speeds: dict[str | None, float] = {}
        """For each model, the recent output tokens a second of one sequence."""

    def placed(self, prompt: Prompt, reservation: Reservation, after: Outcome | None) -> None:
        pass

    def finished(self, prompt: Prompt | None, record: RequestRecord) -> None:
        usage, tokens = record.usage, 0
        if prompt is None or not _is_billed(prompt, record):
            record.usage, record.billed = None, False
            if record.read_id and usage and usage.output:
                self.background.was_read(record.read_id, usage)
        elif usage and usage.prompt is not None and usage.output is not None:
            record.billed, tokens = True, usage.prompt + usage.output
            self._learn_speed(prompt, record, usage.output)
        elif (name := _background_id(prompt, record)) and self.background.watch(
            name, prompt, record
        ):
            record.usage, record.billed = Usage(), True
            return
        else:
            tokens = self._estimate(prompt, record)
        if charge := record.charge:
            is_free = record.error in _PROXY_IS_BUSY and not record.billed
            self._limits.settle(charge, tokens, is_free=is_free)
            if record.stored_id:
                self._stored.note_tokens(record.stored_id, tokens)

    def _estimate(self, prompt: Prompt, record: RequestRecord) -> int:
        """Complete the record's usage, and return the tokens to charge."""
        charge = record.charge or _assumed_charge(prompt, record)
        usage, estimated = record.usage or Usage(), Usage()
        record.usage, record.billed = usage, True
        if usage.audio_seconds is not None:
            return charge.input  # That is its bill, but the limits count tokens.
        if usage.prompt is None:
            usage.prompt = estimated.prompt = max(1, charge.input + record.input_correction)
            share_cached = max(0, 1 - record.uncached / prompt.tokens) if prompt.blocks else 0
            usage.cached = estimated.cached = round(usage.prompt * share_cached)
        if usage.output is None:
            # Without a stream there is no text to go by, and a caller can thin a stream's out.
            is_unseen = record.error in _GIVEN_UP and (charge.hides_output or not prompt.stream)
            by_time = self._output_in(record.backend_seconds, prompt, charge) if is_unseen else 0
            if output := max(record.output_estimate, by_time):
                usage.output = estimated.output = output
        if estimated.prompt is not None or estimated.output is not None:
            record.estimated = estimated
        return usage.prompt + (usage.output or 0)

    def _output_in(self, seconds: float, prompt: Prompt, charge: Charge) -> int:
        each = seconds * self._speeds.get(prompt.model, _ASSUMED_TOKENS_PER_SECOND)
        return charge.sequences * round(min(each, charge.max_output or _MAX_UNSEEN_TOKENS))

    def _learn_speed(self, prompt: Prompt, record: RequestRecord, output: int) -> None:
        if output < _MIN_TOKENS_TO_TIME or record.resumes:
            return
        if record.ttft is not None:
            seconds = record.duration - record.ttft
        else:  # Its time includes its prefill, so that must be short.
            seconds = record.backend_seconds if record.uncached <= 10 * output else 0
        charge = record.charge
        if seconds > 0 and not (charge and (charge.hides_output or charge.sequences != 1)):
            if len(self._speeds) > _MAX_SPEEDS:
                self._speeds.clear()
            # The mean is of the time for a token, so that one burst cannot make it huge.
            usual = self._speeds.get(prompt.model, output / seconds)
            self._speeds[prompt.model] = 1 / (0.9 / usual + 0.1 * seconds / output)

    def _end_background(self, running: Running, usage: Usage | None) -> None:
        """Bill it in a record of its own. The request that began it was counted at the time."""
        prompt, began = running.prompt, running.record
        record = RequestRecord(began.request_id, "/v1/responses/{id}", 200, usage=usage)
        record.uncached, record.charge = began.uncached, began.charge
        if usage is None:
            charge = began.charge or _assumed_charge(prompt, began)
            record.input_correction = began.input_correction
            record.output_estimate = self._output_in(running.seconds, prompt, charge)
        tokens = self._estimate(prompt, record)
        record.billed = False
        if began.charge:
            self._limits.settle(began.charge, tokens)
            self._stored.note_tokens(running.response_id, tokens)
        self._report(prompt, record)


def _is_billed(prompt: Prompt, record: RequestRecord) -> bool:
    if record.read_id is not None or not (record.billed or record.usage):
        return False
    if record.error in _GIVEN_UP:  # Leaving must not make work free.
        return True
    # After keep-alives, a 200 may have nothing but an error in it.
    has_answer = record.ttft is not None or not (
        prompt.stream or (record.error and not record.usage)
    )
    return record.status == 200 and has_answer


def _background_id(prompt: Prompt, record: RequestRecord) -> str | None:
    """The id of its background response. Without a charge, only a lack of usage shows one."""
    if record.charge:
        return record.charge.background_id
    return None if prompt.stream or record.error else record.stored_id


def _assumed_charge(prompt: Prompt, record: RequestRecord) -> Charge:
    """Without a `TenantPolicy`, requests have no charge, and we know only what placement read."""
    sequences = int(record.route in GENERATING_ROUTES)
    return Charge(prompt.tenant, prompt.tokens, 0, sequences, prompt.max_tokens)

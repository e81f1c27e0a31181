"""What a finished request has used: to bill, and to settle with its tenant's limit."""

from collections import OrderedDict

from lbproxy.dispatch.contract import RequestRecord
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation
from lbproxy.tenants.limits import Limits
from lbproxy.vllm.usage import Usage

MAX_BACKGROUND = 100_000


class Accounts:
    """The first observer: it leaves in each record the usage that counts, for the others."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._unread: OrderedDict[str, str | None] = OrderedDict()
        """Background responses whose output has yet to be seen, with their models."""

    def placed(self, prompt: Prompt, reservation: Reservation, after: Outcome | None) -> None:
        pass

    def finished(self, prompt: Prompt | None, record: RequestRecord) -> None:
        used = 0 if prompt is None else self._used(prompt, record)
        if record.charge:
            self._limits.settle(record.charge, used)

    def _used(self, prompt: Prompt, record: RequestRecord) -> int:
        usage, record.usage, used = record.usage, None, 0
        charged = record.charge.tokens if record.charge else 0
        # A stream's 200 may hold nothing but keep-alives and an error.
        has_output = record.ttft is not None or not (prompt.stream or (record.error and not usage))
        if record.status != 200 or not has_output:
            record.billed = False
            if record.error == "client_left" and record.backend:  # Leaving must not make work free.
                used = min(prompt.tokens, charged) if prompt.stream else charged
        elif record.read_id is not None:
            if usage and usage.output and record.read_id in self._unread:
                prompt.model = self._unread.pop(record.read_id)
                record.usage, used = Usage(output=usage.output), usage.output
        elif record.billed or usage:
            if usage is None or usage.prompt is None or usage.output is None:
                usage = self._complete(usage or Usage(), prompt, record)
            record.usage, record.billed = usage, True
            used = (usage.prompt or 0) + (usage.output or 0)
        return used

    def _complete(self, usage: Usage, prompt: Prompt, record: RequestRecord) -> Usage:
        estimated = Usage()
        if usage.prompt is None and prompt.blocks:
            usage.prompt = estimated.prompt = prompt.tokens
            usage.cached = estimated.cached = max(0, prompt.tokens - record.uncached)
            if record.stored_id and not prompt.stream:
                self._unread[record.stored_id] = prompt.model
                if len(self._unread) > MAX_BACKGROUND:
                    self._unread.popitem(last=False)
        if usage.output is None and record.ttft is not None:
            usage.output = estimated.output = record.output_estimate
        if estimated.prompt is not None or estimated.output is not None:
            record.estimated = estimated
        return usage

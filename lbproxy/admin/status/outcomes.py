"""How requests ended in the last minute, and for those that went wrong, where and why."""

import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lbproxy.admin.status.aliases import Aliases
from lbproxy.admin.status.events import Events
from lbproxy.admin.status.history import STEPS
from lbproxy.admin.status.tenants import Tenants
from lbproxy.dispatch.contract import RequestRecord
from lbproxy.dispatch.outcomes import Blame, Outcome
from lbproxy.dispatch.progress import Progress
from lbproxy.observe.bills import MINUTE_STEPS
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation

# "Lately" is this many of the steps that had traffic: an outage is not over when clients give up.
_LATELY_STEPS = 3
_MAX_PLACES = 200  # In one step. Clients can make up models and tenants without end.
_MAX_NAME = 200
_NAMED = 5  # The backends, models and tenants that are named for one error.
_ENDINGS = ("served", "failed", "refused", "left")
# The failed attempts that show on a backend's row: those that may be its fault, and two that say
# something about it even so.
_FAULTS = (
    *(each for each in Outcome if each.blame in (Blame.BACKEND, Blame.BACKEND_IF_SERVED_ELSEWHERE)),
    *(Outcome.BUSY, Outcome.WRONG_MODEL),
)


class _Cause(NamedTuple):
    """A row of the dashboard's errors."""

    ending: str
    code: str
    status: int


class _Place(NamedTuple):
    """Where an error happened, and to whom."""

    backend: str | None = None
    model: str | None = None
    tenant: str | None = None


@dataclass(slots=True)
class _Step:
    """The counts of a few seconds."""

    served: int = 0
    streaming: int = 0
    """The streams that were flowing at its end. They are being served, though none has ended."""
    errors: Counter[tuple[_Cause, _Place]] = field(default_factory=Counter)
    retries: Counter[str] = field(default_factory=Counter)
    resumes: Counter[str] = field(default_factory=Counter)
    attempts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    faults: Counter[tuple[str, Outcome]] = field(default_factory=Counter)


class Outcomes:
    """The observer behind the dashboard's top line and its errors."""

    def __init__(
        self, progress: Progress, events: Events, tenants: Tenants, aliases: Aliases
    ) -> None:
        self.sends_own_key = False
        """Whether backends get the proxy's key, so that a 401 cannot be the caller's fault."""
        self._served_earlier = 0
        self._progress, self._events = progress, events
        self._tenants, self._aliases = tenants, aliases
        self._now = _Step(faults=progress.failures)
        self._steps = deque([self._now], maxlen=MINUTE_STEPS + 1)
        self._history: deque[list[int]] = deque(maxlen=STEPS)
        self._latest: dict[_Cause, tuple[float, str | None]] = {}
        """When each error last happened, and what the backend then said."""

    def placed(self, prompt: Prompt, reservation: Reservation, after: Outcome | None) -> None:
        self._now.attempts[reservation.backend.name] += 1
        if after and after is not Outcome.CUT and after is not Outcome.ABORTED_MIDWAY:
            self._now.retries[after.value] += 1

    def finished(self, prompt: Prompt | None, record: RequestRecord) -> None:
        for outcome in record.resumes:
            self._now.resumes[outcome] += 1
            if outcome == "resumed":
                self._events.add("info", "An answer that was cut went on from where it stopped")
        ending = "served"
        if record.error is None and record.status < 400:
            self._now.served += prompt is not None  # A poll of the models proves nothing.
        elif not str(record.route).startswith("/admin/"):
            ending = self._note_error(prompt, record)
        if record.alias and prompt:
            self._aliases.note(record.alias, prompt.model, ending, record.ttft)

    def served_in_all(self) -> int:
        return self._served_earlier + self._now.served

    def end_step(self, streaming: int) -> None:
        ended = self._now
        ended.streaming = streaming
        self._served_earlier += ended.served
        endings = _endings([ended]).values()
        self._history.append([*endings, ended.retries.total(), ended.resumes.total()])
        self._progress.failures = Counter()
        self._now = _Step(faults=self._progress.failures)
        self._steps.append(self._now)

    def summary(self, streaming: int) -> dict[str, Any]:
        steps, self._now.streaming = self._steps, streaming
        lately = _lately(step for step in steps if step.served or step.streaming or step.errors)
        return {
            "lately": _endings(lately) | {"streaming": streaming},
            "minute": _endings(steps),
            "errors": self._errors(),
            "retries": sum((step.retries for step in steps), Counter()),
            "resumes": sum((step.resumes for step in steps), Counter()),
            "history": list(self._history),
        }

    def faults(self) -> dict[str, Counter[str]]:
        """For each backend that has failed attempts: how many, by cause."""
        faults: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for step in self._steps:
            for (backend, outcome), count in step.faults.items():
                if outcome in self._backends_faults():
                    faults[backend][outcome.value] += count
        return faults

    def is_failing(self, backend: str) -> bool:
        """Whether most of its latest attempts failed, even if its peers' did too."""
        used = _lately(step for step in self._steps if backend in step.attempts)
        faults = self._backends_faults()
        failed = sum(step.faults[backend, outcome] for step in used for outcome in faults)
        return 2 * failed > sum(step.attempts[backend] for step in used)

    def forget_faults(self, backend: str) -> None:
        """For a backend that has restarted: they were those of its earlier run."""
        for step in self._steps:
            step.attempts.pop(backend, None)
            for outcome in Outcome:
                step.faults.pop((backend, outcome), None)

    def _backends_faults(self) -> tuple[Outcome, ...]:
        return (*_FAULTS, Outcome.DENIED) if self.sends_own_key else _FAULTS

    def _note_error(self, prompt: Prompt | None, record: RequestRecord) -> str:
        """Return how the request ended."""
        cause, errors = self._cause_of(record), self._now.errors
        if cause.ending == "failed":
            begun = "in mid-answer" if cause.status < 400 else f"with {cause.status}"
            self._events.add("error", f"A request failed {begun}: {cause.code}")
        place = _Place(record.backend)
        if prompt:
            place = _Place(record.backend, prompt.model and prompt.model[:_MAX_NAME], prompt.tenant)
            if cause.code == "rate_limit_exceeded":
                self._tenants.note_limited(prompt.tenant)
        is_known = len(errors) < _MAX_PLACES or (cause, place) in errors
        errors[cause, place if is_known else _Place()] += 1
        self._latest[cause] = time.time(), _without_input(record.backend_message)
        return cause.ending

    def _cause_of(self, record: RequestRecord) -> _Cause:
        code, status = record.error or "backend_refused", record.status
        if code == "client_left":
            return _Cause("left", code, status)
        if code == "aborted":  # On an admin's order, as in every step of a training run.
            return _Cause("aborted", code, status)
        if code == "backend_refused" and status in (401, 403) and self.sends_own_key:
            return _Cause("failed", "backend_key_refused", status)
        if code == "model_not_found" and record.alias:  # The caller named a model that is offered.
            return _Cause("failed", "target_not_found", status)
        is_callers = 400 <= status < 499 and code not in ("queue_full", "backend_error")
        return _Cause("refused" if is_callers else "failed", code, status)

    def _errors(self) -> list[dict[str, Any]]:
        counts: Counter[_Cause] = Counter()
        places: defaultdict[tuple[_Cause, str], Counter[str]] = defaultdict(Counter)
        for step in self._steps:
            for (cause, place), count in step.errors.items():
                counts[cause] += count
                for kind, name in zip(place._fields, place, strict=True):
                    if name is not None:
                        places[cause, kind][name] += count
        return [
            cause._asdict()
            | {"count": count, "time": self._latest[cause][0], "message": self._latest[cause][1]}
            | {f"{kind}s": _most(places[cause, kind]) for kind in _Place._fields}
            for cause, count in counts.most_common()
        ]


def _without_input(message: str | None) -> str | None:
    """vLLM's validation errors end by quoting the request, which is not for others to read."""
    return message and re.split(r""",? *(?:['"]input['"]:|input_value=)""", message, maxsplit=1)[0]


def _lately(steps: Iterable[_Step]) -> list[_Step]:
    return list(steps)[-_LATELY_STEPS:]


def _endings(steps: Iterable[_Step]) -> dict[str, int]:
    endings = dict.fromkeys(_ENDINGS, 0)
    for step in steps:
        endings["served"] += step.served
        for (cause, _), count in step.errors.items():
            if cause.ending in endings:
                endings[cause.ending] += count
    return endings


def _most(counts: Counter[str]) -> dict[str, Any]:
    return {"count": len(counts), "most": counts.most_common(_NAMED)}

"""How requests ended in the last minute, and for those that went wrong, where and why."""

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
from lbproxy.dispatch.outcomes import Outcome
from lbproxy.dispatch.progress import Progress
from lbproxy.observe.bills import MINUTE_STEPS
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation

_LATELY_STEPS = 3  # Of those that had traffic: an outage is not over because clients gave up.
_MAX_PLACES = 200  # In one step. Clients make up models and tenants without end.
_MAX_NAME = 200
_NAMED = 5
_ENDINGS = ("served", "failed", "refused", "left")
_FAULTS = (
    *(Outcome.UNREACHABLE, Outcome.DROPPED, Outcome.ERROR, Outcome.UNCLEAR, Outcome.ABORTED),
    *(Outcome.BUSY, Outcome.STALLED, Outcome.CUT, Outcome.OVERRUN, Outcome.WRONG_MODEL),
)


class _Cause(NamedTuple):
    ending: str
    code: str
    status: int


class _Place(NamedTuple):
    backend: str | None = None
    model: str | None = None
    tenant: str | None = None


@dataclass(slots=True)
class _Step:
    served: int = 0
    errors: Counter[tuple[_Cause, _Place]] = field(default_factory=Counter)
    retries: Counter[str] = field(default_factory=Counter)
    resumes: Counter[str] = field(default_factory=Counter)
    attempts: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    faults: Counter[tuple[str, Outcome]] = field(default_factory=Counter)


class Outcomes:
    def __init__(
        self, progress: Progress, events: Events, tenants: Tenants, aliases: Aliases
    ) -> None:
        self._tenants, self._aliases = tenants, aliases
        self._progress, self._events = progress, events
        self._now = _Step(faults=progress.failures)
        self._steps = deque([self._now], maxlen=MINUTE_STEPS + 1)
        self._history: deque[list[int]] = deque(maxlen=STEPS)
        self._last_seen: dict[_Cause, float] = {}

    def placed(self, prompt: Prompt, reservation: Reservation, after: Outcome | None) -> None:
        self._now.attempts[reservation.backend.name] += 1
        if after and after is not Outcome.CUT and after is not Outcome.HALTED:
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

    def end_step(self) -> None:
        ended = self._now
        endings = _endings([ended]).values()
        self._history.append([*endings, ended.retries.total(), ended.resumes.total()])
        self._progress.failures = Counter()
        self._now = _Step(faults=self._progress.failures)
        self._steps.append(self._now)

    def summary(self) -> dict[str, Any]:
        steps = self._steps
        return {
            "lately": _endings(_lately(s for s in steps if s.served or s.errors)),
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
                if outcome in _FAULTS:
                    faults[backend][outcome.value] += count
        return faults

    def is_failing(self, backend: str) -> bool:
        """Whether most of its latest attempts failed, even if its peers' did too."""
        used = _lately(step for step in self._steps if backend in step.attempts)
        failed = sum(step.faults[backend, outcome] for step in used for outcome in _FAULTS)
        return 2 * failed > sum(step.attempts[backend] for step in used)

    def _note_error(self, prompt: Prompt | None, record: RequestRecord) -> str:
        """Return how the request ended."""
        code, status, errors = record.error or "backend_refused", record.status, self._now.errors
        if code == "client_left":
            cause = _Cause("left", code, status)
        elif 400 <= status < 499 and code not in ("queue_full", "backend_error"):
            cause = _Cause("refused", code, status)
        else:
            cause = _Cause("failed", code, status)
            begun = "in mid-answer" if status < 400 else f"with {status}"
            self._events.add("error", f"A request failed {begun}: {code}")
        place = _Place(record.backend)
        if prompt:
            place = _Place(record.backend, prompt.model and prompt.model[:_MAX_NAME], prompt.tenant)
        is_known = len(errors) < _MAX_PLACES or (cause, place) in errors
        errors[cause, place if is_known else _Place()] += 1
        self._last_seen[cause] = time.time()
        if code == "rate_limit_exceeded" and prompt:
            self._tenants.note_limited(prompt.tenant)
        return cause.ending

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
            | {"count": count, "time": self._last_seen[cause]}
            | {f"{kind}s": _most(places[cause, kind]) for kind in _Place._fields}
            for cause, count in counts.most_common()
        ]


def _lately(steps: Iterable[_Step]) -> list[_Step]:
    return list(steps)[-_LATELY_STEPS:]


def _endings(steps: Iterable[_Step]) -> dict[str, int]:
    endings = dict.fromkeys(_ENDINGS, 0)
    for step in steps:
        endings["served"] += step.served
        for (cause, _), count in step.errors.items():
            endings[cause.ending] += count
    return endings


def _most(counts: Counter[str]) -> dict[str, Any]:
    return {"count": len(counts), "most": counts.most_common(_NAMED)}

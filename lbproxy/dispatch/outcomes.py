"""The ways in which one attempt on one backend can end, and what follows from each."""

from enum import Enum, auto
from typing import Self


class Stage(Enum):
    """How far the attempt got."""

    NOT_SENT = auto()
    NO_OUTPUT = auto()
    OUTPUT = auto()  # The prompt counts as cached there, and what was used is billed.


class Retry(Enum):
    """Whether the request then moves to another backend. `failures.py` applies this."""

    NO = auto()
    FREE = auto()  # This backend could not have served it, so the try counts toward no limit.
    YES = auto()  # It counts as one of the three backends that a request may try.
    BUDGETED = auto()  # The same, and it takes from the fleet's retry budget.
    ONCE = auto()  # The same, and only one such failure is retried.


class Blame(Enum):
    """Whose fault it is taken to be."""

    NOBODY = auto()
    CALLER = auto()  # Unless the backend seems to refuse what its peers serve.
    BACKEND_IF_SERVED_ELSEWHERE = auto()  # A request that fails everywhere blames nobody.
    BACKEND = auto()


_NOBODY, _CALLER, _BACKEND = Blame.NOBODY, Blame.CALLER, Blame.BACKEND
_MAYBE = Blame.BACKEND_IF_SERVED_ELSEWHERE


class Outcome(Enum):
    """How one attempt ended.

    If the request cannot move, its client gets the backend's own error. Where there is none, it
    gets the proxy's error with the code in the last column.
    """

    stage: Stage
    retry: Retry
    blame: Blame
    error_code: str | None

    def __new__(cls, label: str, *_: object) -> Self:
        outcome = object.__new__(cls)
        outcome._value_ = label
        return outcome

    def __init__(self, _: str, stage: Stage, retry: Retry, blame: Blame, code: str | None) -> None:
        self.stage, self.retry, self.blame, self.error_code = stage, retry, blame, code

    # fmt: off
    SERVED =           "served",      Stage.OUTPUT,    Retry.NO,       _NOBODY,  None
    # The client went away, or its time ran out.
    LEFT =             "left",        Stage.OUTPUT,    Retry.NO,       _NOBODY,  None
    # An answer that says nothing of the backend's health, such as a redirect. Also a caller's
    # error that comes after output.
    PASSED =           "passed",      Stage.NO_OUTPUT, Retry.NO,       _NOBODY,  None

    # The answer broke off after output had begun. A retry is then a resume.
    CUT =              "cut",         Stage.OUTPUT,    Retry.BUDGETED, _BACKEND, "backend_lost"
    # The backend aborted it after output had begun. It moves only if that server is going away.
    ABORTED_MIDWAY =   "halted",      Stage.OUTPUT,    Retry.YES,      _NOBODY,  "backend_error"
    # The backend aborted it at any point, because an admin said so through the proxy.
    ABORTED_BY_ADMIN = "cancelled",   Stage.OUTPUT,    Retry.NO,       _NOBODY,  "aborted"

    # The proxy itself had no file descriptor left.
    EXHAUSTED =        "exhausted",   Stage.NOT_SENT,  Retry.NO,       _NOBODY,  "no_descriptors"
    UNREACHABLE =      "unreachable", Stage.NOT_SENT,  Retry.FREE,     _BACKEND, "backend_lost"
    # Connecting timed out, as it does when an accept queue is full.
    OVERRUN =          "overrun",     Stage.NOT_SENT,  Retry.YES,      _BACKEND, "backend_lost"

    DROPPED =          "dropped",     Stage.NO_OUTPUT, Retry.BUDGETED, _MAYBE,   "backend_lost"
    STALLED =          "stalled",     Stage.NO_OUTPUT, Retry.YES,      _BACKEND, "backend_stalled"
    # 500, 502 or 504.
    ERROR =            "error",       Stage.NO_OUTPUT, Retry.BUDGETED, _MAYBE,   "backend_error"
    # 429 or 503.
    BUSY =             "busy",        Stage.NO_OUTPUT, Retry.BUDGETED, _NOBODY,  "backend_error"
    # An error event without a code.
    UNCLEAR =          "unclear",     Stage.NO_OUTPUT, Retry.ONCE,     _MAYBE,   "backend_error"
    # The backend aborted it before any output.
    ABORTED =          "aborted",     Stage.NO_OUTPUT, Retry.ONCE,     _MAYBE,   "backend_error"

    WRONG_MODEL =      "wrong_model", Stage.NO_OUTPUT, Retry.FREE,     _CALLER,  None
    # It moves only to a backend with a longer context.
    TOO_LONG =         "too_long",    Stage.NO_OUTPUT, Retry.FREE,     _CALLER,  None
    # A 404 that does not speak of the model.
    NOT_FOUND =        "not_found",   Stage.NO_OUTPUT, Retry.BUDGETED, _CALLER,  None
    # 401 or 403.
    DENIED =           "denied",      Stage.NO_OUTPUT, Retry.YES,      _CALLER,  None
    # Any other 4xx.
    REFUSED =          "refused",     Stage.NO_OUTPUT, Retry.BUDGETED, _CALLER,  None
    # fmt: on

    @property
    def is_failure(self) -> bool:
        return self.error_code is not None or self.blame is Blame.CALLER

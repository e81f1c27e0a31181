"""One backend's health, from probes and from traffic.

    State     Takes requests    Entered when                          Left when
    STARTING  no                it joins                              its first probe ends
    UP        yes
    DOWN      no                it refuses a connection,              a probe is answered
                                /health is 5xx twice in a row, or
                                connecting times out for 5 s
    SILENT    as a last resort  3 probes in a row get no answer, one  a probe or a request
                                gets a 5xx, or connecting times out   is answered
    EJECTED   as a last resort  3 requests in a row fail on it and    its backoff ends: TRIAL
                                then succeed elsewhere, or 3 answers
                                in a row break off
    STALLED   no                it produces no token                  it produces one: TRIAL
    ASLEEP    no                its metrics say so                    they say it is awake
    PAUSED    as a last resort  /is_paused says so                    it says otherwise
    TRIAL     one at a time                                           one is served: UP;
                                                                      one fails: EJECTED

A failure is first a *doubt*. It becomes a *strike* if the request then succeeds elsewhere, and is
dropped otherwise, so a request that fails everywhere ejects nobody. While three doubts and strikes
stand, the backend is a last resort, since a retry's verdict can be minutes away. An overloaded
backend's refusal counts for nothing, and a 4xx only if a peer then serves the same request.
"""

from enum import Enum

from lbproxy.scheduler.backend import Standing

# One lost probe or failed request is chance. With these in a row, we stop sending.
MISSES = 3
STRIKES = 3
OVERRUN_SECONDS = 5.0  # How long a full accept queue may last before the host counts as gone.
FIRST_BACKOFF = 2.0  # Until an ejected or stalled backend is tried again. It doubles each time.
MAX_BACKOFF = 30.0


class State(Enum):
    """See the table at the top of this file."""

    STARTING = "starting"
    UP = "up"
    DOWN = "down"
    SILENT = "silent"
    EJECTED = "ejected"
    STALLED = "stalled"
    ASLEEP = "asleep"
    PAUSED = "paused"
    TRIAL = "trial"


_LAST_RESORTS = (State.SILENT, State.EJECTED, State.PAUSED)


class Health:
    """The state machine above. It does no I/O: its methods are the events, and take the time."""

    def __init__(self) -> None:
        self.state = State.STARTING
        self.cause = ""
        self.recoveries = 0
        """How often it has come up. The dashboard drops the failures from before the last time."""
        self.retry_at = self._missing_since = 0.0
        self.doubts: set[object] = set()
        self._cuts: set[object] = set()
        self.misses = self._strikes = 0
        self._backoff = FIRST_BACKOFF

    @property
    def standing(self) -> Standing:
        if self.state is State.UP:
            return Standing.FIT if len(self.doubts) + self._strikes < STRIKES else Standing.RESERVE
        if self.state is State.TRIAL:
            return Standing.RESERVE if self.doubts else Standing.TRIAL
        return Standing.RESERVE if self.state in _LAST_RESORTS else Standing.OUT

    def probe_answered(self, now: float) -> None:
        self.misses, self._missing_since = 0, 0.0
        if self.state in (State.STARTING, State.DOWN, State.SILENT):
            self.recoveries += 1
            self._enter(State.UP)
        elif self.state is State.EJECTED and now >= self.retry_at:
            self._enter(State.TRIAL)

    def probe_missed(self) -> None:
        self.misses += 1
        was_in_use = self.state in (State.UP, State.TRIAL)
        if self.state in (State.STARTING, State.DOWN) or (was_in_use and self.misses >= MISSES):
            self._enter(State.SILENT, "it accepts connections but answers no probe")

    def probe_failed(self, cause: str) -> None:
        """One 5xx may come from a sidecar, while the server behind it works."""
        self._probe_went_wrong(cause, is_down=self.misses > 0)

    def connect_timed_out(self, now: float) -> None:
        """A full accept queue looks like a vanished host at first, so only time tells."""
        if not (self.misses and self._missing_since):
            self._missing_since = now
        is_down = now - self._missing_since >= OVERRUN_SECONDS
        self._probe_went_wrong("connecting to it times out", is_down)

    def _probe_went_wrong(self, cause: str, is_down: bool) -> None:
        self.misses += 1
        if is_down or self.state in (State.STARTING, State.DOWN):
            self.refused(cause)
        elif self.state in (State.UP, State.TRIAL):
            self._enter(State.SILENT, cause)

    def refused(self, cause: str) -> None:
        self._enter(State.DOWN, cause)
        self._cuts.clear()

    def served(self) -> bool:
        """It has produced output for a request. Return whether that changed anything."""
        self.misses = 0
        if self.state is State.UP and not self.doubts and not self._strikes:
            return False
        if self.state in (State.UP, State.TRIAL, State.SILENT, State.EJECTED):
            self._enter(State.UP)
        return True

    def finished(self) -> None:
        """An answer reached its end."""
        self._cuts.clear()
        if self.state is State.UP:
            self._backoff = FIRST_BACKOFF

    def cut(self, prompt: object, now: float) -> None:
        """An answer broke off. The prompt may be the cause, so each prompt counts only once."""
        if self.state in (State.UP, State.TRIAL):
            if len(self._cuts) < STRIKES:
                self._cuts.add(prompt)
            if len(self._cuts) == STRIKES:
                self._back_off(State.EJECTED, "its answers break off", now)

    def finished_elsewhere(self, prompt: object) -> None:
        """The prompt was not the cause of its cut, so its next one counts too."""
        if prompt in self._cuts:
            self._cuts.remove(prompt)
            self._cuts.add(object())

    def doubt(self, request: object) -> None:
        """A request has failed here, and we do not know yet whose fault that was."""
        if self.state in (State.UP, State.TRIAL):
            self.doubts.add(request)

    def settle(self, request: object, served_elsewhere: bool, now: float, cause: str) -> None:
        """That request has ended: its doubt becomes a strike, or is dropped."""
        if request not in self.doubts:
            return
        self.doubts.remove(request)
        self._strikes += served_elsewhere
        if self._strikes >= (1 if self.state is State.TRIAL else STRIKES):
            self._back_off(State.EJECTED, cause, now)

    def stalled(self, now: float) -> None:
        if self.state not in (State.DOWN, State.ASLEEP, State.PAUSED):
            self._back_off(State.STALLED, "it produces no tokens", now)

    def generated(self) -> None:
        if self.state is State.STALLED:
            self._enter(State.TRIAL)

    def sleep_reported(self, asleep: bool) -> None:
        if asleep and self.state is not State.DOWN:
            self._enter(State.ASLEEP, "its engine is asleep")
        elif not asleep and self.state is State.ASLEEP:
            self._enter(State.UP)

    def pause_reported(self, paused: bool) -> None:
        if paused and self.state not in (State.DOWN, State.ASLEEP, State.PAUSED):
            self._enter(State.PAUSED, "its engine is paused")
        elif not paused and self.state is State.PAUSED:
            self._enter(State.UP)

    def _back_off(self, state: State, cause: str, now: float) -> None:
        self._enter(state, cause)
        self.retry_at = now + self._backoff
        self._backoff = min(MAX_BACKOFF, 2 * self._backoff)

    def _enter(self, state: State, cause: str = "") -> None:
        self.state, self.cause = state, cause
        self.doubts.clear()
        self._strikes = 0

"""Learns how long conversations pause between turns, and tells which turns a person waits for.

After a tool call the next turn is near. After a finished task it is far: somebody has to read the
answer. Where there are tools, only their pauses decide how long a conversation stays resident:
no cache that is in demand could keep it through the others.
"""

from collections import deque
from math import inf

from lbproxy.scheduler.clock import Clock
from lbproxy.scheduler.placement.index import Residency
from lbproxy.scheduler.prompt import Prompt, TurnKind

# A residency lasts this quantile of the near pauses, times the margin. In simulated swarms a
# shorter one evicts conversations whose tools are slow, and a longer one keeps room empty.
PAUSE_QUANTILE, PAUSE_MARGIN = 0.9, 1.25
TURN_MARGIN = 0.25  # Of a typical turn, added: where pauses are near zero, jitter is all they are.
SAMPLES = 256  # The latest pauses, from which those are learnt.
TASK_SAMPLES = 32  # About so many finished tasks decide whether their next turns are far.
# A turn that comes within the residency, and adds more tokens than a short answer and a typed line,
# marks a conversation without tools as an agent's. It takes so many long pauses to clear the mark:
# with fewer, simulated agents gain by their slow commands.
TYPED_TOKENS, PAUSES_TO_CLEAR = 512, 6


class Pauses:
    """The recent pauses of all conversations."""

    def __init__(self, clock: Clock) -> None:
        self.longest_residency = inf
        """Set while others wait for room: keeping it empty any longer costs more than a prefill."""
        self.mean = 0.0
        """The mean pause, with each counted as a residency at most."""
        self._clock = clock
        self._samples: deque[tuple[float, float]] = deque(maxlen=SAMPLES)
        self._unsorted, self._learnt = 0, 0.0
        self._turns_since_tool = SAMPLES
        self._far_share = 0.0

    @property
    def residency_seconds(self) -> float:
        """How long a conversation stays resident after its answer; 0 until some have come back."""
        return min(self._learnt, self.longest_residency)

    @property
    def tasks_end_residency(self) -> bool:
        """Whether most conversations that finish a task stay away for longer than a residency."""
        return self._far_share > 0.5

    @property
    def _sees_tools(self) -> bool:
        return self._turns_since_tool < SAMPLES

    def is_typed(self, prompt: Prompt, before: Residency | None) -> bool:
        """Whether a person waits for this turn, among others that are tools' turns.

        Without those there is nobody to go ahead of, so traffic that is all chats is left as it is.
        """
        if not prompt.ends_in_user_text or not self._sees_tools:
            return False
        if before is None:  # An agent that rewrites its history is new on every turn.
            return prompt.turn is not TurnKind.REPLY
        if before.ended_in_tool_call:
            return False
        return prompt.turn is TurnKind.TYPED or not self._agent_mark(prompt, before)

    def note_turn(self, prompt: Prompt) -> None:
        self._turns_since_tool = 0 if prompt.turn is TurnKind.TOOL else self._turns_since_tool + 1

    def note_return(self, prompt: Prompt, before: Residency, *, is_short: bool) -> None:
        """The turn after `before` has arrived. Call it before that turn waits for anything."""
        if before.ended_at is None or before.returned:
            return
        before.agent_mark, before.returned = self._agent_mark(prompt, before), True
        if is_short:
            return
        pause = self._clock.time() - before.ended_at
        if before.finished_task:
            is_far = pause > self.residency_seconds
            self._far_share += (is_far - self._far_share) / TASK_SAMPLES
        if self._sees_tools and not (before.ended_in_tool_call or prompt.turn is TurnKind.TOOL):
            return
        self._samples.append((pause, before.ended_at - before.began_at))
        self._unsorted += 1
        if self._unsorted > (count := len(self._samples)) // 8:
            self._unsorted = 0
            pauses, turns = map(sorted, zip(*self._samples, strict=True))
            margin = TURN_MARGIN * turns[count // 2]
            self._learnt = PAUSE_MARGIN * pauses[int(count * PAUSE_QUANTILE)] + margin
            self.mean = sum(min(each, self._learnt) for each in pauses) / count

    def _agent_mark(self, prompt: Prompt, before: Residency) -> int:
        """The conversation's `Residency.agent_mark`, with the present pause counted."""
        if before.ended_at is None or before.returned:
            return before.agent_mark
        if self._clock.time() - before.ended_at > self.residency_seconds:
            return max(0, before.agent_mark - 1)
        is_output = prompt.tokens - before.tokens > TYPED_TOKENS
        return PAUSES_TO_CLEAR if is_output else before.agent_mark

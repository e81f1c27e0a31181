"""Coding agents in a closed loop: each plays one session after another, without end."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from lbproxy.scheduler.prompt import Prompt, TurnKind
from lbproxy.tools.simulate.workload import Conversation, Turn, Workload, extend

BACKENDS = 4
LONGEST_PAUSE = 10
RAMP_SECONDS = 120
WINDOW = (300, 1500)
_GENERATED_SESSIONS = 300
_TYPED_SHARE = 0.15  # As in the Claude Code sessions of WEKA's traces, like the pauses below.


class Step(NamedTuple):
    """A turn of a session, by its sizes."""

    builds_on: int | None
    """The number of an earlier step."""
    kept_tokens: int
    """Of that step's prompt."""
    prompt_tokens: int
    output_tokens: int
    pause_before: float
    stream: bool = True
    is_typed: bool = False
    calls_tool: bool = False


class Session(NamedTuple):
    """One session of a coding agent, recorded or generated."""

    preamble_tokens: int
    """Tools and system prompt. Sessions whose preambles are of one size share them."""
    steps: list[Step]

    def paused_seconds(self, longest_pause: float) -> float:
        return sum(min(step.pause_before, longest_pause) for step in self.steps)

    def turns(self, name: object, longest_pause: float) -> Iterator[Turn]:
        preamble = Prompt()
        if self.preamble_tokens:
            preamble = extend(preamble, self.preamble_tokens, self.preamble_tokens, system=True)
        prompts: list[Prompt] = []
        for number, step in enumerate(self.steps):
            if step.builds_on is None:
                prompt = _start_of(preamble, step.prompt_tokens)
            else:
                kept = min(step.kept_tokens, step.prompt_tokens)
                prompt = _start_of(prompts[step.builds_on], kept)
            if step.prompt_tokens > prompt.tokens:
                prompt = extend(prompt, (name, number), step.prompt_tokens - prompt.tokens)
            kind = TurnKind.TYPED if step.is_typed else TurnKind.TOOL
            prompts.append(prompt := replace(prompt, stream=step.stream, turn=kind))
            following = self.steps[number + 1 : number + 2]
            pause = following[0].pause_before if following else 1
            pause = min(pause, longest_pause)
            yield Turn(prompt, step.output_tokens, pause, step.calls_tool, step.is_typed)


def _start_of(prompt: Prompt, tokens: int) -> Prompt:
    ends = prompt.block_ends[: bisect_right(prompt.block_ends, tokens)]
    blocks = prompt.blocks[: len(ends)]
    return replace(prompt, tokens=ends[-1] if ends else 0, blocks=blocks, block_ends=ends)


@dataclass(frozen=True)
class Agent:
    """The turns of one agent, which plays random sessions without end."""

    sessions: Sequence[Session]
    seed: float
    longest_pause: float
    midway: bool = True
    """It starts in the middle of a session, as if it had been at work for a long time."""

    def __iter__(self) -> Iterator[Turn]:
        random = Random(self.seed)
        if self.midway:
            [session] = random.choices(self.sessions, [len(s.steps) for s in self.sessions])
            first = random.randrange(len(session.steps))
            yield from islice(session.turns(self.seed, self.longest_pause), first, None)
        for number in count():
            yield from random.choice(self.sessions).turns((self.seed, number), self.longest_pause)


@dataclass(frozen=True)
class _Replay:
    """The turns of one session, played once."""

    session: Session
    name: int
    longest_pause: float

    def __iter__(self) -> Iterator[Turn]:
        return self.session.turns(self.name, self.longest_pause)


def each_once(sessions: Sequence[Session], longest_pause: float) -> Workload:
    replays = (_Replay(session, n, longest_pause) for n, session in enumerate(sessions))
    return Workload([Conversation(0, replay) for replay in replays])


def first_steps(sessions: list[Session], limit: int | None) -> list[Session]:
    if limit is None:
        return sessions
    kept = []
    for session in sessions:
        if steps := session.steps[:limit]:
            kept.append(session._replace(steps=steps))
            limit -= len(steps)
    return kept


def swarm(sessions: Sequence[Session], agents: int, longest_pause: float, seed: int) -> Workload:
    """With one seed, a larger swarm has the agents of a smaller one, and more."""
    random, conversations = Random(seed), []
    for _ in range(agents):
        agent = Agent(sessions, random.random(), longest_pause)
        conversations.append(Conversation(random.uniform(0, RAMP_SECONDS), agent))
    return Workload(sorted(conversations, key=lambda c: c.start), window=WINDOW)


def generate_sessions(seed: int, longest_prompt: int = 170_000) -> list[Session]:
    """Sessions like a coding agent's: about 95,000 tokens a turn, of which 3,000 are new."""
    random = Random(seed)
    return [_generate(random, longest_prompt) for _ in range(_GENERATED_SESSIONS)]


def _generate(random: Random, longest_prompt: int) -> Session:
    def about(median: float, spread: float) -> int:
        return max(1, round(median * random.lognormvariate(0, spread)))

    def step(builds_on: int | None, kept: int, tokens: int, is_typed: bool) -> Step:
        reading, tool = 110 * random.lognormvariate(0, 1.7), 2 + 6 * random.lognormvariate(0, 1.9)
        pause = 0 if builds_on is None else reading if is_typed else tool
        output, calls_tool = min(8000, about(230, 1.1)), random.random() > _TYPED_SHARE
        return Step(builds_on, kept, tokens, output, pause, True, is_typed, calls_tool)

    preamble = 12_000 + 50 * random.randrange(120)
    steps = [step(None, 0, preamble + min(120_000, about(20_000, 1.3)), True)]
    for number in range(min(400, about(55, 0.9))):
        last = steps[-1]
        kept, new = last.prompt_tokens, last.output_tokens + min(30_000, about(450, 1.4))
        if kept + new > longest_prompt:  # The history is summed up.
            kept, new = preamble, about(15_000, 0.5)
        elif random.random() < 0.03:  # The tail is rewritten.
            cut = random.randrange(kept // 10)
            kept, new = kept - cut, new + cut
        steps.append(step(number, kept, kept + new, not last.calls_tool))
    return Session(preamble, steps)

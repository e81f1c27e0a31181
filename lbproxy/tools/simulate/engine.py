"""A model of one vLLM server: continuous batching, chunked prefill and a prefix cache.

Every step gives each decoding sequence one token, and spends the rest of its token budget on
prompts, first come first served. Without chunked prefill, a step takes whole prompts instead and
decoding waits. Answers grow in the cache; when it is full, the newest request is preempted and
later computed again. `EngineSpec` has the costs.
"""

import heapq
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from lbproxy.scheduler.clock import Clock, Timer
from lbproxy.scheduler.prompt import Prompt
from lbproxy.tools.simulate.cache import PrefixCache

# A step's limits, as `--max-num-batched-tokens` and `--max-num-seqs` set them.
STEP_TOKENS = 8192
MAX_SEQUENCES = 256
GAP_TICKS_PER_SECOND = 10_000


@dataclass(frozen=True)
class EngineSpec:
    """One vLLM server's sizes and speeds. The defaults are estimates for an 8B model on an H100."""

    cache_tokens: int = 430_000
    chunked_prefill: bool = True
    slowdown: float = 1.0
    offload_tokens: int = 0
    context_token_seconds: float = 50e-9
    """Reading one token of a decoding sequence from the cache."""
    step_seconds: float = 0.006
    """Reading the weights."""
    token_seconds: float = 32e-6
    """Computing one token, of a prompt or of an answer."""
    attention_seconds: float = 0
    """For each pair of a prompt's token and an earlier one, so prefill slows as it goes deeper."""
    offload_token_seconds: float = 2e-6
    """Loading one token from host memory."""


class Sequence:
    """One request inside an engine. Subclasses hear of its progress."""

    def __init__(self, prompt: Prompt, output_tokens: int) -> None:
        self.prompt, self.output_tokens = prompt, max(1, output_tokens)
        self.cached_tokens = 0
        self.to_prefill: int | None = None  # None while it waits.
        self.first_step: int | None = None  # While it decodes: when its first token was due.
        self.resumes_at = 0  # The tokens that it had generated when it was preempted.
        self.preempted = False
        self.is_pulled = False  # Another engine has computed its prompt.
        self.over = False

    def on_first_token(self) -> None:
        pass

    def on_finish(self) -> None:
        pass


class Engine:
    """One vLLM server. Without `on_step`, steps that only decode are taken many at a time."""

    def __init__(
        self, clock: Clock, spec: EngineSpec, on_step: Callable[[], object] | None = None
    ) -> None:
        self.cache = PrefixCache(spec.cache_tokens, spec.offload_tokens)
        self.waiting: deque[Sequence] = deque()
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0
        self.prefill_seconds = self.prefill_tokens = 0.0
        self.pulled_tokens = self.offloaded_tokens = 0
        self.token_gaps: Counter[int] = Counter()  # Times between tokens, in ticks.
        self._clock, self._spec, self._on_step = clock, spec, on_step
        self._running: dict[Sequence, None] = {}  # In the order in which they started.
        self._loading = 0  # Tokens that the next step takes from the offload tier.
        self._attended = 0.0  # Pairs of tokens that the next step's prefill has to compare.
        self._prefilling: deque[Sequence] = deque()
        self._finishes: list[tuple[int, int, Sequence]] = []  # A heap, by last step.
        self._decoding = self._context = 0  # Decoding sequences, and the sum of their lengths.
        self._steps = 0  # Steps that have decoded.
        self._order = count()
        self._last_tokens: dict[float, int] = {}  # The decoders, by the time of their last token.
        self._timer: Timer | None = None
        self._began = 0.0
        self._planned = 0  # Decoding steps until the timer fires.
        self._aborted: list[Sequence] = []

    @property
    def running(self) -> int:
        return len(self._running)

    def generated(self, sequence: Sequence) -> int:
        if sequence.first_step is None:
            return sequence.resumes_at
        return min(sequence.output_tokens, self._steps - sequence.first_step + 1)

    def submit(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if self._timer is None:
            self._plan()
        else:
            self._interrupt()

    def abort(self, sequence: Sequence) -> None:
        """Drop a sequence when the present step ends."""
        if not sequence.over:
            self._aborted.append(sequence)
            self._interrupt()

    def keep(self, prompt: Prompt) -> None:
        """Pin a finished request's blocks, for another engine to pull."""
        self.cache.pin(prompt, 0)

    def let_go(self, prompt: Prompt) -> None:
        self.cache.unpin(prompt, 0)
        if self._timer is None:
            self._plan()

    def _plan(self) -> None:
        spec, prompt_tokens = self._spec, self._take_prompts(may_start=not self._preempt())
        if not prompt_tokens and not self._decoding:
            self._timer = None
            return
        if prompt_tokens:
            self._planned = int(self._spec.chunked_prefill)
        else:
            room = (self.cache.capacity - self.cache.pinned_tokens) // self._decoding
            steps = min(self._finishes[0][0] - self._steps, max(1, room))
            self._planned = 1 if self._on_step else steps
        seconds = self._decode_seconds(self._planned) or spec.step_seconds * spec.slowdown
        prefill = prompt_tokens * spec.token_seconds + self._loading * spec.offload_token_seconds
        prefill += self._attended * spec.attention_seconds
        seconds, self._loading, self._attended = seconds + prefill * spec.slowdown, 0, 0
        if prompt_tokens:
            self.prefill_seconds += seconds
            self.prefill_tokens += prompt_tokens
        self._began = self._clock.time()
        self._timer = self._clock.call_later(seconds, self._complete)

    def _decode_seconds(self, steps: int) -> float:
        context = self._context + self._decoding * (steps - 1) / 2
        step = self._spec.step_seconds + self._spec.token_seconds * self._decoding
        step += self._spec.context_token_seconds * context
        return steps * step * self._spec.slowdown

    def _interrupt(self) -> None:
        """Stop a series of steps at the end of the one that is under way."""
        if self._timer and self._planned > 1:
            elapsed = self._clock.time() - self._began
            self._planned = bisect_left(range(self._planned), elapsed, 1, key=self._decode_seconds)
            self._timer.cancel()
            remaining = max(0.0, self._decode_seconds(self._planned) - elapsed)
            self._timer = self._clock.call_later(remaining, self._complete)

    def _preempt(self) -> bool:
        """Make room for every answer's next token. Return whether that took a preemption."""
        before, cache = self.preemptions, self.cache
        while cache.pinned_tokens + self._decoding > cache.capacity and self.running > 1:
            self._stop(victim := next(reversed(self._running)))
            victim.resumes_at, victim.preempted = self.generated(victim), True
            victim.first_step = victim.to_prefill = None
            self._finishes = sorted(entry for entry in self._finishes if entry[2] is not victim)
            self.waiting.appendleft(victim)
            self.preemptions += 1
        return self.preemptions > before

    def _take_prompts(self, *, may_start: bool) -> int:
        """Choose the prompt tokens of the next step, and return their number."""
        budget, taken = STEP_TOKENS - self._decoding, 0
        sequence = self._prefilling[0] if self._prefilling else may_start and self._start_next()
        while sequence:
            assert sequence.to_prefill is not None
            if self._spec.chunked_prefill:
                chunk = min(sequence.to_prefill, budget - taken)
            elif taken and taken + sequence.to_prefill > budget:
                break
            else:
                chunk = sequence.to_prefill
            done = sequence.prompt.tokens + sequence.resumes_at - sequence.to_prefill
            self._attended += chunk * (done + chunk / 2)
            sequence.to_prefill -= chunk
            taken += chunk
            sequence = may_start and taken < budget and self._start_next()
        return taken

    def _start_next(self) -> Sequence | None:
        if not self.waiting or self.running >= MAX_SEQUENCES:
            return None
        sequence = self.waiting[0]
        prompt = sequence.prompt
        # Room for the other answers' next tokens too, or it would be preempted at once.
        output = sequence.resumes_at + self.running + 1
        if self.cache.pinned_tokens and not self.cache.has_room(prompt, output):
            return None
        hits = self.cache.pin(prompt, sequence.resumes_at + 1)
        found = max(hits, self.cache.offload(prompt))
        self._loading += found - hits
        cached = min(found, prompt.tokens - 1)  # The last one is always computed.
        sequence.to_prefill = prompt.tokens + sequence.resumes_at - cached
        if not sequence.preempted:  # As in vLLM's counters.
            sequence.cached_tokens = cached
            self.prompt_tokens += prompt.tokens
            self.cached_tokens += cached
            self.offloaded_tokens += found - hits
            if sequence.is_pulled:
                self.pulled_tokens += sequence.to_prefill - 1
                sequence.to_prefill = 1
        self._running[sequence] = None
        self._prefilling.append(self.waiting.popleft())
        return sequence

    def _complete(self) -> None:
        steps, self._planned = self._planned, 0
        if steps:
            self._count_gaps(steps)
        self._steps += steps
        self._context += steps * self._decoding
        self.cache.grow(steps * self._decoding)
        self.generated_tokens += steps * self._decoding
        while self._aborted:
            self._drop(self._aborted.pop())
        while self._prefilling and not self._prefilling[0].to_prefill:
            self._start_decoding(self._prefilling.popleft())
        finishes = self._finishes
        while finishes and (finishes[0][0] <= self._steps or finishes[0][2].over):
            if not (sequence := heapq.heappop(finishes)[2]).over:
                self._drop(sequence)
                sequence.on_finish()
        if fresh := max(0, self._decoding - sum(self._last_tokens.values())):
            self._last_tokens[self._clock.time()] = fresh
        if self._on_step:
            self._on_step()
        self._plan()

    def _count_gaps(self, steps: int) -> None:
        step = (self._clock.time() - self._began) / steps
        for since, sequences in self._last_tokens.items():
            gap = self._began + step - since
            self.token_gaps[round(gap * GAP_TICKS_PER_SECOND)] += sequences
        self.token_gaps[round(step * GAP_TICKS_PER_SECOND)] += (steps - 1) * self._decoding
        self._last_tokens.clear()

    def _start_decoding(self, sequence: Sequence) -> None:
        sequence.first_step = self._steps - sequence.resumes_at
        self._decoding += 1
        self._context += sequence.prompt.tokens + sequence.resumes_at + 1
        self.generated_tokens += 1
        last_step = sequence.first_step + sequence.output_tokens - 1
        heapq.heappush(self._finishes, (last_step, next(self._order), sequence))
        if not sequence.resumes_at:
            sequence.on_first_token()

    def _drop(self, sequence: Sequence) -> None:
        if sequence.over:
            return
        sequence.over = True
        if sequence in self._running:
            self._stop(sequence)
        else:
            self.waiting.remove(sequence)

    def _stop(self, sequence: Sequence) -> None:
        del self._running[sequence]
        generated = self.generated(sequence)
        if sequence.first_step is None:
            self._prefilling.remove(sequence)
            self.cache.unpin(sequence.prompt, generated + 1)
        else:
            self._decoding -= 1
            self._context -= sequence.prompt.tokens + generated
            self.cache.unpin(sequence.prompt, generated)

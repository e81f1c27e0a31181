"""The default strategy: the ring and the bound nominate, a score chooses."""

import random
from itertools import islice

from lbproxy.routing.backend import Backend
from lbproxy.routing.candidates import Candidates, Choice
from lbproxy.routing.prompt import Prompt

COMMON_HEAT = 16
RING_NOMINEES = 16
COMMON_NOMINEES = 4
OWNER_DISCOUNT = 0.25
MOVE_COST = 4
COMMON_COST = 0.25


class Adaptive:
    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        if not prompt.blocks and prompt.affinity is None:
            return Choice(candidates.least_loaded(), "load")
        scores, owner, common = _score(prompt, candidates)
        best = min(scores, key=scores.__getitem__)
        if candidates.cached_tokens(best) > common:
            return Choice(best, "cache")
        return Choice(best, "ring" if best is owner else "load")


class WeightedRandom:
    def __init__(self) -> None:
        self._random = random.Random(0)

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        if prompt.blocks:
            scores = _score(prompt, candidates)[0]
        else:
            scores = {b: (b.load + 1) / b.weight for b in candidates.backends}
        odds = [1 / score for score in scores.values()]
        return Choice(self._random.choices(list(scores), odds)[0], "random")


def _score(prompt: Prompt, candidates: Candidates) -> tuple[dict[Backend, float], Backend, int]:
    """Return the nominees' scores in ring order, the owner, and the count of common tokens."""
    index, match = candidates.index, candidates.match
    common_blocks = common = known = 0
    nominees: list[Backend] = []
    common_run = None
    for run, blocks, tokens in match.path:
        if index.heat(run) < COMMON_HEAT:
            break
        common_run, common_blocks, common = run, blocks, tokens
    if match.path:
        last_run, _, known = match.path[-1]
        if known > common:
            nominees += index.holders(last_run, 1)
    if common_run:
        nominees += index.holders(common_run, COMMON_NOMINEES)
    key = prompt.affinity
    if key is None:
        key = prompt.blocks[min(common_blocks, len(prompt.blocks) - 1)]
    ring = list(islice(candidates.on_ring(key), RING_NOMINEES))
    nominees = [b for b in nominees if b in candidates.backends and candidates.within_bound(b)]
    unseen, owner, scores = max(1, prompt.tokens - known), ring[0], {}
    for backend in ring + nominees:
        cached = match.cached_on(backend)
        work = unseen * (OWNER_DISCOUNT if backend is owner else 1)
        work += (known - max(cached, common)) * MOVE_COST
        work += max(0, common - cached) * COMMON_COST
        scores[backend] = (backend.backlog + work) * (backend.load + 1) / backend.weight
    if candidates.scores is not None:
        candidates.scores.update(scores)
    return scores, owner, common

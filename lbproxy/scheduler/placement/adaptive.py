"""The default strategy: scores a few likely backends by cached tokens and load.

docs/placement.md explains the score. Its terms are in tokens, so they suit any hardware.
`benchmarks/terms.py` shows which simulated workload suffers without each constant below.
"""

import random
from collections.abc import Iterator
from itertools import islice
from math import sqrt
from operator import attrgetter

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement.candidates import Candidates, Choice
from lbproxy.scheduler.placement.index import Node
from lbproxy.scheduler.prompt import Prompt

COMMON_HEAT = 10  # A prefix that is used this often is worth a copy on more backends.
# Only so many backends are scored, so that a choice costs the same in a fleet of any size.
RING_NOMINEES = 12
CACHE_NOMINEES = 4
COPIES_SEARCHED = 64

MOVE_COST = 10  # Per token prefilled again: it also delays others, and evicts their prefixes.
COPY_COST = 2.5  # Per token of a common prefix, over the root of its heat: later requests use it.
LEAVING_COST = 4096  # For taking a conversation or session off its backend, however short it is.
BACKLOG_COST = 2.5  # Per token ahead: the request waits for it, then delays whoever comes next.
CROWD_COST = 50  # Per open request. Without it, short prompts would all follow a cached prefix.
EMPTY_CROWD = 0.3  # Without it, every idle backend would score 0, whatever it has cached.
CROWD_EXPONENT = 0.4  # Of the open requests, each of which lengthens every step.
HOME_DISCOUNT = 0.75  # For the ring's choice, so that replicas that share nothing still agree.
# For a conversation's last backend after a presumed eviction: the cache may be larger than known.
FORMER_HOME_SHARE = 0.25


class Adaptive:
    """Takes the backend with the lowest score."""

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        if not prompt.blocks and prompt.affinity is None:
            return Choice(candidates.least_loaded(), "load")
        scores, cached, common = _score(prompt, candidates)
        best = min(scores, key=scores.__getitem__)
        if (tokens := cached[best]) and tokens > min(common, *cached.values()):
            return Choice(best, "cache")
        return Choice(best, "ring" if best is candidates.first else "load")


class WeightedRandom:
    """Draws a backend, with odds inverse to its adaptive score."""

    def __init__(self) -> None:
        self._random = random.Random(0)

    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        if prompt.blocks:
            scores = _score(prompt, candidates)[0]
        else:
            scores = {backend: backend.load + 1.0 for backend in candidates.backends}
        odds = [backend.weight / score for backend, score in scores.items()]
        return Choice(self._random.choices(list(scores), odds)[0], "random")


def _score(
    prompt: Prompt, candidates: Candidates
) -> tuple[dict[Backend, float], dict[Backend, int], int]:
    """Return the nominees' scores and cached tokens, in ring order, and the common tokens."""
    cached, common, heat = _nominate(prompt, candidates)
    match, first_tokens, group = candidates.match, candidates.first_tokens, candidates.group
    owner, known = next(iter(cached)), max(common, *cached.values())
    unseen, mean_weight = max(1, prompt.tokens - known), group.weight / len(group.members)
    continues = match.continues and common < known == match.tokens
    hinted, copy_cost = prompt.affinity is not None, COPY_COST / sqrt(heat)
    discount = 1 - HOME_DISCOUNT * (1 if hinted else first_tokens.unseen_hits)
    scores = {}
    # Where a conversation went last stays the best guess long after it may have been evicted.
    outlived = match.tokens > max(known, prompt.tokens // 2)
    former_home = candidates.index.last_backend(match.path[-1][0]) if outlived else None
    for backend, tokens in cached.items():
        if tokens < common:
            work = unseen + (known - common) * MOVE_COST + (common - tokens) * copy_cost
        else:
            work = unseen + (known - tokens) * MOVE_COST
        at_home = tokens == known if continues else backend is owner
        if not at_home and (continues or hinted):
            work += LEAVING_COST
        smallness = mean_weight / backend.weight
        crowd = backend.load * smallness
        score = work + BACKLOG_COST * backend.backlog * smallness + CROWD_COST * crowd
        score *= (crowd + EMPTY_CROWD) ** CROWD_EXPONENT
        if backend.prefill.lags:
            score *= first_tokens.slowness(backend) ** 2
        if backend is former_home:
            score *= FORMER_HOME_SHARE
        elif not former_home and (at_home or backend is owner):
            score *= discount
        scores[backend] = score
    if candidates.scores is not None:
        candidates.scores.update(scores)
    return scores, cached, common


def _nominate(prompt: Prompt, candidates: Candidates) -> tuple[dict[Backend, int], int, float]:
    """Return the nominees' cached tokens, owner first, and the common prefix's tokens and heat."""
    index, match = candidates.index, candidates.match
    hot = common_blocks = common = 0
    common_heat = 1.0
    for node, blocks, tokens in match.path:
        if (heat := index.heat(node)) < COMMON_HEAT:
            break
        hot, common_blocks, common, common_heat = hot + 1, blocks, tokens, heat
    key = prompt.affinity
    if key is None:
        key = prompt.blocks[min(common_blocks, len(prompt.blocks) - 1)]
    nominees = [*islice(candidates.on_ring(key), RING_NOMINEES)]
    if not match.path:
        return dict.fromkeys(nominees, 0), 0, common_heat
    if len(nominees) == RING_NOMINEES:  # Otherwise every backend within the bound is among them.
        deepest = len(match.path) - 1
        for depth in sorted({deepest, max(0, deepest - 1), max(0, hot - 1)}):
            nominees += _best_with_copy(match.path[depth][0], candidates)
        last = index.last_backend(match.path[-1][0])
        if last and last in candidates.backends and candidates.within_bound(last):
            nominees.append(last)
    return {backend: match.cached_on(backend) for backend in nominees}, common, common_heat


def _best_with_copy(node: Node, candidates: Candidates) -> Iterator[Backend]:
    """The least loaded of the backends that were sent the node most recently."""
    found, good = [], 0
    mean_load = candidates.group.load / len(candidates.group.members)
    for backend in candidates.index.backends_with(node, COPIES_SEARCHED):
        if backend in candidates.backends:
            found.append(backend)
            if (good := good + (backend.load <= mean_load)) == CACHE_NOMINEES:
                break
    found.sort(key=attrgetter("load"))
    return filter(candidates.within_bound, found[:CACHE_NOMINEES])

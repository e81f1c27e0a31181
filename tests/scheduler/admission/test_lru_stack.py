from random import Random

import pytest

from lbproxy.scheduler.admission.lru_stack import GRAINS, LruStack

CACHE = 100_000


@pytest.mark.parametrize("seed", range(3))
def test_depths_are_close_to_those_of_a_plain_list(seed):
    random, lru, stack = Random(seed), LruStack(), []
    for _ in range(3000):
        if len(stack) > 50 and random.random() < 0.9:
            place = random.randrange(1, 50)
            stamp, tokens = stack.pop(-place)
            depth = sum(size for _, size in stack[len(stack) - place + 1 :])
            assert lru.depth(stamp, tokens) == pytest.approx(depth, abs=2 * CACHE / GRAINS)
            lru.take(stamp, tokens)
        tokens = random.randint(1, 5000)
        stack.append((lru.put(tokens, CACHE), tokens))

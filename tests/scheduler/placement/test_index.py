import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement import index as index_module
from lbproxy.scheduler.placement.index import Index
from lbproxy.tools.simulate.scenarios import EMPTY
from lbproxy.tools.simulate.workload import extend


def make_index(count, cache_tokens=10**9):
    index, backends = Index(), [Backend(str(number)) for number in range(count)]
    for backend in backends:
        backend.cache.resize(cache_tokens)
    index.resize(backends)
    return index, backends


def record(index, prompt, backend):
    match = index.match(prompt)
    index.record(prompt, match, backend, prompt.tokens - match.cached_on(backend))


def prompt_of(*messages):
    prompt = EMPTY
    for name in messages:
        prompt = extend(prompt, name, 300)
    return prompt


PLACEMENTS = st.tuples(
    st.lists(st.sampled_from("ab"), max_size=5), st.integers(0, 2), st.booleans()
)


@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(PLACEMENTS, max_size=30))
def test_it_predicts_what_a_set_of_blocks_for_each_backend_would(placements):
    index, backends = make_index(3)
    waiting = {backend: set() for backend in backends}
    for messages, number, restarts in placements:
        prompt, chosen = prompt_of(*messages), backends[number]
        if restarts and len(messages) == 1:
            index.forget(chosen)
            waiting[chosen].clear()
        for backend in backends:
            pairs = zip(prompt.blocks, prompt.block_ends, strict=True)
            expected = max((end for block, end in pairs if block in waiting[backend]), default=0)
            assert index.match(prompt).cached_on(backend) == expected
        record(index, prompt, chosen)
        waiting[chosen].update(prompt.blocks)


def test_a_prefix_expires_with_the_traffic_of_its_own_backend():
    index, (busy, quiet, *_) = make_index(8, cache_tokens=3000)
    for backend in (busy, quiet):
        record(index, prompt_of("old"), backend)
    for number in range(15):
        record(index, prompt_of(number), busy)
    match = index.match(prompt_of("old"))
    assert (match.cached_on(busy), match.cached_on(quiet)) == (0, 300)
    assert list(index.backends_with(match.path[0][0], 8)) == [quiet]


def test_a_conversation_is_one_node_however_many_turns_it_has():
    index, (backend,) = make_index(1)
    for turns in range(1, 30):
        record(index, prompt_of(*range(turns)), backend)
    assert len(index) == 1


def test_forks_make_heat_and_repeats_do_not():
    index, (backend,) = make_index(1)
    for number in range(10):
        record(index, prompt_of("repeated"), backend)
        record(index, prompt_of("forked", number), backend)
    repeated, forked = (index.match(prompt_of(name)).path[0][0] for name in ("repeated", "forked"))
    assert index.heat(repeated) <= 1
    assert index.heat(forked) > 7


def test_restarts_leave_nothing_behind_in_a_prefix_that_is_always_in_use():
    index, (backend, _) = make_index(2)
    for number in range(100):
        index.forget(backend)
        record(index, prompt_of("system", number), backend)
    assert len(index.match(prompt_of("system")).path[0][0].copies) <= 2


def memory_after_each_batch(index, backends):
    sizes = []
    tracemalloc.start()
    for batch in range(3):
        for number in range(3000):
            record(index, prompt_of((batch, number)), backends[number % len(backends)])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return sizes


@pytest.mark.parametrize(
    ("limit", "size"), [("MAX_BYTES", 500_000), ("BYTES_PER_BACKEND", 125_000)]
)
def test_memory_levels_off_however_large_the_caches_are(monkeypatch, limit, size):
    monkeypatch.setattr(index_module, limit, size)
    assert max(memory_after_each_batch(*make_index(4))) < 650_000

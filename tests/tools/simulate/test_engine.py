from random import Random

import pytest

from lbproxy.tools.simulate.clock import VirtualClock
from lbproxy.tools.simulate.engine import Engine, EngineSpec, Sequence
from lbproxy.tools.simulate.scenarios import EMPTY
from lbproxy.tools.simulate.workload import extend


class Timed(Sequence):
    def __init__(self, clock, prompt, output_tokens):
        super().__init__(prompt, output_tokens)
        self.clock, self.first_token, self.finished = clock, None, None

    def on_first_token(self):
        self.first_token = self.clock.time()

    def on_finish(self):
        self.finished = self.clock.time()


class Server:
    def __init__(self, on_step=None, **spec):
        self.clock = VirtualClock()
        self.engine = Engine(self.clock, EngineSpec(**spec), on_step)

    def submit(self, name, tokens, output_tokens=1):
        sequence = Timed(self.clock, extend(EMPTY, name, tokens), output_tokens)
        self.engine.submit(sequence)
        return sequence

    def cached_tokens(self, name, tokens):
        sequence = self.submit(name, tokens)
        self.clock.run()
        return sequence.cached_tokens


def test_a_prompt_costs_its_uncached_tokens():
    server = Server()
    cold = server.submit("a", 2000)
    server.clock.run()
    warm = server.submit("a", 2000)
    server.clock.run()
    assert cold.first_token == pytest.approx(
        EngineSpec.step_seconds + 2000 * EngineSpec.token_seconds
    )
    assert warm.first_token - cold.finished == pytest.approx(
        EngineSpec.step_seconds + EngineSpec.token_seconds
    )


def test_a_token_costs_more_the_deeper_it_lies_however_the_prompt_is_chunked():
    server = Server(attention_seconds=1e-9, step_seconds=0, token_seconds=0)
    head = server.submit("a", 10_240)
    server.clock.run()
    whole = server.submit("a", 30_720)
    server.clock.run()
    assert head.first_token == pytest.approx(10_240**2 / 2 * 1e-9)
    assert whole.first_token == pytest.approx(30_720**2 / 2 * 1e-9)


def test_the_cache_evicts_the_least_recently_used_tail_first():
    server = Server(cache_tokens=2600)
    for name in ("old", "recent", "old", "new"):
        server.cached_tokens(name, 1024)
    assert server.cached_tokens("old", 1024) == 1023
    assert server.cached_tokens("recent", 1024) == 512


def test_a_request_waits_while_the_cache_is_full_of_running_ones():
    server = Server(cache_tokens=3000)
    first, second = server.submit("a", 2000, 50), server.submit("b", 2000, 50)
    server.clock.run()
    assert second.first_token > first.finished


@pytest.mark.parametrize(("chunked", "longest_gap"), [(True, 0.27), (False, 1.29)])
def test_a_long_prompt_stalls_decoding_for_a_chunk_or_for_the_whole_of_it(chunked, longest_gap):
    server = Server(chunked_prefill=chunked)
    server.submit("decoding", 100, 200)
    server.clock.run(until=0.1)
    server.submit("long", 40_000)
    server.clock.run()
    assert max(server.engine.token_gaps) / 10_000 == pytest.approx(longest_gap, abs=0.01)
    assert server.engine.token_gaps.total() == 199


@pytest.mark.parametrize("chunked", [True, False])
def test_taking_many_steps_at_a_time_changes_no_time(chunked):
    def times(on_step):
        server, random, sequences = Server(on_step, chunked_prefill=chunked), Random(1), []
        for _ in range(60):
            server.clock.run(until=server.clock.time() + random.expovariate(5))
            name, output_tokens = random.randrange(20), random.randint(1, 200)
            sequences.append(server.submit(name, 600 * name + 10, output_tokens))
        server.clock.run()
        assert server.engine.generated_tokens == sum(s.output_tokens for s in sequences)
        return [time for s in sequences for time in (s.first_token, s.finished)]

    assert times(on_step=None) == pytest.approx(times(on_step=lambda: None))


def test_an_abort_frees_a_sequence_at_any_stage():
    server = Server()
    decoding = server.submit("decoding", 100, 5000)
    server.clock.run(until=1)
    prefilling, waiting = server.submit("prefilling", 50_000), server.submit("waiting", 100)
    server.clock.run(until=1.1)
    for sequence in (decoding, prefilling, waiting):
        server.engine.abort(sequence)
    server.clock.run()
    assert server.clock.time() < 1.5
    assert [sequence.finished for sequence in (decoding, prefilling, waiting)] == [None] * 3
    assert (server.engine.running, server.engine.cache.pinned_tokens) == (0, 0)


def test_answers_that_outgrow_the_cache_preempt_the_newest_which_is_computed_again():
    server = Server(cache_tokens=3000)
    first, second = server.submit("a", 1000, 900), server.submit("b", 1000, 900)
    server.clock.run()
    engine = server.engine
    assert (engine.preemptions, engine.generated_tokens, engine.cache.pinned_tokens) == (1, 1800, 0)
    assert second.first_token < first.finished < second.finished


@pytest.mark.parametrize(("offload_tokens", "cached"), [(0, 0), (2500, 256), (4000, 1023)])
def test_an_offload_tier_keeps_what_the_cache_has_lost(offload_tokens, cached):
    server = Server(cache_tokens=1100, offload_tokens=offload_tokens)
    for name in "abc":
        server.cached_tokens(name, 1024)
    assert server.cached_tokens("a", 1024) == cached

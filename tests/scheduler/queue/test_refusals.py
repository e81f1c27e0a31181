"""Which waits can end in a refusal, and what its `Retry-After` says."""

from math import inf

from lbproxy.scheduler.backend import Standing
from tests.scheduler.harness import Harness, ask


def tries_until(harness, seconds):
    """The `Retry-After` of each try of a client that follows them."""
    end, told = harness.clock.time() + seconds, []
    while harness.clock.time() < end:
        told.append(harness.send(ask("again")).retry_after)
        harness.wait(told[-1])
    return told


def test_a_client_that_follows_retry_after_outlasts_a_minutes_outage_in_six_tries():
    harness = Harness(1)
    harness.wait(1000)
    harness.change(harness.backends[0], standing=Standing.OUT)
    assert tries_until(harness, 60) == [5, 8, 12, 18, 27]
    assert max(tries_until(harness, 600)) == 60


def test_an_outage_counts_from_the_loss_of_the_last_backend_and_the_next_starts_anew():
    harness = Harness(2)
    for backend in harness.backends:
        harness.change(backend, standing=Standing.OUT)
        harness.wait(20)
    assert harness.send(ask("one")).retry_after == 15
    harness.change(backend, standing=Standing.FIT)
    harness.wait(100)
    harness.scheduler.remove(harness.backends)
    assert harness.send(ask("two")).retry_after == 5


def test_a_full_queue_and_a_timeout_say_how_long_requests_have_waited():
    harness = Harness(1, max_backend_inflight=1, max_queue=1, queue_timeout=30)
    harness.open(ask("running"))
    waiting = harness.send(ask("waiting"))
    harness.wait(12)
    assert harness.send(ask("refused")).retry_after == 12
    harness.wait(18)
    assert (waiting.refusal, waiting.retry_after) == ((503, "queue_timeout"), 30)


def test_a_wait_may_be_refused_except_during_a_pause():
    harness = Harness(1, max_backend_inflight=1, no_backend_wait=100)
    [backend], running = harness.backends, harness.open(ask("running"))
    waiter = harness.send(ask("waiting")).waiter
    assert waiter.may_be_refused
    harness.change(backend, standing=Standing.OUT, paused_until=inf)
    assert not waiter.may_be_refused
    harness.change(backend, paused_until=harness.clock.time())
    assert waiter.may_be_refused
    harness.change(backend, standing=Standing.FIT)
    running.release()
    assert not waiter.may_be_refused

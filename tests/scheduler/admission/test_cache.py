"""What starts admission on a backend whose queue waits in the proxy."""

import pytest

from lbproxy.scheduler.admission.cache import Cache, Reading

SIZE = 10_000


def after_reading(working_set, expected_hits, reading, *, queued):
    """The backend has had 5,000 prompt tokens in 20 s, and prefills 1,000 a second."""
    cache = Cache()
    cache.resize(SIZE)
    cache.read(Reading(0, 0, 0, 0), 0, 0.001, 1, False)
    cache.working_set, cache.sample.returning = working_set, 1
    cache.sample.add_tiny(5000, expected_hits)
    cache.read(reading, 20, 0.001, 1, queued)
    return cache


@pytest.mark.parametrize("queued", [False, True])
def test_moderate_waste_counts_only_while_requests_wait_here_or_there(queued):
    cache = after_reading(2 * SIZE, 5000, Reading(5000, 0, 4, 0), queued=queued)
    assert cache.overflows is queued


@pytest.mark.parametrize(
    ("working_set", "offloaded", "size"),
    [(5, 100, 3.5), (9, 100, 4), (3, 100, None), (5, 0, None)],
)
def test_far_past_a_tier_of_unknown_size_it_does_not_wait_for_misses(working_set, offloaded, size):
    reading = Reading(5000, 100, 4, 0, offloaded)
    cache = after_reading(working_set * SIZE, 100, reading, queued=True)
    assert (cache.overflows, cache.tokens) == (size is not None, (size or 1) * SIZE)

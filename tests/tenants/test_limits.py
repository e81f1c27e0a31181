import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lbproxy.errors import ProxyError
from lbproxy.tenants.charge import Charge
from lbproxy.tenants.limits import Limits, Rates


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def limited(**rates):
    limits = Limits(clock := Clock())
    limits.configure(rates)
    return limits, clock


def allowed(limits, tenant, tokens=1, most=1000):
    count = 0
    with contextlib.suppress(ProxyError):
        while count < most:
            limits.begin(Charge(tenant, tokens))
            count += 1
    return count


def test_what_remains_is_right_when_the_clock_ticks_during_a_charge():
    limits = Limits(itertools.count(step=0.001).__next__)
    limits.configure({"a": Rates(requests=5)})
    remaining = [limits.begin(Charge("a", 1))["x-ratelimit-remaining-requests"] for _ in range(5)]
    assert remaining == [*"43210"]


def test_a_minutes_allowance_may_be_spent_at_once_and_refills_evenly():
    limits, clock = limited(a=Rates(requests=120), b=Rates())
    assert (allowed(limits, "a"), allowed(limits, "b")) == (120, 1000)
    clock.now += 5
    assert allowed(limits, "a") == 10
    clock.now += 3600
    assert allowed(limits, "a") == 120


def test_the_headers_are_spelt_as_openai_spells_them():
    limits, _ = limited(a=Rates(600, 1000))
    assert limits.begin(Charge("a", 250)) == {
        "x-ratelimit-limit-requests": "600",
        "x-ratelimit-remaining-requests": "599",
        "x-ratelimit-reset-requests": "100ms",
        "x-ratelimit-limit-tokens": "1000",
        "x-ratelimit-remaining-tokens": "750",
        "x-ratelimit-reset-tokens": "15s",
    }
    limits.charge("a", 0, 1275)
    with pytest.raises(ProxyError, match="1000 tokens a minute") as refusal:
        limits.begin(Charge("a", 100))
    headers = refusal.value.headers
    assert (headers["Retry-After"], headers["x-ratelimit-reset-tokens"]) == ("38", "1m31.5s")
    assert headers["x-ratelimit-remaining-requests"] == "599"  # A refusal costs nothing.


def test_a_request_above_the_limit_goes_from_a_full_bucket_and_is_paid_off():
    limits, clock = limited(a=Rates(tokens=100))
    assert allowed(limits, "a", 300) == 1
    clock.now += 179
    assert allowed(limits, "a", 300) == 0
    clock.now += 1
    assert allowed(limits, "a", 300) == 1


def test_made_up_tenants_share_one_allowance():
    limits, _ = limited(default=Rates(requests=3))
    assert [allowed(limits, name, most=1) for name in "abcd"] == [1, 1, 1, 0]


def test_a_new_limit_keeps_what_was_spent():
    limits, clock = limited(a=Rates(requests=10))
    allowed(limits, "a")
    for limit, room in ((10, 0), (25, 15), (1, 0)):
        limits.configure({"a": Rates(requests=limit)})
        assert allowed(limits, "a") == room
    clock.now += 60
    assert allowed(limits, "a") == 1


def test_open_requests_are_limited_with_those_of_other_replicas_and_across_a_reload():
    limits, _ = limited(default=Rates(requests=10, open_requests=3))
    limits.open_elsewhere["peer"] = {"default": 1}
    limits.begin(first := Charge("a"))
    assert (allowed(limits, "b"), limits.open_here()) == (1, {"default": 2})
    with pytest.raises(ProxyError, match="3 open requests") as refusal:
        limits.begin(Charge("b"))
    assert refusal.value.headers["x-ratelimit-remaining-requests"] == "8"
    limits.configure({"default": Rates(open_requests=3), "a": Rates()})
    limits.settle(first, 0)
    assert allowed(limits, "b") == 1


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 20), st.integers(0, 600), st.floats(0, 1)), max_size=60))
def test_no_more_than_the_rate_is_spent_and_retry_after_is_enough(steps):
    limits, clock = limited(a=Rates(5, 600))
    requests = tokens = 0
    for pause, estimate, share_used in steps:
        clock.now += pause
        try:
            limits.begin(Charge("a", estimate))
        except ProxyError as refusal:
            clock.now += int(refusal.headers["Retry-After"]) + 1e-6
            limits.begin(Charge("a", estimate))
        limits.charge("a", 0, (used := int(estimate * share_used)) - estimate)
        requests, tokens, minutes = requests + 1, tokens + used, 1 + clock.now / 60 + 1e-9
        assert requests <= 5 * minutes and tokens <= 600 * minutes

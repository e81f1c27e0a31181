from collections import Counter
from random import Random

import pytest

from lbproxy.scheduler.backend import Backend, Standing
from lbproxy.scheduler.placement.strategies import STRATEGIES
from tests.scheduler.harness import Harness, ask, chat, text

FULL, TIMED_OUT, NO_BACKEND = (429, "queue_full"), (503, "queue_timeout"), (503, "no_backend")


def blocked(**values):
    """One backend whose only slot is taken."""
    harness = Harness(1, max_backend_inflight=1, **values)
    return harness, harness.open(ask("blocker"))


def order_of_service(blocker, sent):
    served, waiting = [], [request for request in sent if request.waiting]
    blocker.release()
    while waiting:
        (request,) = (request for request in waiting if request.reservation)
        waiting.remove(request)
        served.append(request)
        request.reservation.release()
    return served


def test_lower_priority_goes_first_then_first_come():
    harness, blocker = blocked()
    sent = [harness.send(ask(n, priority=priority)) for n, priority in enumerate([5, 0, -1, 0])]
    assert [sent.index(request) for request in order_of_service(blocker, sent)] == [2, 1, 3, 0]


def test_shortest_first_counts_uncached_tokens_and_ages():
    harness = Harness(1, max_backend_inflight=1, queue_order="shortest-first")
    blocker = harness.open(ask("cached", 9000))
    long, short = harness.send(ask("long", 5000)), harness.send(ask("short", 500))
    cached = harness.send(ask("cached", 9000))
    harness.wait(10)
    late = harness.send(ask("late", 10))
    assert order_of_service(blocker, [long, short, cached, late]) == [cached, short, long, late]


def test_tenants_share_by_tokens_and_weight():
    harness, blocker = blocked(tenant_weights={"heavy": 3})
    sizes = {"long": 1900, "short": 400, "heavy": 400}
    sent = [
        harness.send(ask((tenant, number), tokens, tenant=tenant, max_tokens=100))
        for tenant, tokens in sizes.items()
        for number in range(80)
    ]
    served = Counter(request.prompt.tenant for request in order_of_service(blocker, sent)[:85])
    assert served == {"long": 5, "short": 20, "heavy": 60}


def test_sending_one_request_at_a_time_does_not_beat_the_fair_share():
    harness, running = blocked()
    waiting = [harness.send(ask(n, 144, tenant="steady")) for n in range(60)]
    waiting.append(harness.send(ask("first", 3744, tenant="sly")))
    served = Counter()
    for number in range(44):
        running.release()
        (request,) = (request for request in waiting if request.reservation)
        waiting.remove(request)
        running = request.reservation
        served[request.prompt.tenant] += 1
        if request.prompt.tenant == "sly":
            waiting.append(harness.send(ask(("sly", number), 3744, tenant="sly")))
    assert served == {"steady": 40, "sly": 4}


def test_a_full_queue_sheds_the_flood_then_the_worst_priority_and_on_a_tie_the_newcomer():
    harness, _ = blocked(max_queue=4)
    flood = [harness.send(ask(number, tenant="flood")) for number in range(5)]
    assert [request.refusal for request in flood] == [None] * 4 + [FULL]

    modest = [harness.send(ask(number, tenant="modest")) for number in range(3)]
    assert [request.refusal for request in flood[:4]] == [None, None, FULL, FULL]
    assert [request.refusal for request in modest] == [None, None, FULL]

    assert harness.send(ask("idle", tenant="other", priority=1)).refusal == FULL
    assert harness.send(ask("urgent", tenant="flood", priority=-1)).waiting
    assert harness.scheduler.queue.count == 4


def test_the_queue_is_bounded_in_bytes():
    harness, _ = blocked(max_buffer_size="2MB", max_body_size="1MB")
    sent = [harness.send(ask(number, body_bytes=400_000)) for number in range(3)]
    assert [request.refusal for request in sent] == [None, None, FULL]


def test_a_queue_of_zero_refuses_at_once():
    harness, _ = blocked(max_queue=0)
    assert harness.send(ask("next")).refusal == FULL


def test_a_request_times_out_and_a_cancelled_one_is_never_answered():
    harness, blocker = blocked(queue_timeout=5)
    stays, leaves = harness.send(ask("stays", tenant="a")), harness.send(ask("leaves"))
    harness.scheduler.cancel(leaves.waiter)
    assert harness.scheduler.queue.depths() == [(None, "a", 1)]
    harness.wait(4.9)
    assert stays.waiting
    harness.wait(0.2)
    blocker.release()
    assert (stays.refusal, leaves.waiting, harness.loads) == (TIMED_OUT, True, [0])


def test_a_busy_model_does_not_block_another_even_with_the_queue_full():
    harness = Harness(2, max_backend_inflight=1, max_queue=3)
    for backend, model in zip(harness.backends, "ab", strict=True):
        harness.change(backend, models={model})
    for number in range(6):
        harness.send(ask(number, model="a"))
        with harness.send(ask(number, model="b")).reservation as reservation:
            assert reservation.backend is harness.backends[1]


@pytest.mark.parametrize("it_frees_in_time", [True, False])
def test_a_waiting_request_waits_a_while_for_the_backend_with_its_prefix(it_frees_in_time):
    harness = Harness(2, max_backend_inflight=1)
    holder = harness.send(ask("document", 20_000)).reservation
    follower = harness.send(chat(text("document", 20_000), "Yes?", "Go on."))
    assert follower.waiting
    with harness.send(ask("unrelated")).reservation as passing:
        assert passing.backend is not holder.backend
    if it_frees_in_time:
        holder.release()
    harness.wait(2)
    assert (follower.reservation.backend is holder.backend) == it_frees_in_time


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_budget_counts_uncached_tokens_until_the_first_token(strategy):
    harness, system = Harness(1, strategy=strategy, prefill_budget=1000), text("system", 600)
    harness.serve(ask("warm", system=system))
    sent = [harness.send(ask(number, 200, system=system)) for number in range(7)]
    assert [request.waiting for request in sent] == [False] * 5 + [True] * 2
    sent[0].reservation.first_token()
    assert [request.waiting for request in sent[5:]] == [False, True]


def test_a_prompt_larger_than_the_budget_goes_alone_and_is_not_overtaken():
    harness = Harness(1, prefill_budget=1000)
    first, large, small = (harness.send(ask(n, size)) for n, size in enumerate([100, 5000, 100]))
    assert large.waiting and small.waiting
    first.reservation.first_token()
    assert large.reservation and small.waiting
    large.reservation.first_token()
    assert small.reservation


def test_a_call_that_is_not_streamed_is_pending_for_the_learnt_prefill_time():
    harness = Harness(1, prefill_budget=1000)
    for _ in range(50):
        harness.backends[0].prefill.learn(tokens=500, seconds=1)
    harness.send(ask("silent", 1000, stream=False))
    following = harness.send(ask("next"))
    harness.wait(1.9)
    assert following.waiting
    harness.wait(0.2)
    assert following.reservation and harness.loads == [2]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_prompts_wait_a_share_of_the_last_prefill_and_then_go_together(strategy):
    harness = Harness(1, strategy=strategy, prefill_delay_factor=0.5)
    decoding = harness.send(ask("first")).reservation
    harness.wait(2)
    decoding.first_token()
    batch = [harness.send(ask(number)) for number in range(3)]
    harness.wait(0.9)
    assert all(request.waiting for request in batch)
    harness.wait(0.2)
    assert all(request.reservation for request in batch)
    assert harness.send(ask("too late")).waiting


def test_an_idle_backend_never_waits():
    harness = Harness(1, prefill_delay_factor=10)
    decoding = harness.send(ask("first")).reservation
    harness.wait(2)
    decoding.first_token()
    following = harness.send(ask("next"))
    decoding.release()
    assert following.reservation


@pytest.mark.parametrize("factor", [0, -1])
def test_a_delay_factor_of_zero_or_less_is_off(factor):
    harness = Harness(1, prefill_delay_factor=factor)
    harness.open(ask("decoding"))
    assert all(harness.send(ask(number)).reservation for number in range(3))


def test_with_no_backend_a_request_is_refused_at_once():
    assert Harness(0).send(ask("hello")).refusal == NO_BACKEND


def test_requests_wait_for_a_model_to_scale_from_zero():
    harness = Harness(0, no_backend_wait=100, queue_timeout=5)
    early = harness.send(ask("early", model="m"))
    harness.wait(50)
    late = harness.send(ask("late", model="m"))
    harness.wait(51)
    assert (early.refusal, harness.scheduler.queue.depths()) == (NO_BACKEND, [("m", "default", 1)])
    harness.scheduler.add([Backend("new")])
    assert late.reservation.waited == 51


@pytest.mark.parametrize("wait", [0, 100])
def test_waiting_requests_outlast_the_last_backend_only_if_told_to(wait):
    harness, blocker = blocked(no_backend_wait=wait, queue_timeout=5)
    waiting = harness.send(ask("waiting"))
    harness.change(harness.backends[0], standing=Standing.OUT)
    blocker.release()
    harness.wait(50)
    harness.change(harness.backends[0], standing=Standing.FIT)
    assert (waiting.refusal, bool(waiting.reservation)) == (
        (None, True) if wait else (NO_BACKEND, False)
    )


@pytest.mark.parametrize("spread", [False, True], ids=["on every backend", "each on some"])
def test_a_step_does_not_look_at_every_adapter_that_waits(spread, monkeypatch):
    harness, random = Harness(8, max_backend_inflight=1), Random(1)
    adapters = [f"adapter-{number}" for number in range(600)]
    for backend in harness.backends:
        harness.change(backend, models=set(random.sample(adapters, 400) if spread else adapters))
    sent = [harness.send(ask(name, model=name)) for name in adapters]
    looked_at, match = [], harness.scheduler.index.match
    monkeypatch.setattr(harness.scheduler.index, "match", lambda p: looked_at.append(p) or match(p))
    backend = sent[0].reservation.backend
    oldest = next(r for r in sent if r.waiting and r.prompt.model in backend.models)
    sent[0].reservation.release()
    assert oldest.reservation.backend is backend
    assert len(looked_at) <= 2 * len(harness.backends)

"""A split request, when a server or the client goes away."""

import asyncio
import json
import logging

import pytest

from lbproxy.fleet.health import State
from lbproxy.vllm.pages import parse_metrics
from tests.support.backend import answer, fail, hold, recorded
from tests.support.lab import CHAT, chat, until
from tests.support.pair import APIS, handle_of, long_body
from tests.support.writer import TEXT, Writer, events_of

PREFILL_HEADER = "x-lbproxy-prefill-backend"


def member(proxy, backend):
    return proxy.core.fleet.by_name[backend.url]


async def served_unsplit(response):
    response = await response
    return response.status == 200 and PREFILL_HEADER not in response.headers


@pytest.mark.parametrize("behave", [fail(500), fail(429), lambda request: request.drop()])
async def test_a_failed_leg_goes_to_another_backend_and_then_to_the_decoder(lab, pair, behave):
    proxy = await pair.start(lab, prefillers=3)
    for backend in pair.prefillers:
        backend.behave = behave
    assert await served_unsplit(proxy.post(long_body()))
    assert sum(len(backend.requests) for backend in pair.prefillers) == 2
    await proxy.reaches("splits_total", 1, outcome="prefill_failed")
    for backend in pair.prefillers[1:]:
        backend.behave = pair.prefill
    for number in range(6):
        assert PREFILL_HEADER in (await proxy.post(long_body(mark=number))).headers


async def test_the_decoder_has_the_last_word_on_a_refusal(lab, pair):
    proxy = await pair.start(lab, prefillers=2)
    for backend in (*pair.prefillers, *pair.decoders):
        backend.behave = fail(400)
    for number in range(5):
        assert (await proxy.post(long_body(mark=number))).status == 400
    assert sum(len(backend.requests) for backend in pair.prefillers) == 5
    assert await proxy.metric("backend_up") == 3
    pair.decoders[0].behave = pair.decode
    assert await served_unsplit(proxy.post(long_body()))


@pytest.mark.parametrize("params", [None, {"do_remote_prefill": True}])
async def test_a_connector_without_handles_gets_a_warning_and_a_rest(lab, pair, caplog, params):
    proxy = await pair.start(lab)
    reply = json.loads(recorded("chat.http")) | {"kv_transfer_params": params}
    pair.prefillers[0].behave = lambda request: request.reply(body=reply)
    with caplog.at_level(logging.WARNING):
        for number in range(6):
            assert await served_unsplit(proxy.post(long_body(mark=number)))
    assert caplog.text.count("returned no handle") == 1
    assert len(pair.prefillers[0].requests) == 3
    assert not any(map(handle_of, pair.decoders[0].requests))
    await proxy.reaches("splits_total", 3, outcome="no_handle")


@pytest.mark.parametrize(("api", "stream"), [("chat", False), *((api, True) for api in APIS)])
async def test_a_failed_transfer_is_hidden_and_is_not_the_decoders_fault(lab, pair, api, stream):
    proxy = await pair.start(lab)
    (prefiller,), (decoder,) = pair.prefillers, pair.decoders
    decoder.behave = lambda r: (pair.fail_transfer if pair.receive(r) else pair.generate)(r)
    for number in range(3):
        response = await proxy.post(long_body(api, number, stream=stream), APIS[api])
        assert (response.status, response.headers.get(PREFILL_HEADER)) == (200, None)
        assert b'"error":{' not in response.body.replace(b" ", b"")
    assert [bool(handle_of(request)) for request in decoder.requests] == [True, False] * 3
    await proxy.reaches("splits_total", 3, outcome="transfer_failed")
    assert member(proxy, decoder).health.state is State.UP
    assert member(proxy, prefiller).health.cause == "decoders cannot pull its blocks"


async def test_a_busy_decoder_spends_the_handle(lab, pair):
    proxy = await pair.start(lab, decoders=2)

    def busy_once(request):
        if pair.received:
            return pair.decode(request)
        pair.receive(request)
        return fail(503)(request)

    for decoder in pair.decoders:
        decoder.behave = busy_once
    assert PREFILL_HEADER in (await proxy.post(long_body())).headers
    assert (pair.received, pair.pulled) == ({"h0": 1, "h1": 1}, ["h1"])


async def test_a_handle_that_was_never_sent_goes_to_the_next_decoder(lab, pair):
    proxy = await pair.start(lab, decoders=2, health_interval=60)
    pair.prefillers[0].behave = hold
    response, leg = proxy.begin(long_body()), await lab.arrival()
    booked = next(d for d in pair.decoders if member(proxy, d).backend.inflight)
    booked.stop()
    await until(lambda: not booked.connections)
    pair.prefill(leg)
    assert PREFILL_HEADER in (await response).headers
    assert (pair.pulled, len(pair.prefillers[0].requests)) == (["h0"], 1)


async def test_a_handle_never_takes_a_connection_that_may_have_idled_out(lab, pair):
    proxy, (decoder,) = await pair.start(lab, health_interval=60), pair.decoders
    await proxy.post()
    idle = set(decoder.connections)
    decoder.behave = lambda r: r.drop() if r.transport in idle else pair.decode(r)
    assert PREFILL_HEADER in (await proxy.post(long_body())).headers
    assert (pair.received, pair.pinned) == ({"h0": 1}, {})


async def test_an_old_handle_is_never_used(lab, pair, monkeypatch):
    monkeypatch.setattr("lbproxy.disagg.transfer.MAX_TRANSFER_AGE", -1)
    assert await served_unsplit((await pair.start(lab)).post(long_body()))
    assert not pair.pulled


async def test_a_client_that_leaves_between_the_legs_has_its_blocks_freed(lab, pair, monkeypatch):
    proxy = await pair.start(lab)
    connecting = asyncio.Event()

    async def never(origin):
        connecting.set()
        await asyncio.Future()

    origin = proxy.relay._pool.origin(member(proxy, pair.decoders[0]).endpoint)
    connect = type(origin).connect
    monkeypatch.setattr(type(origin), "connect", lambda o: never(o) if o is origin else connect(o))
    response = proxy.begin(long_body(), headers={"Authorization": "Bearer k"})
    await connecting.wait()
    assert list(pair.pinned) == ["h0"]
    response.cancel()
    await until(lambda: not member(proxy, pair.prefillers[0]).leases)
    assert (pair.freed, pair.pinned) == (["h0"], {})
    notice = pair.decoders[0].requests[0]
    assert (notice.target, notice.header("authorization")) == (CHAT, ["Bearer k"])


async def test_a_client_that_leaves_during_the_prefill_ends_it(lab, pair):
    proxy = await pair.start(lab)
    pair.prefillers[0].behave = hold
    response, leg = proxy.begin(long_body()), await lab.arrival()
    response.cancel()
    await leg.closed.wait()
    await proxy.reaches("splits_total", 1, outcome="abandoned")
    assert (
        await proxy.metric("backend_inflight") == await proxy.metric("backend_pending_tokens") == 0
    )
    assert not pair.decoders[0].requests


async def test_a_tenant_pays_once_and_also_for_a_prefill_that_it_leaves(lab, pair, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text("version = 1\n[tenants.default]\ntokens_per_minute = 6000")
    proxy = await pair.start(lab, tenants_file=tenants)
    await proxy.post(long_body(mark=1))
    usage = json.loads(recorded("chat.http"))["usage"]
    await proxy.reaches("prompt_tokens_total", usage["prompt_tokens"])
    assert await proxy.metric("output_tokens_total") == usage["completion_tokens"]
    pair.prefillers[0].behave = hold
    response = proxy.begin(long_body(words=4500, stream=True))
    await until(lambda: len(pair.prefillers[0].requests) == 2)
    response.cancel()
    await proxy.reaches("splits_total", 1, outcome="abandoned")
    assert (await proxy.post(chat(max_tokens=5000))).status == 429


async def test_a_prefill_backend_that_freezes_during_the_leg_hangs_nobody(lab, pair):
    proxy = await pair.start(lab, stall_timeout=0.6)
    pair.prefillers[0].behave = hold
    assert await served_unsplit(proxy.post(long_body()))
    assert member(proxy, pair.prefillers[0]).health.state is State.STALLED


@pytest.mark.parametrize("stream", [False, True])
async def test_one_that_freezes_after_its_reply_hangs_nobody(lab, pair, stream):
    proxy = await pair.start(lab, stall_timeout=1)
    pair.prefillers[0].behave = lambda r: handle_of(r) and pair.prefill(r)
    pair.decoders[0].behave = lambda r: pair.receive(r) or pair.generate(r)
    assert await served_unsplit(proxy.post(long_body(stream=stream)))
    assert member(proxy, pair.decoders[0]).health.state is State.UP


async def test_a_paused_decoder_does_not_keep_a_handle_until_it_expires(lab, pair, monkeypatch):
    monkeypatch.setattr("lbproxy.disagg.pinned_blocks.ABSENCE_SECONDS", 0.1)
    proxy, (decoder,) = await pair.start(lab, stall_timeout=4, admin_key="k"), pair.decoders
    decoder.behave = hold
    responses = [proxy.begin(body) for body in (chat(), long_body())]
    await until(lambda: len(decoder.requests) == 2)
    plain, split = sorted(decoder.requests, key=lambda request: bool(handle_of(request)))
    decoder.behave = pair.prefillers[0].behave = answer
    await proxy.post(b"", "/admin/fleet/pause?mode=keep&clear_cache=0", headers={"x-api-key": "k"})
    await split.closed.wait()
    await proxy.post(b"", "/admin/fleet/resume", headers={"x-api-key": "k"})
    assert not plain.closed.is_set()
    plain.reply()
    assert [await served_unsplit(response) for response in responses] == [True, True]


async def test_no_handle_outlasts_a_pause_in_which_the_weights_may_change(lab, pair):
    proxy = await pair.start(lab, admin_key="k")
    (prefiller,), (decoder,) = pair.prefillers, pair.decoders
    prefiller.behave = hold
    response, leg = proxy.begin(long_body()), await lab.arrival()
    prefiller.behave = decoder.behave = answer
    await proxy.post(b"", "/admin/fleet/pause?mode=wait", headers={"x-api-key": "k"})
    pair.prefill(leg)
    assert await served_unsplit(response)
    await proxy.reaches("splits_total", 1, outcome="unavailable")


async def test_a_decoder_pulls_no_blocks_from_before_its_cache_was_cleared(lab, pair, monkeypatch):
    monkeypatch.setattr("lbproxy.disagg.pinned_blocks.ABSENCE_SECONDS", 600)
    proxy, (decoder,) = await pair.start(lab, admin_key="k"), pair.decoders
    decoder.behave = hold
    response = proxy.begin(long_body())
    (split,) = await until(lambda: decoder.requests)
    decoder.behave = pair.prefillers[0].behave = answer
    await proxy.post(b"", "/admin/fleet/pause?mode=keep", headers={"x-api-key": "k"})
    await until(split.closed.is_set)
    await proxy.post(b"", "/admin/fleet/resume", headers={"x-api-key": "k"})
    assert await served_unsplit(response)


async def test_a_handle_that_has_waited_out_a_pause_is_not_sent(lab, pair):
    proxy = await pair.start(
        lab, decoders=2, health_interval=60, max_backend_inflight=1, admin_key="k"
    )
    (prefiller,) = pair.prefillers
    for backend in (prefiller, *pair.decoders):
        backend.behave = hold
    filling, filler = proxy.begin(), await lab.arrival()
    response, leg = proxy.begin(long_body()), await lab.arrival()
    reserved = next(decoder for decoder in pair.decoders if decoder is not filler.backend)
    reserved.stop()
    await until(lambda: not reserved.connections)
    pair.prefill(leg)
    await proxy.reaches("queue_depth", 1)
    prefiller.behave = filler.backend.behave = answer
    for route in ("pause?mode=keep", "resume"):
        await proxy.post(b"", f"/admin/fleet/{route}", headers={"x-api-key": "k"})
    filler.reply()
    assert ((await filling).status, await served_unsplit(response)) == (200, True)


async def test_a_long_answer_outlives_the_checks_on_its_prefill_backend(lab, pair):
    proxy = await pair.start(lab, stall_timeout=1)
    pair.decoders[0].behave = hold
    response = proxy.begin(long_body())
    await until(lambda: len(pair.prefillers[0].requests) > 4)
    pair.decode(pair.decoders[0].requests[0])
    assert PREFILL_HEADER in (await response).headers


@pytest.mark.parametrize(("decoders", "mode"), [(2, "auto"), (2, "exact"), (1, "exact")])
async def test_a_split_stream_is_resumed_without_its_handle(lab, pair, decoders, mode):
    proxy = await pair.start(lab, decoders=decoders, resume=mode)
    writer = Writer(6, cut=lambda request: (request.drop(), request.backend.stop()))

    def write(request):
        if (handle_of(request) or {}).get("do_remote_decode"):
            return pair.prefill(request)
        if pair.receive(request):
            request.body = json.dumps(request.json | {"kv_transfer_params": None}).replace(
                ', "kv_transfer_params": null', ""
            )
        return writer(request)

    for backend in (*pair.prefillers, *pair.decoders):
        backend.behave = write
    response = await proxy.post(long_body(stream=True))
    deltas = [chunk["choices"][0]["delta"] for chunk in events_of(response.body)]
    assert "".join(delta["content"] for delta in deltas) == TEXT
    assert (response.headers[PREFILL_HEADER], pair.received) == (pair.prefillers[0].url, {"h0": 1})
    assert (writer.generations[-1].backend in pair.decoders) == (decoders > 1)
    await proxy.reaches("resumes_total", 1, outcome="resumed")


async def test_either_pool_alone_serves(lab, pair):
    proxy = await pair.start(lab)
    (prefiller,), (decoder,) = pair.prefillers, pair.decoders
    prefiller.stop()
    assert await proxy.where(long_body(mark=1)) == decoder.url
    await prefiller.start()
    await proxy.reaches("backend_up", 2)
    decoder.behave = lambda request: decoder.stop()
    for body in (chat(), long_body(mark=2, stream=True)):
        assert await proxy.where(body) == prefiller.url
    assert not any(map(handle_of, prefiller.requests))
    decoder.behave = fail(503)
    await decoder.start()
    await proxy.reaches("backend_up", 2)
    assert (await proxy.post()).status == 503


@pytest.mark.parametrize("death", ["killed", "engine"])
async def test_the_prefill_pool_takes_what_the_last_decoders_had(lab, pair, death):
    proxy = await pair.start(lab, decoders=2, health_interval=60)

    def die(request):
        for decoder in pair.decoders:
            decoder.pages["/health"] = decoder.behave = fail(500)
            if death == "killed":
                decoder.stop()
        request.backend.behave(request)

    for decoder in pair.decoders:
        decoder.behave = die
    assert await proxy.where() == pair.prefillers[0].url


async def test_a_handle_is_given_up_when_the_prefill_pool_takes_over(lab, pair):
    proxy = await pair.start(lab, health_interval=60)
    (prefiller,), (decoder,) = pair.prefillers, pair.decoders
    decoder.stop()
    assert await proxy.where(long_body()) == prefiller.url
    await proxy.reaches("splits_total", 1, outcome="unavailable")


async def test_a_stored_response_does_not_pass_to_the_prefill_pool(lab, pair):
    proxy = await pair.start(lab)
    stored = json.loads((await proxy.post(long_body("responses"), APIS["responses"])).body)
    pair.decoders[0].stop()
    await proxy.reaches("backend_up", 1)
    body = long_body("responses", words=1, previous_response_id=stored["id"])
    assert (await proxy.post(body, APIS["responses"])).status == 503


async def test_requests_sit_out_a_pause_of_the_prefill_pool_alone(lab):
    prefiller = await lab.backend()
    proxy = await lab.proxy([f"{prefiller.url}?role=prefill"], admin_key="k")
    await proxy.post(b"", "/admin/fleet/pause", headers={"x-api-key": "k"})
    response = proxy.begin()
    await proxy.reaches("queue_depth", 1)
    await proxy.post(b"", "/admin/fleet/resume", headers={"x-api-key": "k"})
    assert (await response).status == 200


async def test_the_queue_moves_to_the_prefill_pool_with_the_last_decoder(lab, pair):
    proxy = await pair.start(lab, max_backend_inflight=1)
    pair.decoders[0].behave = hold
    responses = [proxy.begin() for _ in range(3)]
    await proxy.reaches("queue_depth", 2)
    pair.decoders[0].stop()
    assert [(await response).status for response in responses] == [200] * 3


async def test_a_prefill_backend_is_drained_only_when_its_leases_have_ended(lab, pair, monkeypatch):
    monkeypatch.setattr("lbproxy.disagg.pinned_blocks.LEASE_SECONDS", 0.3)
    proxy = await pair.start(lab, admin_key="k")
    pair.decoders[0].behave = hold
    source = member(proxy, pair.prefillers[0])
    responses = [proxy.begin(long_body(mark=number, stream=True)) for number in range(2)]
    await until(lambda: len(pair.decoders[0].requests) == 2)
    admin = {"headers": {"Authorization": "Bearer k"}}
    drain = await proxy.post({"backend": source.name}, "/admin/drain", **admin)
    (shown,) = json.loads(drain.body)["members"]
    assert (shown["inflight"], shown["leases"]) == (2, 2)
    pair.decode(pair.decoders[0].requests[0])
    _, (other,) = await asyncio.wait(responses, return_when=asyncio.FIRST_COMPLETED)
    assert (source.backend.inflight, source.leases) == (1, 1)
    other.cancel()  # Its decoder has the handle, and may be reading.
    await until(lambda: not source.backend.inflight)
    assert source.leases == 1
    await until(lambda: not source.leases)


@pytest.mark.parametrize(("by_source", "found"), [(True, 150), (False, 100)])
def test_a_transfer_is_no_cache_hit(by_source, found):
    def stats(times):
        counts = {
            "prefix_cache_queries_total": 1000,
            "prefix_cache_hits_total": 100,
            "external_prefix_cache_hits_total": 850,
            "nixl_bytes_transferred_sum": 1e6,
        }
        counts |= {'prompt_tokens_cached_by_source_total{source="p2p"}': 800} if by_source else {}
        return parse_metrics("".join(f"vllm:{n} {v * times}\n" for n, v in counts.items()).encode())

    assert stats(2).reading_since(stats(1)).found == found

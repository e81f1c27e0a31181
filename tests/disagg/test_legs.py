"""Which requests are split, and what each leg is sent."""

import json

import aiohttp
import pytest

from lbproxy.fleet.sources.addresses import parse_source
from lbproxy.scheduler.placement.adaptive import Adaptive
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.scheduler import Scheduler
from lbproxy.tools.simulate.clock import VirtualClock
from lbproxy.tools.simulate.cluster import Cluster, Deployment
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.workload import extend
from tests.support.backend import hold, recorded
from tests.support.lab import chat, until
from tests.support.pair import APIS, handle_of, long_body

PREFILL_HEADER = "x-lbproxy-prefill-backend"
ASKS = {"do_remote_decode": True, "do_remote_prefill": False}


async def test_every_api_is_split_streamed_or_not(lab, pair):
    proxy = await pair.start(lab)
    (prefiller,), (decoder,) = pair.prefillers, pair.decoders
    for api, path in APIS.items():
        for stream in (False, True):
            body = long_body(api, f"{api}{stream}", stream=stream)
            response = await proxy.post(body, path)
            assert response.headers[PREFILL_HEADER] == prefiller.url
            assert response.headers["x-lbproxy-backend"] == decoder.url
            one = (
                {"max_output_tokens": 1, "store": False}
                if api == "responses"
                else {"max_tokens": 1}
            )
            leg = prefiller.requests[-1]
            if api == "responses" and "request_id" in leg.json:  # The proxy may choose the id.
                body["request_id"] = leg.json["request_id"]
            assert leg.json == body | one | {"stream": False, "kv_transfer_params": ASKS}
            if stream and api in ("chat", "completions"):
                body["stream_options"] = {"include_usage": True}
            assert decoder.requests[-1].json == body | {"kv_transfer_params": leg.handle}
    assert response.body == recorded("responses_stream.http")
    assert (len(pair.pulled), pair.pinned) == (8, {})
    await proxy.reaches("splits_total", 8, outcome="split")
    assert await proxy.metric("backend_inflight") == 0


async def test_the_leg_keeps_the_prompts_bytes_the_key_and_the_priority(lab, pair):
    proxy = await pair.start(lab, hide_placement=True)
    tools = b'[{"z": 1.50, "a":"\\u00e9"}]'
    limits = {"min_tokens": 5, "max_completion_tokens": 9, "stream_options": {}, "stream": True}
    body = json.dumps(long_body(**limits)).encode()[:-1] + b', "tools": %b}' % tools
    headers = {"Authorization": "Bearer k", "x-vllm-priority": "3", "x-data-parallel-rank": "5"}
    response = await proxy.post(body, headers=headers | {"Accept-Encoding": "gzip"})
    (leg,), (second,) = pair.prefillers[0].requests, pair.decoders[0].requests
    assert PREFILL_HEADER not in response.headers
    assert leg.json.keys() & limits.keys() == {"stream"}
    for request in (leg, second):
        assert tools in request.body
        assert request.header("authorization") + request.header("x-vllm-priority") == [
            "Bearer k",
            "3",
        ]
    assert leg.header("x-data-parallel-rank") == leg.header("accept-encoding") == []
    assert second.header("x-data-parallel-rank") == ["5"]


async def test_each_leg_has_its_own_rank_also_with_workers(lab, pair):
    prefiller, decoder = (
        await lab.backend(behave=pair.prefill),
        await lab.backend(behave=pair.decode),
    )
    sources = [f"{prefiller.url}?role=prefill&ranks=3", f"{decoder.url}?role=decode&ranks=2"]
    proxy = await lab.process(sources, workers=2)
    for number in range(12):
        response = await proxy.post(long_body(mark=number, stream=number % 2 == 0))
        for backend, header in ((prefiller, PREFILL_HEADER), (decoder, "x-lbproxy-backend")):
            (rank,) = backend.requests[-1].header("x-data-parallel-rank")
            assert response.headers[header] == f"{backend.url}#{rank}"
    assert len(pair.pulled) == 12
    assert (await proxy.post(chat(kv_transfer_params=ASKS))).status == 400
    await proxy.reaches("backend_inflight", 0)


async def test_only_what_the_decoder_lacks_counts(lab, pair):
    proxy = await pair.start(lab, split_threshold=1000)
    body, was_split = long_body(words=700), []
    for words in (700, 1000, 700):
        was_split.append(PREFILL_HEADER in (await proxy.post(body)).headers)
        body["messages"].append({"role": "user", "content": "more " * words})
    assert was_split == [False, False, True]
    await proxy.reaches("splits_total", 2, outcome="short")


async def test_a_prompt_that_is_still_being_prefilled_is_not_yet_on_its_decoder(lab, pair):
    proxy = await pair.start(lab)
    pair.prefillers[0].behave = hold
    both = [proxy.begin(long_body()) for _ in range(2)]
    legs = [await lab.arrival() for _ in both]
    assert {leg.backend for leg in legs} == {pair.prefillers[0]}
    for leg in legs:
        pair.prefill(leg)
    assert [(await each).status for each in both] == [200, 200]


async def test_what_would_share_or_mismatch_a_handle_goes_straight_to_a_decoder(lab, pair):
    proxy = await pair.start(lab)
    cases = [
        ("chat", {"n": 2}),
        ("chat", {"n": "2"}),
        ("chat", {"use_beam_search": True}),
        ("chat", {"prompt_logprobs": 0}),
        ("chat", {"truncate_prompt_tokens": -1}),
        ("chat", {"temperature": float("nan")}),
        ("completions", {"echo": True}),
        ("completions", {"prompt": ["many " * 3000, "two"]}),
        ("completions", {"prompt": [[7] * 3000, [8]]}),
        ("responses", {"background": True}),
        ("responses", {"truncation": "auto"}),
        ("responses", {"tools": [{"type": "code_interpreter"}]}),
    ]
    for number, (api, fields) in enumerate(cases):
        assert (await proxy.post(long_body(api, number) | fields, APIS[api])).status == 200
    pair.decoders[0].behave = lambda request: request.reply()
    await proxy.post(long_body("responses", "embed"), "/v1/embeddings")
    assert not pair.prefillers[0].requests
    await proxy.reaches("splits_total", len(cases) + 1, outcome="unsupported")
    for prompt in (["one " * 3000], [9] * 3000):
        response = await proxy.post({"model": "m", "prompt": prompt, "n": 1}, APIS["completions"])
        assert PREFILL_HEADER in response.headers


async def test_legs_go_by_pending_tokens_and_stop_at_a_backlog(lab, pair):
    proxy = await pair.start(lab, prefillers=2, decoders=4)
    for backend in pair.prefillers:
        backend.behave = hold
    waiting, legs = [], []
    for number, words in enumerate((40_000, 20_000, 20_000)):
        waiting.append(proxy.begin(long_body(mark=number, words=words)))
        legs.append(await lab.arrival())
    assert legs[0].backend is not legs[1].backend is legs[2].backend
    for decoder in pair.decoders:
        assert await proxy.metric("backend_pending_tokens", backend=decoder.url) == 0
    assert PREFILL_HEADER not in (await proxy.post(long_body(mark="late"))).headers
    await proxy.reaches("splits_total", 1, outcome="backlog")
    for leg in legs:
        pair.prefill(leg)
    assert all([PREFILL_HEADER in (await each).headers for each in waiting])


async def test_a_leg_waits_until_its_decoder_has_room(lab, pair):
    proxy = await pair.start(lab, max_backend_inflight=1)
    pair.decoders[0].behave = hold
    first = proxy.begin()
    occupant, second = await lab.arrival(), proxy.begin(long_body())
    await proxy.reaches("queue_depth", 1)
    assert not pair.prefillers[0].requests
    pair.decoders[0].behave = pair.decode
    occupant.reply()
    assert [PREFILL_HEADER in (await each).headers for each in (first, second)] == [False, True]


OWN = {"do_remote_prefill": True}
DENSE = b'{"model":"m","prompt":[%b1],' % (b"1," * 600_000)


@pytest.mark.parametrize(
    "body",
    [
        json.dumps(chat(kv_transfer_params=OWN)).encode(),
        json.dumps(chat(kv_transfer_params=OWN)).encode("utf-16"),
        json.dumps(chat(vllm_xargs={"kv_transfer_params": ""})).encode(),
        json.dumps(chat(sampling_params={"extra_args": {"kv_transfer_params": OWN}})).encode(),
        DENSE + b'"kv\\u005ftransfer_params":{"do_remote_prefill":true}}',
        DENSE + b'"vllm_xargs":{"a":"%b","kv_transfer_params":1}}' % (b"a" * 300_000),
    ],
    ids=["plain", "utf-16", "xargs", "generate", "huge", "hidden"],
)
async def test_a_callers_own_handle_is_refused_only_with_roles(lab, body):
    backend, headers = await lab.backend(), {"Content-Type": "application/json"}
    with_roles = await lab.proxy([f"{backend.url}?role=decode"])
    response = await with_roles.post(body, headers=headers)
    assert (response.status, backend.requests) == (400, [])
    assert b"kv_transfer_params" in response.body
    assert (await with_roles.post(chat(kv_transfer_params=None))).status == 200
    plain = await lab.proxy([backend])
    assert (await plain.post(body, headers=headers)).status == 200
    assert backend.requests[-1].body == body


async def test_a_form_cannot_carry_a_handle_either(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([f"{backend.url}?role=decode"])
    for name, status in (("prompt", 200), ("vllm_xargs", 400)):
        form = aiohttp.FormData({"model": "m", name: '{"kv_transfer_params": "x"}'})
        form.add_field("file", b"RIFF", filename="a.wav")
        async with lab.http.post(f"{proxy.url}/v1/audio/transcriptions", data=form) as response:
            assert response.status == status


async def test_an_empty_prefill_source_still_guards_the_decoders(lab, tmp_path):
    (listing := tmp_path / "prefill.txt").write_text("")
    proxy = await lab.proxy([f"file://{listing}?role=prefill", await lab.backend()])
    assert (await proxy.post(chat(kv_transfer_params=OWN))).status == 400
    assert (await proxy.post(long_body())).status == 200
    await proxy.reaches("splits_total", 1, outcome="unavailable")


async def test_decoders_stay_guarded_when_a_list_loses_its_last_role(lab, tmp_path):
    prefiller, decoder = await lab.backends(2)
    (listing := tmp_path / "fleet.txt").write_text(f"{prefiller.url}?role=prefill\n{decoder.url}")
    proxy = await lab.proxy([f"file://{listing}"])
    listing.write_text(decoder.url)
    await until(lambda: len(proxy.core.fleet.members) == 1)
    assert (await proxy.post(chat(kv_transfer_params=OWN))).status == 400


async def test_a_longer_context_in_the_prefill_pool_rules_out_no_decoder(lab, pair):
    prefiller, decoder = [
        await lab.backend(behave=behave, models=[{"id": "m", "max_model_len": length}])
        for behave, length in ((pair.prefill, 32_768), (pair.decode, 8192))
    ]
    proxy = await lab.proxy([f"{prefiller.url}?role=prefill", decoder])
    assert await proxy.where(chat(max_tokens=8192)) == decoder.url


async def test_roles_change_with_the_list(lab, pair, tmp_path):
    def either(request):
        is_leg = (handle_of(request) or {}).get("do_remote_decode")
        (pair.prefill if is_leg else pair.decode)(request)

    one, other = await lab.backends(2, behave=either)
    (listing := tmp_path / "fleet.txt").write_text(f"{one.url}\n{other.url}")
    proxy = await lab.proxy([f"file://{listing}"])
    for prefiller, decoder in ((one, other), (other, one)):
        listing.write_text(f"{prefiller.url}?role=Prefill\n{decoder.url}")
        members = proxy.core.fleet.members.values()
        roles = [prefiller is one, prefiller is other]
        await until(lambda: [m.backend.is_prefiller for m in members] == roles)  # noqa: B023
        headers = (await proxy.post(long_body(mark=decoder.url))).headers
        assert (headers[PREFILL_HEADER], headers["x-lbproxy-backend"]) == (
            prefiller.url,
            decoder.url,
        )


async def test_a_listing_with_a_role_wins_over_one_without(lab, pair):
    prefiller, decoder = (
        await lab.backend(behave=pair.prefill),
        await lab.backend(behave=pair.decode),
    )
    proxy = await lab.proxy([prefiller, decoder, f"{prefiller.url}?role=prefill"])
    assert (await proxy.post(long_body())).headers[PREFILL_HEADER] == prefiller.url


def test_replicas_share_what_their_prefill_backends_hold():
    spec, prompt = EngineSpec(), extend(Prompt(stream=True), "document", 9000)
    cluster, clock = Cluster([spec] * 4, 2, shared=True, prefillers=3), VirtualClock()
    deployment = Deployment(cluster, lambda clock: Scheduler(Policy(), Adaptive(), clock), clock)
    one, other = deployment.splitters.values()
    leg = one.book(prompt, one.decoders.place(prompt))
    clock.run()
    match = other.prefillers.index.match(prompt)
    held = {b.name: (match.cached_on(b), b.backlog) for b in other.prefillers.backend_set if b.load}
    assert held == {leg.backend.name: (9000, 9000)}


def test_any_source_takes_a_role():
    for text in ("dns+http://p:8000?", "k8s://ns/p:8000?", "k8s://ns:8000?selector=a%3Db&"):
        assert parse_source(f"{text}role=prefill").options.role == "prefill"
    with pytest.raises(ValueError, match="role must be prefill or decode"):
        parse_source("http://p:8000?role=producer")

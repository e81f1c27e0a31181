import io
import json
from codecs import BOM_UTF8

import aiohttp
import pytest

from tests.support.backend import answer, cache_config
from tests.support.lab import CHAT, chat, until
from tests.support.writer import Writer
from tests.tenants.bodies import PADDING, UPLOAD

KEYS = "a:one,a:uno,b:two,c:three"
A, ALSO_A, B, C = ({"x-api-key": key} for key in ("one", "uno", "two", "three"))
RESPONSES = "/v1/responses"


async def sent(proxy, backend, headers, body=None, route=CHAT):
    await proxy.where(body, route, headers=headers)
    return backend.requests[-1].json


async def salt(proxy, backend, headers, **fields):
    return (await sent(proxy, backend, headers, chat(**fields))).get("cache_salt")


async def test_each_tenant_has_a_salt_that_replicas_agree_on_and_no_other_can_use(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys=KEYS)
    replica = await lab.proxy([backend], api_keys="d:four," + ",".join(KEYS.split(",")[::-1]))
    of_a = await salt(proxy, backend, A)
    assert of_a == await salt(replica, backend, ALSO_A, cache_salt=None)
    others = [
        await salt(proxy, backend, B),
        await salt(proxy, backend, B, cache_salt=of_a),
        await salt(proxy, backend, B, cache_salt="x"),
        await salt(proxy, backend, A, cache_salt="x"),
        await salt(proxy, backend, A, cache_salt="y"),
        await salt(
            await lab.proxy([backend], api_keys="a:other,b:two"), backend, {"x-api-key": "other"}
        ),
    ]
    assert len({of_a, *others}) == 7
    assert await salt(replica, backend, A, cache_salt="y") == others[4]
    assert (await proxy.post(chat(cache_salt=5), headers=A)).status == 400


async def test_with_a_backend_key_a_tenants_keys_can_change_and_its_cache_stays(lab):
    backend = await lab.backend()
    old, new = [
        await lab.proxy([backend], api_keys=keys, backend_api_key="inner")
        for keys in ("a:one,b:two", "a:uno,b:two")
    ]
    assert await salt(old, backend, A) == await salt(new, backend, ALSO_A) is not None


async def test_tenants_share_a_cache_only_if_both_name_it(lab, tmp_path):
    (tmp_path / "tenants").write_text('[tenants.a]\ncache = "c"\n[tenants.b]\ncache = "c"')
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys=KEYS, tenants_file=tmp_path / "tenants")
    of_a, of_b, of_c = [await salt(proxy, backend, key) for key in (A, B, C)]
    assert of_a == of_b != of_c


async def test_one_tenants_body_is_left_alone(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys="default:one,two")
    assert await sent(proxy, backend, A, chat(cache_salt="x")) == chat(cache_salt="x")


@pytest.mark.parametrize("session", [{}, {"prompt_cache_key": "s"}])
async def test_placement_takes_two_tenants_prompts_and_sessions_for_different_ones(lab, session):
    proxy = await lab.proxy(await lab.backends(2), api_keys=KEYS)
    prompts = []
    proxy.core.dispatcher.observers[-1].placed = lambda prompt, *_: prompts.append(prompt)
    for key in (A, ALSO_A, B):
        await proxy.where(
            chat("a" * 4000, **session), headers=key | {"x-session-id": "s"} if not session else key
        )
    first, again, guess = prompts
    assert (first.blocks, first.affinity) == (again.blocks, again.affinity)
    assert {*first.blocks, first.affinity}.isdisjoint((*guess.blocks, guess.affinity))


@pytest.mark.parametrize("resume", ["auto", "exact"])
async def test_the_rest_of_a_cut_answer_has_the_same_salt(lab, resume):
    backends = await lab.backends(2, behave=(writer := Writer()))
    proxy, writer.cuts = await lab.proxy(backends, api_keys=KEYS, resume=resume), [5]
    await proxy.where(chat(stream=True), headers=A)
    calls = [r.json for backend in backends for r in backend.requests if "completions" in r.target]
    assert len(calls) > 1 and len({call["cache_salt"] for call in calls}) == 1


async def test_explain_goes_by_the_salt_of_the_tenant_that_it_is_given(lab):
    proxy, body = await lab.proxy(await lab.backends(2), api_keys=KEYS), chat("a" * 4000)
    await proxy.where(body, headers=A)
    for tenant, is_cached in (("a", True), ("b", False)):
        headers = proxy.admin | {"x-tenant-id": tenant}
        explained = json.loads((await proxy.post(body, "/admin/explain", headers=headers)).body)
        assert any(each["cached_tokens"] for each in explained["candidates"]) is is_cached


async def test_media_ids_are_a_tenants_own(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys=KEYS)
    body = chat([{"type": "image_url", "image_url": None, "uuid": "photo"}])
    ids = [
        (await sent(proxy, backend, key, body))["messages"][0]["content"][0]["uuid"]
        for key in (A, ALSO_A, B)
    ]
    assert "photo" != ids[0] == ids[1] != ids[2]
    tokens = {"model": "m", "token_ids": [1], "features": {"mm_hashes": {"image": [ids[0]]}}}
    features = (await sent(proxy, backend, B, tokens, "/inference/v1/generate"))["features"]
    assert features["mm_hashes"]["image"] != [ids[0]]
    padded = json.dumps(body).replace('"uuid"', '"u\\u0075id"')[:-1] + f",{PADDING}}}"
    assert (await proxy.post(padded.encode(), headers=B)).status == 400


def store():
    """As vLLM: a response is stored under its `request_id`, over any earlier one."""
    responses = {}

    def behave(request):
        wanted = request.json.get("previous_response_id") or "".join(request.target.split("/")[3:4])
        if wanted and wanted.partition("?")[0] not in responses:
            return request.reply(404, {"error": {"param": "response_id", "code": 404}})
        if request.target != RESPONSES:
            return request.reply(body=responses[wanted.partition("?")[0]])
        name = request.json["request_id"]
        responses[name] = {"id": name, "object": "response", "instructions": request.json["input"]}
        return request.reply(body=responses[name])

    return behave


@pytest.mark.parametrize("own_id", [{}, {"request_id": "mine"}])
async def test_a_stored_response_is_its_tenants_alone_on_every_replica(lab, own_id):
    backend = await lab.backend(behave=store())
    proxy, replica = [await lab.proxy([backend], api_keys=KEYS) for _ in range(2)]
    body = {"model": "m", "input": "Hi"}
    made = json.loads((await proxy.post(body | own_id, RESPONSES, headers=A)).body)["id"]
    for each in (proxy, replica):
        for name in (made, *own_id.values()):
            for key, status in ((B, 404), (A, 200)):
                responses = [
                    await each.get(f"{RESPONSES}/{name}?stream=false", headers=key),
                    await each.post(b"", f"{RESPONSES}/{name}/cancel", headers=key),
                    await each.post(body | {"previous_response_id": name}, RESPONSES, headers=key),
                ]
                assert [response.status for response in responses] == [status] * 3
    assert (await replica.post(body | {"request_id": made}, RESPONSES, headers=B)).status == 404


async def test_two_tenants_can_choose_one_id(lab):
    proxy = await lab.proxy([await lab.backend(behave=store())], api_keys=KEYS)
    for key in (A, B):
        body = {"model": "m", "input": key["x-api-key"], "request_id": "job-1"}
        await proxy.where(body, RESPONSES, headers=key)
    for key in (A, B):
        stored = await proxy.get(f"{RESPONSES}/job-1", headers=key)
        assert json.loads(stored.body)["instructions"] == key["x-api-key"]


async def test_request_ids_differ_where_vllm_aborts_by_them(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys=KEYS)
    for route in (CHAT, "/score"):
        for key in (A, B):
            response = await proxy.post(path=route, headers=key | {"x-request-id": "r"})
            assert response.headers["x-request-id"] == "r"
    chat_a, chat_b, score_a, score_b = (r.header("x-request-id") for r in backend.requests)
    assert chat_a == chat_b == ["r"] and score_a != score_b


async def test_a_caller_with_a_key_cannot_name_cache_blocks(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys="one")
    handle = {"kv_transfer_params": {"remote_host": "127.0.0.1"}}
    for fields in (
        handle,
        {"ec_transfer_params": {}},
        {"vllm_xargs": handle},
        {"sampling_params": {"extra_args": handle}},
    ):
        assert (await proxy.post(chat(**fields), headers=A)).status == 400
    form = aiohttp.FormData({"file": io.BytesIO(b"RIFF"), "vllm_xargs": json.dumps(handle)})
    assert (await lab.http.post(proxy.url + UPLOAD, data=form, headers=A)).status == 400
    assert backend.requests == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"model": "m",}', "trailing comma at line 1"),
        (b"[]", "must be a JSON object"),
        ('{"model": "m"}'.encode("utf-16"), "must be in UTF-8"),
        (b'{"model": "m", "a": NaN, %b}' % PADDING.encode(), "strict JSON"),
    ],
    ids=["syntax", "no object", "UTF-16", "large, with NaN"],
)
async def test_a_body_that_cannot_be_checked_is_refused_only_under_terms(lab, body, cause):
    backend = await lab.backend(behave=answer)
    refusal = await (await lab.proxy([backend], api_keys=KEYS)).post(body, headers=A)
    assert refusal.status == 400 and cause in json.loads(refusal.body)["error"]["message"]
    assert (await (await lab.proxy([backend])).post(body)).status == 200


async def test_a_byte_order_mark_before_a_dense_body_hides_nothing(lab, tmp_path):
    (tmp_path / "tenants").write_text("[tenants.a]\nbest_priority = 10")
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys=KEYS, tenants_file=tmp_path / "tenants")
    body = BOM_UTF8 + b'{"model": "m", "input": "Hi", "priority": -5, %b}' % PADDING.encode()
    fields = await sent(proxy, backend, A, body, "/v1/embeddings")
    assert (fields["priority"], fields["cache_salt"]) == (10, await salt(proxy, backend, A))
    await proxy.reaches("billed_requests_total", 2, tenant="a")


async def test_with_keys_no_answer_names_a_backend(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys=KEYS, hide_placement="")
    responses = [await proxy.post(headers=A), await proxy.get("/metrics", headers=A)]
    redirect = f"location: {backend.url}/v1/chat/completions/\r\n"
    backend.behave = lambda request: request.reply(307, b"", redirect)
    responses.append(await proxy.post(headers=A, allow_redirects=False))
    backend.behave = lambda request: request.drop()
    responses.append(await proxy.post(headers=A))
    backend.stop()
    await until(lambda: not any(map(proxy.core.fleet.is_up, proxy.core.fleet.members.values())))
    responses += [await proxy.post(headers=A), await proxy.get("/ready")]
    assert [response.status for response in responses] == [200, 401, 307, 502, 503, 503]
    for response in responses[1:]:
        assert b"127.0.0.1" not in response.body
    for response in responses:
        assert (
            "127.0.0.1" not in str(response.headers) and "x-lbproxy-reason" not in response.headers
        )


async def server_with(lab, model, prefix_caching):
    backend = await lab.backend(models=[model])
    if prefix_caching is not None:
        backend.metrics = cache_config(prefix_caching)
    return backend


@pytest.mark.parametrize("workers", [1, 2])
async def test_routes_without_a_salt_are_served_only_where_there_is_no_prefix_cache(lab, workers):
    servers = {"encoder": False, "decoder": True, "no metrics": None}
    backends = [await server_with(lab, *each) for each in servers.items()]
    proxy = await lab.process(backends, api_keys=KEYS, workers=workers)
    for (model, prefix_caching), backend in zip(servers.items(), backends, strict=True):
        form = aiohttp.FormData({"model": model})
        form.add_field("file", io.BytesIO(b"RIFF"), filename="a.wav")
        upload = await lab.http.post(proxy.url + UPLOAD, data=form, headers=A)
        embed = await proxy.post({"model": model, "texts": ["a"]}, "/v2/embed", headers=A)
        if prefix_caching is False:
            assert (upload.status, embed.status) == (200, 200)
        else:
            status = 403 if prefix_caching else 503
            assert (upload.status, embed.status, backend.requests) == (status, status, [])
            assert b"--no-enable-prefix-caching" in embed.body
        salted = await proxy.post({"model": model, "input": "a"}, "/v1/embeddings", headers=A)
        assert salted.status == 200
    unknown = await proxy.post({"model": "none", "texts": ["a"]}, "/v2/embed", headers=A)
    assert unknown.status == 404


async def test_tenants_of_one_cache_need_no_salt_but_an_alias_is_no_way_around(lab, tmp_path):
    (tmp_path / "tenants").write_text('[tenants.a]\ncache = "c"\n[tenants.b]\ncache = "c"')
    (tmp_path / "models").write_text('[aliases]\nprod = "m"')
    files = {"tenants_file": tmp_path / "tenants", "models_file": tmp_path / "models"}
    backend, body = await server_with(lab, "m", True), {"model": "prod", "texts": ["a"]}
    for keys, status in (("a:one,b:two", 200), (KEYS, 403)):
        proxy = await lab.proxy([backend], api_keys=keys, **files)
        assert (await proxy.post(body, "/v2/embed", headers=A)).status == status


@pytest.mark.parametrize(("prefix_caching", "status"), [(True, 403), (False, 200)])
async def test_a_request_without_a_salt_is_judged_by_the_server_that_it_waited_for(
    lab, prefix_caching, status
):
    backend = await lab.backend(started=False)
    backend.metrics = cache_config(prefix_caching)
    proxy = await lab.proxy([backend], api_keys=KEYS, no_backend_wait=30)
    waiting = proxy.begin({"texts": ["a"]}, "/v2/embed", headers=A)
    await until(lambda: proxy.core.fleet.scheduler.queue.count)
    await backend.start()
    assert ((await waiting).status, len(backend.requests)) == (status, not prefix_caching)
    assert [member.backend.load for member in proxy.core.fleet.members.values()] == [0]


async def test_media_ids_are_a_tenants_own_when_it_only_tokenizes(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys=KEYS)
    body = chat([{"type": "image_url", "image_url": None, "uuid": "photo"}])
    bodies = [await sent(proxy, backend, key, body, "/tokenize") for key in (A, ALSO_A, B)]
    assert bodies[0] == bodies[1] != bodies[2]


async def test_tokenizer_info_is_that_of_a_model_which_the_tenant_may_use(lab, start, tmp_path):
    (tmp_path / "models").write_text('[aliases]\nprod = "n"')
    m, n = [await lab.backend(models=[name]) for name in "mn"]
    proxy = await start([m, n], 'models = ["m"]', models_file=tmp_path / "models")
    asked = [("?model=m", A), ("?model=n", A), ("", A), ("", B), *[("?model=prod", B)] * 3]
    answers = [await proxy.get(f"/tokenizer_info{query}", headers=key) for query, key in asked]
    assert [answer.status for answer in answers] == [200, 404, 400, 400, 200, 200, 200]
    assert (len(m.requests), len(n.requests)) == (1, 3)

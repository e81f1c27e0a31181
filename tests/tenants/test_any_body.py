import json
from collections import Counter
from random import Random

from tests.support.backend import DONE, TOKEN, cache_config, recorded
from tests.support.lab import CHAT
from tests.tenants.bodies import GENERATION, UPLOAD, as_vllm_reads, form_body, json_body

ROUTES = (*GENERATION, CHAT, f"{CHAT}/batch", "/v1/embeddings", UPLOAD)
USAGE = {"prompt_tokens": 7, "completion_tokens": 3}
STREAMS = {"/v1/messages": "messages_stream.http", "/v1/responses": "responses_stream.http"}


async def test_whatever_is_served_keeps_to_the_terms_and_is_billed_as_reported(lab, tmp_path):
    served = []

    def behave(request):
        try:
            fields = as_vllm_reads(request)
        except ValueError:
            return request.reply(400, {"error": {"code": 400}})
        served.append((request.target, fields))
        assert not (request.target.endswith("/batch") and request.json.get("stream"))
        if not fields.get("stream"):
            return request.reply(body={"usage": USAGE})
        if request.target in STREAMS:
            request.open_stream(recorded(STREAMS[request.target]))
            return request.end()
        usage = b"data: %b\n\n" % json.dumps({"choices": [], "usage": USAGE}).encode()
        request.open_stream(TOKEN)
        return request.end(usage * bool(fields["asks_for_usage"]) + DONE)

    (tmp_path / "tenants").write_text('[tenants.a]\nmodels = ["m"]\nbest_priority = 10')
    backend = await lab.backend(models=["m", "n"], behave=behave)
    backend.metrics = cache_config(prefix_caching=False)  # Or uploads would be refused.
    proxy = await lab.proxy([backend], api_keys="a:1,b:2", tenants_file=tmp_path / "tenants")
    random, statuses = Random(1), Counter()
    for route in random.choices(ROUTES, k=300):
        if route == UPLOAD:
            body, kind = form_body(random, "m", "n"), "multipart/form-data; boundary=B"
        else:
            body, kind = json_body(random, route, "m", "n"), "application/json"
        response = await proxy.post(body, route, headers={"x-api-key": "1", "content-type": kind})
        statuses[response.status] += 1

    assert statuses.keys() == {200, 400, 404} and statuses[200] == len(served) > 150
    assert {route for route, _ in served} == {*ROUTES}
    assert {fields["model"] for _, fields in served} == {"m"}
    prompts = [fields for route, fields in served if route != UPLOAD]
    assert min(fields["priority"] for fields in prompts) == 10
    assert not any(fields.get("kv_transfer_params") for fields in prompts)
    salts = {fields["cache_salt"] for fields in prompts}
    assert len(salts) == 2 and salts.isdisjoint(("mine", "", None))
    await proxy.reaches("billed_requests_total", len(served), tenant="a", model="m")
    for kind in ("prompt", "output"):
        assert await proxy.metric("estimated_tokens_total", kind=kind) == 0

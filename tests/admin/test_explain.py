"""/admin/explain says what a real request would meet."""

import json

import pytest

from tests.admin.bodies import BODIES
from tests.support.backend import hold
from tests.support.lab import chat


async def explain(proxy, body):
    return json.loads((await proxy.post(body, "/admin/explain")).body)


@pytest.mark.parametrize("model", ["absent", None, "down"])
async def test_a_refusal_is_the_real_one(lab, model):
    down = await lab.backend(started=False)
    proxy = await lab.proxy([await lab.backend(), f"{down.url}?model=down"])
    refusal = (await explain(proxy, chat(model=model)))["refusal"]
    real = await proxy.post(chat(model=model))
    assert refusal["status"] == real.status
    assert refusal["message"] == json.loads(real.body)["error"]["message"]


async def test_under_a_cap_it_goes_then_waits_then_is_refused(lab):
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], max_backend_inflight=1, max_queue=1)
    free = await explain(proxy, chat())
    assert (free["choice"], free["wait"], free["refusal"]) == (backend.url, None, None)
    calls = [proxy.begin()]
    await lab.arrival()

    why = "backends are at their cap (MAX_BACKEND_INFLIGHT=1)"
    assert (await explain(proxy, chat()))["wait"] == {"why": why, "waiting": 0, "timeout": 60}
    calls.append(proxy.begin())
    await proxy.reaches("queue_depth", 1)

    assert (await explain(proxy, chat()))["refusal"]["status"] == (await proxy.post()).status == 429
    assert (await explain(proxy, chat(priority=-1)))["wait"]["waiting"] == 1  # It would displace.
    for call in calls:
        call.cancel()


async def test_a_backend_whose_context_is_too_short_is_no_candidate(lab):
    short, long = [await lab.backend(models=[{"id": "m", "max_model_len": n}]) for n in (99, 9999)]
    proxy, body = await lab.proxy([short, long]), chat("word " * 1000)
    candidates = [each["backend"] for each in (await explain(proxy, body))["candidates"]]
    assert candidates == [await proxy.where(body)] == [long.url]


async def test_it_waits_out_an_outage_if_the_settings_say_so(lab):
    proxy = await lab.proxy([await lab.backend(started=False)], no_backend_wait=30)
    wait = (await explain(proxy, chat()))["wait"]
    assert (wait["why"], wait["timeout"]) == ("no backend takes requests", 30)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (b'{model: "demo", messages: [', ": key must be a string at line 1 column 2."),
        (b'{\n  "model": "m",\n}', ": trailing comma at line 3 column 1."),
        (b'{"model": ', ": EOF while parsing a value at line 1 column 10."),
        (b"[]", "."),
    ],
)
async def test_bad_json_is_reported_with_its_place(lab, body, fault):
    proxy = await lab.proxy([await lab.backend()])
    message = (await explain(proxy, body))["error"]["message"]
    assert message == f"The body must be a JSON object{fault}"


@pytest.mark.parametrize(("fields", "is_refused"), BODIES)
async def test_a_body_that_vllm_would_refuse_gets_no_promise(lab, fields, is_refused):
    proxy = await lab.proxy([await lab.backend(models=[{"id": "m", "max_model_len": 4096}])])
    refusal = (await explain(proxy, chat(**fields)))["refusal"]
    assert (refusal and refusal["code"]) == ("backend_refused" if is_refused else None)

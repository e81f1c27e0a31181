import io
import json
from collections import Counter

import aiohttp
import pytest

from lbproxy.tenants.aliases import conversation_of, pick
from tests.support.lab import chat


@pytest.fixture
def start(lab, tmp_path):
    def start(backends, aliases, **settings):
        (tmp_path / "models").write_text(f"[aliases]\n{aliases}")
        return lab.proxy(backends, models_file=tmp_path / "models", **settings)

    return start


async def test_only_the_model_changes(lab, start):
    _, new = backends = [await lab.backend(models=[name]) for name in ("old", "new")]
    proxy = await start(backends, 'old = "new"\nprod = "new"\nlost = "nothing"')
    body = b'{"messages": [{"content": "\\u00e9", "model": "prod"}],\n "model" : "%b", "n": 1.0}'
    for alias in (b"prod", b"old"):
        assert await proxy.where(body % alias) == new.url
        assert new.requests[-1].body == body % b"new"
    form = aiohttp.FormData({"file": io.BytesIO(b"\r\nprod\r\n"), "model": "prod"})
    async with lab.http.post(f"{proxy.url}/v1/audio/transcriptions", data=form) as response:
        assert response.headers["x-lbproxy-backend"] == new.url
    assert b"\r\nprod\r\n" in new.requests[-1].body
    assert b'name="model"\r\n\r\nnew\r\n--' in new.requests[-1].body

    cards = json.loads((await proxy.get("/v1/models")).body)["data"]
    assert [card["id"] for card in cards] == ["new", "old", "prod"]
    assert (await proxy.post(chat(model="lost"))).status == 404


async def test_a_final_star_matches_any_rest_but_a_real_model_or_a_closer_alias_wins(
    lab, start, tmp_path
):
    (tmp_path / "tenants").write_text('[tenants.some]\nmodels = ["claude-*"]')
    backend = await lab.backend(models=["a", "b", "c", "claude-real"])
    aliases = '"claude-*" = "a"\n"claude-haiku-*" = "b"\nclaude-haiku-1 = "c"'
    proxy = await start([backend], aliases, tenants_file=tmp_path / "tenants")
    wanted = {"claude-x": "a", "claude-haiku-2": "b", "claude-haiku-1": "c"}
    for asked, served in (wanted | {"claude-real": "claude-real"}).items():
        await proxy.where(chat(model=asked))
        assert backend.requests[-1].json["model"] == served
        explained = await proxy.post(chat(model=asked), "/admin/explain")
        assert json.loads(explained.body)["model"] == served
        limited = await proxy.post(chat(model=asked), headers={"x-tenant-id": "some"})
        assert limited.status == (200 if asked == "claude-x" else 404)
    assert await proxy.metric("alias_requests_total", alias="claude-*") == 2
    cards = json.loads((await proxy.get("/v1/models")).body)["data"]
    assert [card["id"] for card in cards] == ["a", "b", "c", "claude-haiku-1", "claude-real"]


async def test_a_conversation_stays_and_targets_can_be_compared(lab, start):
    backends = [await lab.backend(models=[name]) for name in ("v1", "v2")]
    proxy = await start(backends, "prod = { v1 = 1, v2 = 1 }")
    for number in range(12):
        body, places = chat(f"Topic {number}", model="prod", stream=True), set()
        for turn in range(3):
            places.add(await proxy.where(body | {"tools": [{"name": str(turn)}]}))
            body["messages"] += [
                {"role": role, "content": "More"} for role in ("assistant", "user")
            ]
        assert len(places) == 1
    for model, backend in zip(("v1", "v2"), backends, strict=True):
        assert {request.json["model"] for request in backend.requests} == {model}
        for name in ("alias_requests_total", "requests_total", "model_ttft_seconds_count"):
            assert await proxy.metric(name, model=model) == len(backend.requests)


async def test_a_chain_of_stored_responses_stays_with_its_model(lab, start):
    def store(request):
        request.reply(body={"id": f"resp_{len(request.backend.requests)}", "object": "response"})

    backend = await lab.backend(models=["v1", "v2"], behave=store)
    proxy, previous = await start([backend], "prod = { v1 = 1, v2 = 1 }"), None
    for turn in range(12):
        body = {"model": "prod", "input": f"Turn {turn}", "previous_response_id": previous}
        previous = json.loads((await proxy.post(body, "/v1/responses")).body)["id"]
    assert len({request.json["model"] for request in backend.requests}) == 1


def test_shares_hold_under_one_template_and_a_larger_share_only_gains():
    bodies = [chat("Classify this text. " * 50 + str(number)) for number in range(4000)]
    keys = [conversation_of(body, None) for body in bodies]
    five, twenty = ([pick({"a": 100 - n, "b": n, "c": 0}, "x", k) for k in keys] for n in (5, 20))
    assert (five.count("b"), twenty.count("b")) == pytest.approx((200, 800), rel=0.12)
    assert Counter(zip(five, twenty, strict=True)).keys() == {("a", "a"), ("a", "b"), ("b", "b")}


def test_a_session_outweighs_the_text():
    assert conversation_of(chat("a"), "s") == conversation_of(chat("b", prompt_cache_key="s"), None)
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert conversation_of({"input": "a"}, None) == conversation_of({"input": turns}, None)

import json

import pytest

from lbproxy.settings import Settings
from tests.support.backend import PAGES, fail
from tests.support.lab import chat, until


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_callers_need_a_key_which_never_leaves_the_proxy(lab):
    backend = await lab.backend()
    proxy = await lab.proxy([backend], api_keys="plain, acme:a:b")
    for headers in ({}, bearer("wrong"), bearer("acme"), {"Authorization": "plain"}):
        assert (await proxy.post(headers=headers)).status == 401
        assert (await proxy.get("/v1/models", headers=headers)).status == 401
    assert backend.requests == []
    for headers in (bearer("plain"), {"authorization": "bearer  a:b"}, {"x-api-key": "plain"}):
        await proxy.where(headers=headers)
    assert [r.header("authorization") + r.header("x-api-key") for r in backend.requests] == [[]] * 3
    for path in ("/health", "/ready", "/admin/"):
        assert (await proxy.get(path)).status == 200


async def test_the_backend_key_replaces_the_callers_and_goes_with_probes(lab):
    backend = await lab.backend()
    backend.key = "inner"
    proxy = await lab.proxy([backend], backend_api_key="inner")
    await proxy.where(headers=bearer("outer") | {"x-api-key": "outer"})
    await until(lambda: {read.target for read in backend.reads} == set(PAGES))
    for request in backend.requests + backend.reads:
        assert request.header("authorization") + request.header("x-api-key") == ["Bearer inner"]


async def test_a_fleet_with_its_own_key_works_with_the_callers_key_alone(lab):
    wrong, right = await lab.backend(behave=fail(404)), await lab.backend(models=["n"])
    wrong.key = right.key = "theirs"
    proxy = await lab.proxy([wrong, right], strategy="round-robin")
    for _ in range(4):
        assert await proxy.where(chat(model="n"), headers=bearer("theirs")) == right.url
    assert wrong.requests
    listed = json.loads((await proxy.get("/v1/models", headers=bearer("theirs"))).body)
    assert [card["id"] for card in listed["data"]] == ["m", "n"]
    assert (await proxy.get("/v1/models")).status == (await proxy.post()).status == 401


@pytest.mark.parametrize(
    ("settings", "key", "can_read", "can_change"),
    [
        ({}, "", True, False),
        ({"api_keys": "k", "admin_key": ""}, "k", False, False),
        ({"backend_api_key": "k"}, "k", False, False),
        ({"admin_key": "boss", "api_keys": "k"}, "k", False, False),
        ({"admin_key": "boss"}, "boss", True, True),
    ],
)
async def test_who_may_use_the_admin_api(lab, settings, key, can_read, can_change):
    backend = await lab.backend()
    proxy, headers = await lab.proxy([backend], **settings), bearer(key)
    reads = [
        await proxy.get("/admin/status", headers=headers),
        await proxy.post(path="/admin/explain", headers=headers),
    ]
    changes = [
        await proxy.post({"backend": backend.url}, f"/admin/{action}", headers=headers)
        for action in ("drain", "undrain", "remove", "add")
    ]
    assert {response.status for response in reads} == {200 if can_read else 401}
    assert {response.status for response in changes} == {200 if can_change else 401}


@pytest.mark.parametrize(
    ("settings", "key", "status"),
    [
        ({"admin_key": "boss", "backend_api_key": "inner"}, "", 200),
        ({"api_keys": "k", "admin_key": ""}, "k", 401),
        ({"api_keys": "k", "admin_key": "boss"}, "k", 401),
        ({"api_keys": "k", "admin_key": "boss"}, "boss", 200),
    ],
)
async def test_with_callers_keys_the_metrics_need_the_admin_key(lab, settings, key, status):
    proxy = await lab.proxy([await lab.backend()], **settings)
    assert (await proxy.get("/metrics", headers=bearer(key))).status == status


@pytest.mark.parametrize(("given", "hides"), [({}, True), ({"hide_placement": "off"}, False)])
def test_keys_hide_placement_by_default_and_a_reload_leaves_that(tmp_path, given, hides):
    (tmp_path / "keys").write_text("k")
    settings = Settings.from_values({"api_keys_file": tmp_path / "keys"} | given)
    assert settings.hide_placement is settings.reread(settings.files).hide_placement is hides


async def test_cors_allows_only_the_given_origins(lab):
    open_to_all = "access-control-allow-origin: *\r\n"
    backend = await lab.backend(behave=lambda request: request.reply(headers=open_to_all))
    proxy = await lab.proxy([backend], cors_origins="https://app.test", api_keys="k")
    asking = {"Origin": "https://app.test", "Access-Control-Request-Headers": "authorization"}
    preflight = await lab.http.options(f"{proxy.url}/v1/completions", headers=asking)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    for origin, key, allowed in (
        ("https://app.test", "k", ["https://app.test"]),
        ("https://app.test", "wrong", ["https://app.test"]),
        ("https://other.test", "k", []),
    ):
        response = await proxy.post(headers=bearer(key) | {"Origin": origin})
        assert response.headers.getall("Access-Control-Allow-Origin", []) == allowed

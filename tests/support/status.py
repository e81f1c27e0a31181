"""Reads `/admin/status`, with steps that end when the test says so."""

import json

import pytest

ADMIN = {"Authorization": "Bearer key"}


@pytest.fixture(autouse=True)
def steps_end_on_demand(monkeypatch):
    monkeypatch.setattr("lbproxy.admin.status.history.STEP_SECONDS", 3600)


async def status_of(proxy):
    return json.loads((await proxy.get("/admin/status", headers=ADMIN)).body)


async def end_step(proxy):
    await proxy.core.status.history.end_step()
    return await status_of(proxy)

"""Explain's guess at a refusal, against real vLLM: `pytest -m vllm -k explain`."""

import json

import pytest

from tests.admin.bodies import BODIES
from tests.support.lab import chat

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(300)]


async def test_it_foretells_which_bodies_are_refused(fleet):
    proxy = await fleet.proxy(admin_key="key")
    for fields, is_refused in BODIES:
        body = chat(model=proxy.model, max_tokens=1) | fields
        explained = await proxy.post(
            body, "/admin/explain", headers={"Authorization": "Bearer key"}
        )
        assert bool(json.loads(explained.body)["refusal"]) == is_refused, fields
        assert (await proxy.post(body)).status == (400 if is_refused else 200), fields

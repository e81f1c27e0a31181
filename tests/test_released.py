"""What worked with version 0.1.0 goes on working. Later versions may only add to it."""

import asyncio
import json
import os
import re
import shutil
import sys
from pathlib import Path

from lbproxy.fleet.sources.addresses import Options, read_backend_file
from lbproxy.settings import Settings, load_settings
from tests.support.backend import FIXTURES
from tests.support.lab import LBPROXY, chat, clean_environment

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/fixtures/v0.1.0"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
ADMIN = {"Authorization": "Bearer boss"}
USAGE = {"usage": {"prompt_tokens": 3, "completion_tokens": 1}}


async def output_of(*command, **variables):
    process = await asyncio.create_subprocess_exec(
        *command, env=clean_environment(**variables), cwd=ROOT, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode()


def paths(value, path=""):
    """The dotted names of a JSON value's fields."""
    if isinstance(value, dict):
        return {path}.union(*(paths(each, f"{path}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        return {path}.union(*(paths(each, path) for each in value))
    return {path}


async def surface(lab, program):
    """The names that users depend on, as a running program shows them."""
    found = {}
    for command in ("serve", "demo", "simulate"):
        usage = await output_of(*program, command, "--help")
        found[f"flags of {command}"] = set(re.findall(r"(?m)^  (--[\w-]+)", usage))
    played = await output_of(
        *(*program, "simulate", "--trace", RELEASED / "trace.jsonl", "--json"),
        *("--strategy", "examples.own_strategy:SoonestToken"),
    )
    found["simulate --json"] = paths(json.loads(played))

    backend = await lab.backend(behave=lambda request: request.reply(body=USAGE))
    backend.metrics = (FIXTURES / "metrics.txt").read_text()
    proxy = await lab.process([backend], program=program, admin_key="boss", log_format="json")
    found["routes"] = set()
    for route in SURFACE["routes"]:
        method, path = route.split()
        body = chat(backend=backend.url) if method == "POST" else None
        async with lab.http.request(method, proxy.url + path, json=body, headers=ADMIN) as response:
            if response.status == 200:
                found["routes"].add(route)
    await proxy.post({"backend": backend.url}, "/admin/add", headers=ADMIN)
    await proxy.reaches("backend_up", 1)
    response = await proxy.post(headers={"X-Vllm-Priority": "3", "x-session-id": "s"})
    found["response headers"] = {name.lower() for name in response.headers if name[:2] in "x-X-"}
    found["backend's headers"] = {name for name, _ in backend.requests[-1].headers}
    found["error"] = paths(json.loads((await proxy.get("/nowhere")).body))
    found["status"] = paths(json.loads((await proxy.get("/admin/status", headers=ADMIN)).body))
    found["explain"] = paths(
        json.loads((await proxy.post(None, "/admin/explain", headers=ADMIN)).body)
    )
    found["metrics"] = {
        " ".join([sample.name, *sorted(sample.labels)])
        for sample in await proxy.samples()
        if sample.name.startswith("lbproxy_")
    }
    return found


async def test_flags_routes_headers_metrics_and_json_fields_stay(lab):
    found = await surface(lab, LBPROXY)
    lost = {kind: set(names) - found[kind] for kind, names in SURFACE.items() if kind != "defaults"}
    assert {kind: names for kind, names in lost.items() if names} == {}


def test_settings_keep_their_defaults():
    defaults = {name: repr(getattr(Settings(), name)) for name in SURFACE["defaults"]}
    assert defaults == SURFACE["defaults"]


def test_users_files_open_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "config").parent)
    monkeypatch.setattr(os, "environ", clean_environment())
    text = (RELEASED / "dot.env").read_text()
    Path(".env").write_text(text)
    assert [*map(str, load_settings({})[0].backends)] == [
        "http://127.0.0.1:8000",
        "http://127.0.0.1:8001",
    ]

    Path(".env").write_text(re.sub(r"#(LBPROXY_(?!TLS|BACKENDS))", r"\1", text))
    flags = {"backends": "file://config/backends.txt", "api_keys_file": "config/keys.txt"}
    settings, warnings = load_settings(flags)
    assert warnings == []
    assert (settings.no_backend_wait, settings.admin_key) == (300, "change-me-4")
    keys = {"sk-one": "chat", "sk-t#wo": "batch", "sk-three": None, "sk-four": None}
    assert settings.api_keys == keys
    tenants = {name: (t.weight, t.best_priority) for name, t in settings.tenants_file.items()}
    assert tenants == {"chat": (3, -10), "batch": (0.5, 10), "default": (1, 0)}
    assert {str(each): each.options for each in read_backend_file(*settings.backends)} == {
        "http://a.test:8000": Options(),
        "http://b.test:8000": Options(weight=2, models=("llama",)),
        "http://[::1]:8000": Options(ranks=2),
    }


async def test_the_examples_run(lab):
    demo = await lab.process(
        [],
        command=["demo"],
        env={"PYTHONPATH": str(ROOT)},
        strategy="examples.own_strategy:SoonestToken",
        queue_order="examples.own_order:StreamsFirst",
        max_backend_inflight=2,
    )
    streamed, placed = await asyncio.gather(
        *(
            output_of(sys.executable, f"examples/{name}.py", OPENAI_BASE_URL=f"{demo.url}/v1")
            for name in ("stream_chat", "show_placement")
        )
    )
    assert re.search(r"Served by http://127.0.0.1:\d+ \((cache|backlog)\)", streamed)
    assert len(placed.splitlines()) == 19

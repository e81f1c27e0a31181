"""Runs Claude Code, Codex and opencode, each set up from docs/agents.md alone.

They call their makers by default, so this runs only in a network namespace with just loopback:

    unshare -rn sh -c 'ip link set lo up && pytest -m agents'

With `VLLM_URLS`, for a server in that same namespace, each also asks a real model.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from tests.support.engine import fleet
from tests.support.lab import until
from tests.support.writer import SHELLS, Writer, tool_name

pytestmark = [
    pytest.mark.agents,
    pytest.mark.timeout(600),
    pytest.mark.parametrize("agent", ["claude", "codex", "opencode"]),
]
PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text()
COMMANDS = {
    "claude": 'claude -p "$TASK" --allowedTools Bash',
    "codex": 'codex exec --skip-git-repo-check --sandbox danger-full-access "$TASK"',
    "opencode": 'opencode run --title test "$TASK"',
}
OFFLINE = (  # Without a network, these would only time out.
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "OPENCODE_DISABLE_MODELS_FETCH"),
    *("OPENCODE_DISABLE_DEFAULT_PLUGINS", "OPENCODE_DISABLE_AUTOUPDATE"),
)


@pytest.fixture(autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], __doc__


async def run(agent, proxy, model, home, task="Append a line to ran.txt."):
    """Return what the agent prints."""
    section = next(s for s in PAGE.split("\n## ") if s.lower().startswith(agent))
    setup = re.search(r"(?s)```\w+\n(.*?)```", section)[1]
    setup = setup.replace("http://lbproxy:8080", proxy.url).replace("my-model", model)
    if file := re.search(r"In `~/(\S+)`", section):
        (home / file[1]).parent.mkdir(parents=True)
        (home / file[1]).write_text(setup)
        setup = ""
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "FLEET_KEY": "k", "TASK": task}
    process = await asyncio.create_subprocess_shell(
        f"{setup}\n{COMMANDS[agent]}",
        env=variables | dict.fromkeys(OFFLINE, "1"),
        cwd=home,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        output, _ = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output.decode()


class Model(Writer):
    """Calls the agent's shell until it sees a result. `cuts_call` drops the first whole call."""

    def __init__(self, cuts_call):
        super().__init__(cut=self._drop_once_read)
        self.text, self.cuts_call = "Written.", cuts_call

    def __call__(self, request):
        has_result = re.search(
            rb'"tool_result"|"function_call_output"|"role": ?"tool"', request.body
        )
        name = tool_name(request.json)
        self.calls_tool = name in SHELLS and not has_result
        self.arguments = json.dumps({SHELLS.get(name): "echo ran >> ran.txt", "description": "Add"})
        if self.calls_tool and self.cuts_call:
            self.cuts, self.cuts_call = [-1], False
        return super().__call__(request)

    def _drop_once_read(self, request):
        asyncio.get_running_loop().call_later(2, request.drop)  # Time for a tool to run, if it may.


@pytest.mark.parametrize("scenario", ["plain", "cut", "wait"])
async def test_the_task_is_done_and_the_tool_runs_once(lab, tmp_path, agent, scenario):
    model = Model(cuts_call=scenario == "cut")
    backends = await lab.backends(2, behave=model)
    proxy = await lab.proxy(backends, admin_key="boss", stream_keepalive="100ms")
    if scenario == "wait":
        await fleet(proxy, "pause?mode=keep")
    running = asyncio.create_task(run(agent, proxy, "m", tmp_path))
    if scenario == "wait":
        await until(lambda: proxy.metric("queue_depth"))
        reads = len(backends[0].reads)
        await until(lambda: len(backends[0].reads) > reads + 30)  # Several keep-alives.
        await fleet(proxy, "resume")
    assert "Written." in await running
    assert (tmp_path / "ran.txt").read_text() == "ran\n"
    assert await proxy.metric("errors_total", error="client_left") == 0


@pytest.mark.skipif("VLLM_URLS" not in os.environ, reason="needs a real server")
async def test_a_real_model_answers(lab, tmp_path, agent):
    proxy = await lab.process(os.environ["VLLM_URLS"].split(","), health_interval=2)
    model = json.loads((await proxy.get("/v1/models")).body)["data"][0]["id"]
    assert "Paris" in await run(agent, proxy, model, tmp_path, "What is the capital of France?")

"""Try it out: simulated backends, the proxy and a little traffic."""

import argparse
import asyncio
import json
import signal

import uvloop

from lbproxy.core import LocalCore
from lbproxy.flags import add_setting_flags, start_with_settings
from lbproxy.fleet.sources.addresses import parse_target
from lbproxy.observe.logs import configure_logging
from lbproxy.serve import serve
from lbproxy.settings import Settings
from lbproxy.tools.demo.clients import Clients
from lbproxy.tools.demo.controls import Controls
from lbproxy.tools.simulate.engine import EngineSpec
from lbproxy.tools.simulate.server import Condition, SimulatedServer

BACKENDS = 4
READERS = 3
# Small enough for a few dozen agents to fill, and slow enough to be killed in mid-answer.
_ENGINE = EngineSpec(cache_tokens=100_000, slowdown=2.5)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend-only",
        action="store_true",
        help="run just one simulated backend on the host and port, to put a proxy before",
    )
    parser.add_argument(
        "--split",
        action="store_true",
        help="make one backend a prefill backend, and add readers of long documents",
    )
    add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = start_with_settings(args, needs_backends=False)
    uvloop.run(_backend(settings) if args.backend_only else _demo(settings, args.split))
    return 0


async def _backend(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    server = SimulatedServer(EngineSpec(), settings.host, settings.port)
    await server.become(Condition.RUNNING)
    print(f"A simulated backend serves the model 'demo' on port {server.port}", flush=True)
    await stop.wait()
    await server.become(Condition.KILLED)


async def _demo(settings: Settings, split: bool) -> None:
    servers = [SimulatedServer(_ENGINE) for _ in range(BACKENDS)]
    for server in servers:
        await server.become(Condition.RUNNING)
    sources = [f"127.0.0.1:{server.port}" for server in servers]
    sources[-1] += "?role=prefill" if split else ""
    changes: dict[str, object] = {
        "backends": tuple(map(parse_target, sources)),
        "drain_timeout": min(settings.drain_timeout, 2),
    }
    if "health_interval" not in settings.model_fields_set:  # Nobody should wait to see an effect.
        changes["health_interval"] = 1.0
    if "log_level" not in settings.model_fields_set:  # Request lines would bury the instructions.
        changes["log_level"] = "warning"
        configure_logging("warning", settings.log_format)
    settings = settings.model_copy(update=changes).for_demo()
    key = next(iter(settings.api_keys), None)
    core, clients = LocalCore(settings), Clients(key)
    controls = Controls(servers, clients, core.fleet.scheduler)
    core.status.extras["demo"], core.site.change_demo = controls.describe, controls.change

    def on_listening(url: str) -> None:
        url = url.replace("//0.0.0.0", "//127.0.0.1")
        print(_instructions(url, needs_key=key is not None), flush=True)
        clients.start(url, readers=READERS if split else 0)

    try:
        await serve(settings, on_listening, notice=0, core=core)
    finally:
        await clients.close()
        for server in servers:
            await server.become(Condition.KILLED)


def _instructions(url: str, *, needs_key: bool) -> str:
    body = {"model": "demo", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
    key = " -H 'Authorization: Bearer YOUR_KEY'" if needs_key else ""
    return (
        f"lbproxy is running before {BACKENDS} simulated backends, with a little traffic. Try:\n\n"
        f"  curl -i -N {url}/v1/chat/completions{key} -H 'Content-Type: application/json' "
        f"-d '{json.dumps(body)}'\n\n"
        f"Dashboard: {url}/admin/\n"
        "There you can kill a backend, or add agents until the caches overflow. Ctrl-C stops it."
    )

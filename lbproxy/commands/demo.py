"""Try it out: simulated backends, the proxy and a little traffic."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import secrets
import signal

import aiohttp
import uvloop

from lbproxy.commands.options import add_setting_flags, start_with_settings
from lbproxy.commands.serve import serve
from lbproxy.fleet.sources.addresses import parse_target
from lbproxy.observe.logs import configure_logging
from lbproxy.settings import Settings
from lbproxy.sim.server import start_backends

BACKENDS = 4
CHATTERS = 6
_TOPICS = ("astronomy", "baking", "chess", "gardening", "law", "music", "sailing", "taxes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend-only",
        action="store_true",
        help="run just one simulated backend on the host and port, to put a proxy before",
    )
    add_setting_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = start_with_settings(args, needs_backends=False)
    uvloop.run(_backend(settings) if args.backend_only else _demo(settings))
    return 0


async def _backend(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    (runner,) = await start_backends(1, settings.host, settings.port)
    print(
        f"A simulated backend serves the model 'demo' on port {runner.addresses[0][1]}", flush=True
    )
    await stop.wait()
    await runner.cleanup()


async def _demo(settings: Settings) -> None:
    runners = await start_backends(BACKENDS, "127.0.0.1")
    changes: dict[str, object] = {
        "backends": tuple(parse_target(f"127.0.0.1:{r.addresses[0][1]}") for r in runners),
        "drain_timeout": min(settings.drain_timeout, 2),
    }
    if "log_level" not in settings.model_fields_set:  # Request lines would bury the instructions.
        changes["log_level"] = "warning"
        configure_logging("warning", settings.log_format)
    settings = settings.model_copy(update=changes)
    key = next(iter(settings.api_keys), None)
    chatters: list[asyncio.Task[None]] = []

    def on_listening(url: str) -> None:
        url = url.replace("//0.0.0.0", "//127.0.0.1")
        print(_instructions(url, needs_key=key is not None), flush=True)
        chatters.extend(asyncio.create_task(_chatter(url, key)) for _ in range(CHATTERS))

    try:
        await serve(settings, on_listening, notice=0)
    finally:
        for chatter in chatters:
            chatter.cancel()
        await asyncio.gather(*chatters, return_exceptions=True)
        for runner in runners:
            await runner.cleanup()


def _instructions(url: str, *, needs_key: bool) -> str:
    body = {"model": "demo", "stream": True, "messages": [{"role": "user", "content": "Hello"}]}
    key = " -H 'Authorization: Bearer YOUR_KEY'" if needs_key else ""
    return (
        f"lbproxy is running before {BACKENDS} simulated backends, with a little traffic. Try:\n\n"
        f"  curl -i -N {url}/v1/chat/completions{key} -H 'Content-Type: application/json' "
        f"-d '{json.dumps(body)}'\n\n"
        f"Dashboard: {url}/admin/\nCtrl-C stops it."
    )


async def _chatter(url: str, key: str | None) -> None:
    """Hold one conversation after another, each under one of a few long system prompts."""
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(url, headers=headers) as http:
        for turn in itertools.cycle(range(5)):
            if turn == 0:
                system = f"You are an expert on {random.choice(_TOPICS)}. " * 200
                messages = [{"role": "system", "content": system}]
            messages.append(
                {"role": "user", "content": secrets.token_hex(random.randint(200, 2000))}
            )
            body = {"model": "demo", "messages": messages, "max_tokens": random.randint(50, 300)}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            with contextlib.suppress(aiohttp.ClientError):
                # The certificate, if there is one, is not for this address.
                async with http.post("/v1/chat/completions", json=body, ssl=False) as response:
                    await response.read()
            messages.append({"role": "assistant", "content": "A simulated answer."})
            await asyncio.sleep(random.uniform(0.2, 1))

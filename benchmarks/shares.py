"""Gives a real vLLM server a batch job and another tenant's chat, without and with backpressure.

python -m benchmarks.shares URL [--open 40] [--tokens 100] [--seconds 60]

The first third of each run is left out: the job's first requests are sent before a queue shows.
`MAX_QUEUE=0` stands for no backpressure, since nothing may then wait in the proxy.
"""

import argparse
import asyncio
import time
from random import Random
from statistics import fmean

import aiohttp

from benchmarks.processes import start_lbproxy
from benchmarks.turns import words

BATCH, CHAT = "batch", "chat"


async def keep_asking(
    http: aiohttp.ClientSession, model: str, tenant: str, tokens: int, waits: list[float]
) -> None:
    """The job's calls are not streamed. A chat's wait ends with its first token."""
    random = Random()
    while True:
        body = {"model": model, "prompt": words(random, tokens), "max_tokens": 2}
        body |= {"stream": tenant == CHAT, "ignore_eos": True}
        began = time.monotonic()
        async with http.post("/v1/completions", json=body, headers={"x-tenant-id": tenant}) as got:
            await got.content.readany()
            waits.append(time.monotonic() - began)
            await got.read()
        await asyncio.sleep(4 if tenant == CHAT else 0)


async def measure(args: argparse.Namespace, max_queue: int) -> None:
    process, port = await start_lbproxy([args.url], max_queue=max_queue)
    session = aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    )
    batch, chat = list[float](), list[float]()
    with process:
        async with session as http, asyncio.TaskGroup() as tasks:
            model = (await (await http.get("/v1/models")).json())["data"][0]["id"]
            work = [keep_asking(http, model, BATCH, args.tokens, batch) for _ in range(args.open)]
            clients = [*map(tasks.create_task, [*work, keep_asking(http, model, CHAT, 5, chat)])]
            await asyncio.sleep(args.seconds / 3)
            batch.clear()
            chat.clear()
            await asyncio.sleep(seconds := args.seconds * 2 / 3)
            for client in clients:
                client.cancel()
    print(
        f"MAX_QUEUE={max_queue:<6} the job: {len(batch) / seconds:.2f} requests a second;",
        f"{len(chat)} chats: first token mean {fmean(chat):.1f} s, longest {max(chat):.1f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--open", type=int, default=40, help="requests that the job keeps open")
    parser.add_argument("--tokens", type=int, default=100, help="of each of its prompts")
    parser.add_argument("--seconds", type=float, default=60, help="of each run")
    for limit in (0, 10_000):
        asyncio.run(measure(parser.parse_args(), limit))

"""Gives real vLLM servers twice as many conversations as fit, without and with admission.

python -m benchmarks.turns URL... [--tokens 800] [--seconds 180]

Start the servers with a small --kv-cache-memory-bytes. The first third of each run is left out,
since every conversation starts cold. Hits are by vLLM's own counters. Most turns end in a tool's
result; one in seven is typed, after a longer pause.
"""

import argparse
import asyncio
import time
from itertools import count
from random import Random
from statistics import fmean, median

import aiohttp

from benchmarks.processes import start_lbproxy
from lbproxy.vllm.pages import EngineStats, parse_metrics

WORDS = "the of and to in is that for it as was with be by on not he this are or his from at which"
ANSWER_TOKENS, PAUSE_SECONDS = 2, 0.5
TYPED_SHARE, READING_SECONDS = 1 / 7, 5
TOOLS = {"tools": [{"type": "function", "function": {"name": "run"}}], "tool_choice": "none"}
TURNS_KEPT = 4  # Then the history is cut back to its opening, so that the working set holds still.


def words(random: Random, tokens: int) -> str:
    return " ".join(random.choices(WORDS.split(), k=tokens))


async def read_stats(http: aiohttp.ClientSession, urls: list[str]) -> list[EngineStats]:
    return [parse_metrics(await (await http.get(f"{url}/metrics")).read()) for url in urls]


async def converse(
    http: aiohttp.ClientSession, url: str, model: str, tokens: int, turns: list[tuple[float, bool]]
) -> None:
    random = Random()
    messages, is_typed = [{"role": "user", "content": words(random, tokens)}], True
    for number in count(1):
        body = {"model": model, "messages": messages, "max_tokens": ANSWER_TOKENS, **TOOLS}
        began = time.monotonic()
        async with http.post(f"{url}/v1/chat/completions", json=body | {"ignore_eos": True}) as got:
            answer = (await got.json())["choices"][0]["message"]["content"]
        turns.append((time.monotonic() - began, is_typed))
        is_typed = random.random() < TYPED_SHARE
        sender = {"role": "user"} if is_typed else {"role": "tool", "tool_call_id": "1"}
        messages = messages if number % TURNS_KEPT else messages[:1]
        messages += [
            {"role": "assistant", "content": answer},
            sender | {"content": "Go on."},
        ]
        await asyncio.sleep(random.uniform(0, 2 * (READING_SECONDS if is_typed else PAUSE_SECONDS)))


async def measure(args: argparse.Namespace, name: str, **settings: object) -> None:
    process, port = await start_lbproxy(args.urls, None, **settings)
    connector, forever = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    with process:
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=forever, raise_for_status=True
            ) as http,
            asyncio.TaskGroup() as tasks,
        ):
            url, turns = f"http://127.0.0.1:{port}", list[tuple[float, bool]]()
            model = (await (await http.get(f"{url}/v1/models")).json())["data"][0]["id"]
            fit = sum((s.capacity or 0) // args.tokens for s in await read_stats(http, args.urls))
            work = (converse(http, url, model, args.tokens, turns) for _ in range(2 * fit))
            conversations = [*map(tasks.create_task, work)]
            await asyncio.sleep(args.seconds / 3)
            turns.clear()
            before = await read_stats(http, args.urls)
            await asyncio.sleep(args.seconds * 2 / 3)
            after = await read_stats(http, args.urls)
            for task in conversations:
                task.cancel()
    readings = [r for a, b in zip(after, before, strict=True) if (r := a.reading_since(b))]
    hit_rate = sum(r.found for r in readings) / sum(r.queried for r in readings)
    print(f"{name}: {2 * fit} conversations, hit rate {hit_rate:.0%}", flush=True)
    for kind, wanted in (("tools'", False), ("typed", True)):
        times = [seconds for seconds, is_typed in turns if is_typed == wanted]
        spread = (
            f"median {median(times):.1f} s, mean {fmean(times):.1f} s, longest {max(times):.0f} s"
        )
        print(f"  {len(times)} {kind} turns: {spread}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--tokens", type=int, default=800, help="of each conversation")
    parser.add_argument("--seconds", type=float, default=180, help="of each run")
    asyncio.run(measure(parser.parse_args(), "Nothing waits in the proxy", max_queue=0))
    asyncio.run(measure(parser.parse_args(), "Defaults"))

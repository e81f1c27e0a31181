"""Gives real vLLM servers twice as many conversations as fit, with admission off and then on.

python -m benchmarks.turns URL... [--tokens 800] [--seconds 180]

Start the servers with a small --kv-cache-memory-bytes. The first third of each run is left out,
since every conversation starts cold. Hits are by vLLM's own counters.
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
ANSWER_TOKENS, PAUSE_SECONDS = 4, 0.5
TURNS_KEPT = 4  # Then the history is cut back to its opening, so that the working set holds still.


async def read_stats(http: aiohttp.ClientSession, urls: list[str]) -> list[EngineStats]:
    return [parse_metrics(await (await http.get(f"{url}/metrics")).read()) for url in urls]


async def converse(
    http: aiohttp.ClientSession, url: str, model: str, tokens: int, turns: list[tuple[float, float]]
) -> None:
    random = Random()
    opening = " ".join(random.choices(WORDS.split(), k=tokens))
    messages = [{"role": "user", "content": opening}]
    for number in count(1):
        body = {"model": model, "messages": messages, "max_tokens": ANSWER_TOKENS}
        began = time.monotonic()
        async with http.post(f"{url}/v1/chat/completions", json=body | {"ignore_eos": True}) as got:
            answer = (await got.json())["choices"][0]["message"]["content"]
        turns.append((began, time.monotonic()))
        messages = messages if number % TURNS_KEPT else messages[:1]
        messages += [
            {"role": "assistant", "content": answer},
            {"role": "user", "content": "Go on."},
        ]
        await asyncio.sleep(random.uniform(0, 2 * PAUSE_SECONDS))


async def measure(args: argparse.Namespace, max_cache_wait: str) -> None:
    process, port = await start_lbproxy(args.urls, max_cache_wait=max_cache_wait)
    connector, forever = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    with process:
        async with (
            aiohttp.ClientSession(
                connector=connector, timeout=forever, raise_for_status=True
            ) as http,
            asyncio.TaskGroup() as tasks,
        ):
            url, turns = f"http://127.0.0.1:{port}", list[tuple[float, float]]()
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
    times = [end - start for start, end in turns]
    print(
        f"MAX_CACHE_WAIT={max_cache_wait:4} {2 * fit} conversations, hit rate {hit_rate:.0%},",
        f"{len(turns)} turns; a turn's mean {fmean(times):.1f} s, median {median(times):.1f} s,",
        f"longest {max(times):.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--tokens", type=int, default=800, help="of each conversation")
    parser.add_argument("--seconds", type=float, default=180, help="of each run")
    for wait in ("off", "8m"):
        asyncio.run(measure(parser.parse_args(), wait))

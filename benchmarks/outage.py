"""Breaks one of your real vLLM servers in mid-answer, and reports what the `openai` client saw.

    python -m benchmarks.outage http://127.0.0.1:8001 http://127.0.0.1:8002 --model NAME \\
        --fault 'kill -9 1234'

The command must act on the last server. One proxy runs for each of `auto` and `exact`, with default
settings. Each answer is compared with the uncut one, at temperature 0.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import time
from typing import Any

import openai
import uvloop

from benchmarks.client import Client, metric
from benchmarks.processes import start_lbproxy

TOKENS = 48
CUT_AFTER = 12
QUESTIONS = (
    "List three facts about the sky, with a heading.",
    "Write a Python function that adds two numbers.",
    "Repeat this line five times: 🙂🚀🌍",
    "Tell a short story about a fox.",
)


class Answer:
    def __init__(self, question: str) -> None:
        self.question, self.text, self.reason = question, "", None
        self.arrivals: list[float] = []
        self.under_way = asyncio.Event()

    async def fetch(self, url: str, model: str) -> "Answer":
        options: dict[str, Any] = {"max_tokens": TOKENS, "temperature": 0, "stream": True}
        options["extra_body"] = {"min_tokens": TOKENS}
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0) as client:
            messages = [{"role": "user", "content": self.question}]
            with contextlib.suppress(openai.APIError):
                create = client.chat.completions.create
                async for chunk in await create(model=model, messages=messages, **options):
                    self.text += chunk.choices[0].delta.content or ""
                    self.reason = chunk.choices[0].finish_reason
                    self.arrivals.append(time.monotonic())
                    if len(self.arrivals) == CUT_AFTER:
                        self.under_way.set()
        self.under_way.set()
        return self

    @property
    def gap(self) -> float:
        return max(later - earlier for earlier, later in itertools.pairwise(self.arrivals))


async def add_backend(port: int, url: str) -> None:
    client = await Client.connect(port)
    answer = await client.post(json.dumps({"backend": url}).encode(), path="/admin/add")
    client.transport.close()
    if answer.status != 200:
        raise SystemExit(f"{url} was not added: {answer.body!r}")


async def run(servers: list[str], model: str, fault: str) -> None:
    *others, victim = servers
    uncut = await asyncio.gather(*(Answer(each).fetch(victim, model) for each in QUESTIONS))
    answers = {mode: [Answer(each) for each in QUESTIONS] for mode in ("auto", "exact")}
    with contextlib.ExitStack() as stack:
        ports = {}
        for mode in answers:  # The others join once the answers have begun on the victim.
            process, ports[mode] = await start_lbproxy([victim], resume=mode, admin_key="none")
            stack.enter_context(process)
        everyone = [(ports[mode], answer) for mode in answers for answer in answers[mode]]
        fetching = asyncio.gather(*(a.fetch(f"http://127.0.0.1:{p}", model) for p, a in everyone))
        for _, answer in everyone:
            await answer.under_way.wait()
        for port, url in itertools.product(ports.values(), others):
            await add_backend(port, url)
        if await (await asyncio.create_subprocess_shell(fault)).wait():
            raise SystemExit(f"{fault!r} failed")
        await fetching
        for mode, cut in answers.items():
            resumed = await metric(ports[mode], "resumes_total", "resumed")
            whole = sum(answer.reason == "length" for answer in cut)
            equal = sum(a.text == b.text for a, b in zip(cut, uncut, strict=True))
            gap = max(answer.gap for answer in cut)
            print(
                f"{mode}: of {len(cut)}, {resumed:.0f} resumed, {whole} whole, {equal} equal;",
                end="",
            )
            print(f" longest gap {gap:.1f} s, against {max(a.gap for a in uncut):.1f} s uncut")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+")
    parser.add_argument("--model", required=True)
    parser.add_argument("--fault", required=True, help="a shell command")
    uvloop.run(run(**vars(parser.parse_args())))

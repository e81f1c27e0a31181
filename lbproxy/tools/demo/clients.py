"""The demo's traffic: people who chat, and coding agents. Each checks every answer."""

import asyncio
import itertools
import random
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine
from datetime import datetime

import aiohttp
import msgspec

from lbproxy.tools.simulate.server import MODEL, answer_text

PEOPLE = 8
_TOPICS = ("astronomy", "baking", "chess", "gardening", "law", "music", "sailing", "taxes")
_RATE_SECONDS = 15

Messages = list[dict[str, str]]


class Clients:
    """Runs each simulated client as a task, and counts their whole and broken answers."""

    def __init__(self, key: str | None) -> None:
        self.whole = self.broken = 0
        self.has_clock = False
        """Whether the agents' system text starts with the time, which spoils every cache hit."""
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._people: list[asyncio.Task[None]] = []
        self._agents: list[asyncio.Task[None]] = []
        self._finished: deque[tuple[float, int]] = deque()
        self._url = ""

    @property
    def agents(self) -> int:
        return len(self._agents)

    def tokens_per_second(self) -> float:
        while self._finished and self._finished[0][0] < time.monotonic() - _RATE_SECONDS:
            self._finished.popleft()
        return sum(tokens for _, tokens in self._finished) / _RATE_SECONDS

    def start(self, url: str, readers: int) -> None:
        self._url = url
        self._people = [self._client(self._person) for _ in range(PEOPLE)]
        self._people += [self._client(self._reader) for _ in range(readers)]

    def set_agents(self, count: int) -> None:
        while len(self._agents) > count:
            self._agents.pop().cancel()
        self._agents += [self._client(self._agent) for _ in range(count - len(self._agents))]

    async def close(self) -> None:
        for task in (tasks := self._people + self._agents):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _client(
        self, behave: Callable[[aiohttp.ClientSession], Coroutine[None, None, None]]
    ) -> asyncio.Task[None]:
        async def run() -> None:
            patient = aiohttp.ClientTimeout()
            async with aiohttp.ClientSession(
                self._url, headers=self._headers, timeout=patient
            ) as http:
                await behave(http)

        return asyncio.create_task(run())

    async def _person(self, http: aiohttp.ClientSession) -> None:
        """One short conversation after another, each under one of a few long system prompts."""
        for turn in itertools.cycle(range(5)):
            if turn == 0:
                system = f"You are an expert on {random.choice(_TOPICS)}. " * 200
                messages = [{"role": "system", "content": system}]
            await self._turn(http, messages, random.randint(50, 300), random.randint(100, 300))
            await asyncio.sleep(random.uniform(0.2, 1))

    async def _reader(self, http: aiohttp.ClientSession) -> None:
        """One long document after another, each new to every cache."""
        while True:
            await self._turn(http, [], random.randint(5000, 12_000), random.randint(50, 150))
            await asyncio.sleep(random.uniform(0.5, 2))

    async def _agent(self, http: aiohttp.ClientSession) -> None:
        """A long context, sent again with a tool's result after every short answer."""
        await asyncio.sleep(random.uniform(0, 3))
        while True:
            system = {"role": "system", "content": ""}
            messages = [system, {"role": "user", "content": _text(random.randint(8000, 12_000))}]
            for _ in range(random.randint(30, 60)):
                clock = f"It is {datetime.now():%H:%M:%S.%f}. " * self.has_clock
                system["content"] = clock + "You are a coding agent."
                said, answered = random.randint(20, 60), random.randint(20, 60)
                await self._turn(http, messages, said, answered, role="tool")
                await asyncio.sleep(random.uniform(0.3, 1))

    async def _turn(
        self,
        http: aiohttp.ClientSession,
        messages: Messages,
        said: int,
        answered: int,
        role: str = "user",
    ) -> None:
        """`said` and `answered` are in tokens."""
        messages.append({"role": role, "content": _text(said)})
        body = {"model": MODEL, "messages": messages, "max_tokens": answered, "stream": True}
        body["stream_options"] = {"include_usage": True}
        try:
            # The certificate, if there is one, is not for this address.
            async with http.post("/v1/chat/completions", json=body, ssl=False) as response:
                text = _content(await response.read())
        except aiohttp.ClientError:
            text = ""
        if text == answer_text(answered):
            self.whole += 1
            self._finished.append((time.monotonic(), answered))
            self.tokens_per_second()  # Forgets the old ones, though nobody may be looking.
        else:
            self.broken += 1
        messages.append({"role": "assistant", "content": text})


def _text(tokens: int) -> str:
    return secrets.token_hex(2 * tokens)


def _content(stream: bytes) -> str:
    chunks = (
        msgspec.json.decode(line[6:]) for line in stream.split(b"\n") if line[:7] == b"data: {"
    )
    choices = (choice for chunk in chunks for choice in chunk.get("choices", ()))
    return "".join(choice["delta"].get("content") or "" for choice in choices)

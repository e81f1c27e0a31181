"""Splits requests between a prefill and a decode server of your own, both with NixlConnector.

    VLLM_PAIR=http://prefill:8000,http://decode:8000 pytest -m vllm -s -k real_pair

They must have no other clients. If the prefill server runs on this machine, set VLLM_PREFILL_GROUP
to its process group: the last tests then freeze it, and kill it.
"""

import asyncio
import json
import os
import re
import signal
import time
import uuid
from itertools import product
from urllib.request import urlopen

import pytest

from lbproxy.disagg import prefill
from lbproxy.dispatch.contract import Outcome
from lbproxy.fleet.health import State
from tests.support.lab import until
from tests.support.pair import APIS

PAIR, GROUP = os.environ.get("VLLM_PAIR"), int(os.environ.get("VLLM_PREFILL_GROUP", "0"))
pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not PAIR, reason="VLLM_PAIR is not set"),
]
signals = pytest.mark.skipif(not GROUP, reason="VLLM_PREFILL_GROUP is not set")

CASES = list(product(APIS, (False, True)))
PREFILL_HEADER = "x-lbproxy-prefill-backend"
_TEXTS = {
    ("chat", False): lambda whole: whole["choices"][0]["message"]["content"],
    ("chat", True): lambda event: event["choices"][0]["delta"].get("content"),
    ("completions", False): lambda whole: whole["choices"][0]["text"],
    ("completions", True): lambda event: event["choices"][0]["text"],
    ("messages", False): lambda whole: whole["content"][0]["text"],
    ("messages", True): lambda event: event.get("delta", {}).get("text"),
    ("responses", False): lambda whole: whole["output"][0]["content"][0]["text"],
    ("responses", True): lambda event: event.get("delta"),
}


class RealPair:
    async def start(self, lab, **settings):
        self.prefiller, self.decoder = PAIR.split(",")
        sources = [f"{self.prefiller}?role=prefill", self.decoder]
        self.proxy = await lab.proxy(
            sources, split_threshold=50, health_interval=2, log_level="warning", **settings
        )
        self.members = list(self.proxy.core.fleet.members.values())
        await until(lambda: all(member.cards for member in self.members))
        self._http, self._model = lab.http, next(iter(self.members[0].cards))
        return self

    def body(self, api, stream):
        """The right answer depends on the prompt's start, and so on the transferred blocks."""
        text = f"Hi, my name is Agent {uuid.uuid4().int % 10**4}. " + "It is a nice day here. " * 10
        text += "Please greet me by my name. My name is"
        prompt = {
            "completions": {"prompt": text, "max_tokens": 12},
            "responses": {"input": text, "max_output_tokens": 12},
        }.get(api, {"messages": [{"role": "user", "content": text}], "max_tokens": 12})
        return {"model": self._model, "temperature": 0, "stream": stream, **prompt}

    async def ask(self, url, api, body):
        """The text, and whether it came by a split."""
        async with self._http.post(url + APIS[api], json=body) as response:
            raw = await response.text()
        assert response.status == 200, raw
        parts = re.findall(r"(?m)^data: (\{.*)", raw) if body["stream"] else [raw]
        parts = [json.loads(part) for part in parts]
        assert not any(part.get("error") for part in parts), raw
        text = "".join(_TEXTS[api, body["stream"]](part) or "" for part in parts)
        assert text
        return text, PREFILL_HEADER in response.headers

    async def ask_all(self):
        started = time.monotonic()
        asked = (self.ask(self.proxy.url, api, self.body(api, stream)) for api, stream in CASES)
        were_split = [was_split for _, was_split in await asyncio.gather(*asked)]
        outcomes = {str(k): n for k, n in self.proxy.core.fleet.splitter.outcomes.items() if n}
        print(f"\n{len(CASES)} answers in {time.monotonic() - started:.1f} s; so far {outcomes}")
        assert self.members[1].health.state is State.UP
        return were_split

    async def metric(self, url, name):
        async with self._http.get(f"{url}/metrics") as response:
            return float(re.search(rf"\nvllm:{name}\S* (\S+)", await response.text())[1])


@pytest.fixture
async def pair(lab):
    return await RealPair().start(lab)


def between_the_legs(monkeypatch, act):
    read = prefill.handle_in
    monkeypatch.setattr(prefill, "handle_in", lambda reply: (act(), read(reply))[1])


async def test_split_text_equals_unsplit_text(pair):
    for api, stream in CASES:
        body = pair.body(api, stream)
        unsplit, _ = await pair.ask(pair.prefiller, api, body)  # The decoder must not know it yet.
        before = await pair.metric(pair.decoder, "nixl_bytes_transferred_sum")
        assert await pair.ask(pair.proxy.url, api, body) == (unsplit, True)
        pulled = await pair.metric(pair.decoder, "nixl_bytes_transferred_sum") - before
        print(f"\n{api}, {stream=}: {pulled:,.0f} bytes, {unsplit!r}", end="")
        assert pulled > 0


@pytest.mark.parametrize("mode", ["auto", "exact"])
async def test_a_split_stream_is_resumed(lab, mode):
    pair = await RealPair().start(lab, resume=mode)
    body, answers = pair.body("chat", True), pair.proxy.relay._watch.answers
    unsplit, _ = await pair.ask(pair.prefiller, "chat", body)
    asked = asyncio.create_task(pair.ask(pair.proxy.url, "chat", body))
    (await until(lambda: [each for each in answers if each.pieces > 2]))[0].fail(Outcome.DROPPED)
    assert await asked == (unsplit, True)
    await pair.proxy.reaches("resumes_total", 1, outcome="resumed")


async def test_a_client_that_leaves_between_the_legs_has_its_blocks_freed(pair, monkeypatch):
    names = ("nixl_num_kv_expired_reqs_total", "nixl_num_notifications_after_expiry_total")
    before = [await pair.metric(pair.prefiller, name) for name in names]

    def leave():
        with urlopen(f"{pair.prefiller}/metrics") as page:
            usage.append(float(re.search(rb"\nvllm:kv_cache_usage_perc\S* (\S+)", page.read())[1]))
        asyncio.current_task().cancel()

    usage = []
    between_the_legs(monkeypatch, leave)
    await asyncio.gather(pair.proxy.post(pair.body("chat", True)), return_exceptions=True)
    left = time.monotonic()
    assert usage[0] > 0

    async def is_free():
        return not await pair.metric(pair.prefiller, "kv_cache_usage_perc")

    await until(lambda: not pair.members[0].leases)
    await until(is_free)
    print(f"\nFreed after {time.monotonic() - left:.2f} s")
    assert [await pair.metric(pair.prefiller, name) for name in names] == before
    await pair.proxy.reaches("splits_total", 1, outcome="abandoned")


@signals
@pytest.mark.parametrize("moment", ["before the legs", "between the legs"])
async def test_freezing_the_prefill_server_fails_no_request(pair, monkeypatch, moment):
    try:
        if moment == "before the legs":
            os.killpg(GROUP, signal.SIGSTOP)
        between_the_legs(monkeypatch, lambda: os.killpg(GROUP, signal.SIGSTOP))
        assert not any(await pair.ask_all())
    finally:
        monkeypatch.undo()
        os.killpg(GROUP, signal.SIGCONT)
    await until(lambda: pair.members[0].health.state in (State.UP, State.TRIAL))
    assert any(await pair.ask_all())


@signals
async def test_killing_the_prefill_server_fails_no_request(pair, monkeypatch):
    between_the_legs(monkeypatch, lambda: os.killpg(GROUP, signal.SIGKILL))
    assert not any(await pair.ask_all())
    assert not any(await pair.ask_all())

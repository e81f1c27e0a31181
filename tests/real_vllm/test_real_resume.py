"""Cuts real streams at chosen events, in a relay between the proxy and each server.

Run the servers with `--dtype float32`: in bfloat16 a prefill rounds otherwise than a decoding step,
which is enough to tip a close choice of token. The cases with a template of their own need
`--trust-request-chat-template`. `VLLM_THINKER` names a server with a `--reasoning-parser`.
"""

import asyncio
import contextlib
import json
import os

import aiohttp
import pytest

from tests.support.backend import PAGES
from tests.support.engine import fleet as control
from tests.support.lab import until
from tests.support.sdks import ERRORS, Sdks
from tests.support.writer import events_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.vllm,
    pytest.mark.timeout(900),
]

LIST = "List three facts about the sky, with a heading."
CAPITAL = "What is the capital of France?"
TEMPLATE = """
{%- for message in messages -%}
{{ "<|im_start|>" + message.role + "\\n" + CONTENT + "<|im_end|>\\n" }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<|im_start|>assistant\\n" + OPENING }}{%- endif -%}
"""
TRIMS = TEMPLATE.replace("CONTENT", "message.content | trim").replace("OPENING", '""')
# As with Qwen3 and DeepSeek, a new answer follows a thought that earlier ones are shown without.
HIDES = TEMPLATE.replace("CONTENT", 'message.content.split("</think>")[-1]').replace(
    "OPENING", '"<think>Be brief.</think>"'
)


class Relays:
    """The next stream is dropped after `cut_after` events. The server never sees `ignored`."""

    def __init__(self, lab, ignored):
        self.lab, self.ignored, self.cut_after = lab, ignored, None
        self.last_stream = []
        self._tasks = set()

    async def before(self, url):
        def behave(request):
            self._tasks.add(asyncio.create_task(relay(request)))

        async def relay(request):
            with contextlib.suppress(aiohttp.ClientError, RuntimeError):  # As the test ends.
                await self._relay(url, request)

        backend = await self.lab.backend(behave=behave)
        backend.pages = dict.fromkeys(PAGES, behave)
        return backend

    async def _relay(self, url, request):
        headers = [each for each in request.headers if each[0] not in ("host", "content-length")]
        body = {name: value for name, value in request.json.items() if name not in self.ignored}
        options = {"data": json.dumps(body) if request.body else None, "headers": headers}
        async with self.lab.http.request(request.method, url + request.target, **options) as real:
            if real.content_type != "text/event-stream":
                return request.reply(real.status, await real.read())
            cut_after, self.cut_after = self.cut_after, None
            request.open_stream()
            events = self.last_stream = []
            while len(events) != cut_after and (event := await real.content.readuntil(b"\n\n")):
                request.chunks(event)
                events.append(event)
            return request.drop() if len(events) == cut_after else request.end()


async def check_tokens(lab, url, relays, answer):
    """An answer that differs from the uncut one must still be what the model's tokens spell."""
    chunks = events_of(b"".join(relays.last_stream))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    ids = chunks[0].get("prompt_token_ids") or choices[0]["prompt_token_ids"]
    ids = (ids + [each for c in choices for each in c.get("token_ids") or ()])[
        answer.prompt_tokens :
    ]
    async with lab.http.post(
        f"{url}/detokenize", json={"tokens": ids[: answer.output_tokens]}
    ) as r:
        assert (await r.json())["prompt"].startswith(answer.text)


async def cut_everywhere(lab, fleet, urls, route, options, mode="auto", ignored=(), step=2):
    """Return the share of cuts that were resumed."""
    relays = Relays(lab, ignored)
    proxy = await fleet.proxy([await relays.before(url) for url in (urls * 2)[:2]], resume=mode)
    options = {"question": LIST, "limit": 16, "temperature": 0} | options
    async with Sdks(proxy.url, proxy.model) as sdks:
        try:
            uncut = await getattr(sdks, route)(**options)
        except ERRORS as error:
            if "template" not in str(error):
                raise
            pytest.skip("the server does not trust a request's template")
        cuts, equal, resumed = range(len(relays.last_stream) - 1, 1, -step), 0, 0
        for relays.cut_after in cuts:
            try:
                answer = await getattr(sdks, route)(**options)
            except ERRORS:
                assert all(
                    getattr(uncut, kind).startswith(got) for kind, got in sdks.progress.items()
                )
                continue
            resumed, equal = resumed + 1, equal + (answer == uncut)
            if answer != uncut:
                print("differs:", answer)
                assert (answer.prompt_tokens, answer.reasoning) == (uncut.prompt_tokens, "")
                await check_tokens(lab, urls[0], relays, answer)
    print(f"of {len(cuts)} cuts, {resumed} were resumed, and {equal} equal {uncut[:6]}")
    return resumed / len(cuts)


CASES = {
    "chat": ("chat", {}),
    "chat to its end": ("chat", {"question": CAPITAL}),
    "trimming template": ("chat", {"chat_template": TRIMS}),
    "template that hides reasoning": ("chat", {"chat_template": HIDES}),
    "stop": ("chat", {"stop": ["three wishes", ":\n\n1. "]}),
    "logprobs": ("chat", {"logprobs": True}),
    "emoji": ("completion", {"question": "🙂🚀🌍 🙂🚀🌍 🙂🚀🌍 🙂🚀🌍 🙂🚀", "logprobs": 0}),
    "message": ("message", {"system": "Be brief."}),
    "response": ("response", {"store": False}),
}


@pytest.mark.parametrize("case", CASES)
async def test_a_plain_answer_is_resumed_wherever_it_is_cut(lab, fleet, case):
    assert await cut_everywhere(lab, fleet, fleet.urls, *CASES[case]) > 0.7


@pytest.mark.parametrize("case", ["chat", "stop"])
async def test_with_token_ids_it_always_is(lab, fleet, case):
    assert await cut_everywhere(lab, fleet, fleet.urls, *CASES[case], mode="exact") == 1


FLAGS = ("continue_final_message", "add_generation_prompt")


@pytest.mark.parametrize(
    ("ignored", "resumes"),
    [(FLAGS, True), (("kv_transfer_params",), True), ((*FLAGS, "kv_transfer_params"), False)],
    ids=["continue_final_message", "token ids", "both"],
)
async def test_a_server_that_ignores_a_way_to_continue_gives_no_wrong_answer(
    lab, fleet, ignored, resumes
):
    share = await cut_everywhere(lab, fleet, fleet.urls, "chat", {}, ignored=ignored)
    assert (share > 0.5) == resumes


@pytest.mark.skipif("VLLM_THINKER" not in os.environ, reason="needs a reasoning model")
@pytest.mark.parametrize(
    ("mode", "extra"),
    [("exact", {"usage": False}), ("exact", {}), ("auto", {"include_reasoning": False})],
)
async def test_a_reasoning_model_gives_no_wrong_answer(lab, fleet, mode, extra):
    options = {"question": "Hi", "limit": 12} | extra
    urls = [os.environ["VLLM_THINKER"]]
    share = await cut_everywhere(lab, fleet, urls, "chat", options, mode, step=1)
    assert share > 0.5 or extra.get("usage", True)


@pytest.mark.parametrize("route", ["chat", "message", "response"])
async def test_a_pause_never_makes_a_cut_answer_look_finished(lab, fleet, route):
    """It pauses the servers, which needs `VLLM_SERVER_DEV_MODE=1`."""
    proxy = await fleet.proxy(admin_key="boss")
    async with Sdks(proxy.url, proxy.model) as sdks:
        call = asyncio.create_task(getattr(sdks, route)(LIST, limit=200, temperature=0))
        await until(lambda: sdks.progress.get("text"))
        assert (await control(proxy, "pause"))[0] == 200
        try:
            if route == "chat":
                assert (await call).finish == "abort"
            else:
                with pytest.raises(ERRORS, match="administrator"):
                    await call
        finally:
            await control(proxy, "resume")

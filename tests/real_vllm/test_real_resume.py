"""Cuts real streams at chosen events, in a relay between the proxy and each server.

Run the servers with `--dtype float32`. In bfloat16 a prefill rounds otherwise than a decoding step,
which is enough to tip a close choice of token.
"""

import asyncio
import contextlib

import aiohttp
import pytest

from tests.support.backend import PAGES

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.vllm,
    pytest.mark.timeout(900),
]

LIST = [{"role": "user", "content": "List three facts about the sky, with a heading."}]
EMOJI = "🙂🚀🌍 🙂🚀🌍 🙂🚀🌍 🙂🚀🌍 🙂🚀"
COUNT = "one, two, three, four,"


class Relays:
    """The next stream is dropped after `cut_after` events."""

    def __init__(self, lab):
        self.lab, self.cut_after, self.events = lab, None, 0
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
        headers = [(name, value) for name, value in request.headers if name != "host"]
        options = {"data": request.body or None, "headers": headers}
        async with self.lab.http.request(request.method, url + request.target, **options) as real:
            if real.content_type != "text/event-stream":
                return request.reply(real.status, await real.read())
            cut_after, self.cut_after = self.cut_after, None
            request.open_stream()
            self.events = 0
            while self.events != cut_after and (event := await real.content.readuntil(b"\n\n")):
                request.chunks(event)
                self.events += 1
            return request.drop() if self.events == cut_after else request.end()


async def chat(proxy, **options):
    options = {
        "messages": LIST,
        "max_tokens": 16,
        "stream_options": {"include_usage": True},
    } | options
    async with proxy.openai.chat.completions.stream(
        model=proxy.model, temperature=0, **options
    ) as s:
        chunks = [event.chunk async for event in s if event.type == "chunk"]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert sum(bool(choice.delta.role) for choice in choices) == 1
    assert not any(getattr(choice, "token_ids", None) for choice in choices)
    usage, text = chunks[-1].usage, "".join(choice.delta.content or "" for choice in choices)
    return text, choices[-1].finish_reason, usage.prompt_tokens, usage.completion_tokens


async def completion(proxy, **options):
    options |= {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    chunks = [c async for c in await proxy.openai.completions.create(model=proxy.model, **options)]
    choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    text = "".join(choice.text for choice in choices)
    return text, choices[-1].finish_reason, usage.prompt_tokens, usage.completion_tokens


async def message(proxy, **options):
    options = {"model": proxy.model, "messages": LIST, "max_tokens": 16} | options
    async with proxy.anthropic.messages.stream(extra_body={"temperature": 0}, **options) as stream:
        final = await stream.get_final_message()
    usage = final.usage
    prompt = sum(count or 0 for name, count in usage if name.endswith("input_tokens"))
    return "".join(b.text for b in final.content), final.stop_reason, prompt, usage.output_tokens


async def response(proxy, **options):
    options |= {"model": proxy.model, "temperature": 0, "max_output_tokens": 16}
    async with proxy.openai.responses.stream(**options) as stream:
        events = [event async for event in stream]
    final = events[-1].response
    deltas = (event.delta for event in events if event.type == "response.output_text.delta")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (final.id, final.output_text) == (events[0].response.id, "".join(deltas))
    return final.output_text, final.status, final.usage.input_tokens, final.usage.output_tokens


TOOL = {"name": "look", "description": "Looks.", "input_schema": {"type": "object"}}
AGENT = [
    {
        "role": "user",
        "content": [{"type": "text", "text": "Look"}, {"type": "text", "text": "up."}],
    },
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Blue."}]},
    *LIST,
]
CASES = {
    "chat": (chat, {}),
    "chat to its end": (
        chat,
        {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
    ),
    "chat with a stop": (chat, {"stop": ["three wishes", ":\n\n1. "]}),
    "emoji": (completion, {"prompt": EMOJI}),
    "stop": (completion, {"prompt": COUNT, "stop": ["six, eleven", "eight, nine"]}),
    "message": (message, {"system": "Be brief."}),
    "agent": (message, {"messages": AGENT, "tools": [TOOL]}),
    "response": (response, {"input": LIST[0]["content"]}),
    "response to its end": (response, {"input": "What is the capital of France?"}),
}


@pytest.mark.parametrize("mode", ["exact", "auto"])
@pytest.mark.parametrize("case", CASES)
async def test_a_stream_is_whole_wherever_it_is_cut(lab, fleet, case, mode):
    relays, (ask, options) = Relays(lab), CASES[case]
    if mode == "exact" and ask in (message, response):
        pytest.skip("these have no token ids")
    proxy = await fleet.proxy([await relays.before(url) for url in fleet.urls], resume=mode)
    uncut, answers = await ask(proxy, **options), []
    # A response's last events come at once, and a cut among them is not mended.
    last = relays.events - 1 - 4 * (ask is response)
    for cut_after in range(last, 0, -1 if ask is completion else -3):
        relays.cut_after = cut_after
        answers.append(await ask(proxy, **options))
    equal = sum(answer[:2] == uncut[:2] for answer in answers)
    print(f"{case}, {mode}: {equal} of {len(answers)} equal to {uncut}; others:")
    print(*(answer for answer in answers if answer != uncut), sep="\n")
    assert await proxy.metric("resumes_total", outcome="resumed") > len(answers) / 2
    assert {answer[2] for answer in answers} == {uncut[2]}
    assert equal == len(answers) or (mode == "auto" and equal)

"""Runs the real clients through the proxy, before two or more vLLM servers of your own.

    VLLM_URLS=http://gpu-1:8000,http://gpu-2:8000 pytest -m vllm -s

The servers need one model in common, `--enable-prompt-tokens-details`, and a tool-call parser.
The tests of stored responses and adapters are skipped on a fleet without them. Set VLLM_API_KEY if
the servers want a key.
"""

import json
import uuid

import openai
import pytest

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

HELLO = [{"role": "user", "content": "Say hello."}]


async def test_chat_and_completions(fleet):
    proxy = await fleet.proxy()
    options = {"model": proxy.model, "max_tokens": 6, "temperature": 0}
    chat, complete = proxy.openai.chat.completions.create, proxy.openai.completions.create
    assert (await chat(messages=HELLO, **options)).choices[0].message.content
    chunks = [
        chunk.choices[0] async for chunk in await chat(messages=HELLO, stream=True, **options)
    ]
    assert "".join(chunk.delta.content or "" for chunk in chunks)
    assert chunks[-1].finish_reason in ("stop", "length")
    assert (await complete(prompt="One, two,", **options)).choices[0].text
    stream = await complete(prompt="One, two,", stream=True, **options)
    assert "".join([chunk.choices[0].text async for chunk in stream])


async def test_responses(fleet):
    proxy = await fleet.proxy()
    options = {"model": proxy.model, "input": "Say hello.", "max_output_tokens": 16}
    assert (await proxy.openai.responses.create(**options)).output_text
    events = [
        event.type async for event in await proxy.openai.responses.create(stream=True, **options)
    ]
    assert events[0] == "response.created"
    assert "response.output_text.delta" in events
    assert events[-1] in ("response.completed", "response.incomplete")


async def test_messages(fleet):
    proxy = await fleet.proxy()
    options = {"model": proxy.model, "messages": HELLO, "max_tokens": 6}
    assert (await proxy.anthropic.messages.create(**options)).content[0].text
    async with proxy.anthropic.messages.stream(**options) as stream:
        assert await stream.get_final_text()


async def test_a_tool_call(fleet):
    proxy = await fleet.proxy()
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}}
    schema |= {"required": ["city"], "additionalProperties": False}
    answer = await proxy.openai.chat.completions.create(
        model=proxy.model,
        messages=[{"role": "user", "content": "What is the weather in Oslo?"}],
        tools=[
            {
                "type": "function",
                "function": {"name": "weather", "strict": True, "parameters": schema},
            }
        ],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        max_tokens=96,
        temperature=0,
    )
    call = answer.choices[0].message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments)["city"] in ("Oslo", "Lima")) == ("weather", True)


async def test_placing_by_prefix_beats_round_robin_by_vllms_own_count(fleet):
    shares = {}
    for strategy in ("round-robin", "prefix-hash", "adaptive"):
        proxy, cached, total = await fleet.proxy(strategy=strategy), 0, 0
        # One more document than servers, so that taking turns does not keep each on one server.
        texts = [
            f"{uuid.uuid4()} " + "The cat sat on the mat. " * 50 for _ in range(len(fleet.urls) + 1)
        ]
        for question in range(3):
            for text in texts:
                messages = [{"role": "user", "content": f"{text} Question {question}?"}]
                answer = await proxy.openai.chat.completions.create(
                    model=proxy.model, messages=messages, max_tokens=1
                )
                cached += answer.usage.prompt_tokens_details.cached_tokens
                total += answer.usage.prompt_tokens
        shares[strategy] = round(cached / total, 2)
    print("\nshare of prompt tokens cached:", shares)
    assert min(shares["prefix-hash"], shares["adaptive"]) > shares["round-robin"] + 0.1


async def test_a_stored_response_is_found_also_through_another_proxy(fleet):
    first, second = [await fleet.proxy(strategy="round-robin") for _ in range(2)]
    options = {"model": first.model, "max_output_tokens": 16}
    try:
        queued = await first.openai.responses.create(
            model=first.model,
            input="Count to 1000.",
            background=True,
            extra_body={"min_tokens": 500},
        )
    except openai.BadRequestError:
        pytest.skip("the servers need VLLM_ENABLE_RESPONSES_API_STORE=1")
    assert (await second.openai.responses.cancel(queued.id)).status == "cancelled"
    stored = await first.openai.responses.create(input="Say hello.", **options)
    for proxy in (first, second, first, second):
        assert (await proxy.openai.responses.retrieve(stored.id)).output_text == stored.output_text
        follow_up = await proxy.openai.responses.create(
            input="Again.", previous_response_id=stored.id, **options
        )
        assert follow_up.usage.input_tokens > stored.usage.input_tokens
    with pytest.raises(openai.NotFoundError):
        await second.openai.responses.retrieve("resp_unknown")


async def test_an_adapter_is_served_wherever_it_is_loaded(fleet):
    proxy = await fleet.proxy(strategy="round-robin")
    if not (adapter := next((card.id for card in proxy.cards if card.parent), None)):
        pytest.skip("no server has a LoRA adapter")
    for _ in range(2 * len(fleet.urls)):
        answer = await proxy.openai.chat.completions.create(
            model=adapter, messages=HELLO, max_tokens=2
        )
        assert answer.model == adapter
    assert await proxy.metric("retries_total") == 0

"""An answer looks whole to its client only if it is, however it ends."""

import contextlib
import json

import aiohttp
import pytest

from tests.support.backend import DONE, TOKEN
from tests.support.lab import CHAT, chat
from tests.support.writer import COMPLETIONS, MESSAGES, RESPONSES, events_of

FINISHED = b'data: {"id":"c","choices":[{"index":1,"text":"x","finish_reason":"stop"}]}\n\n'


async def read(proxy, body, path=CHAT):
    response, data = await proxy.open(body, path), b""
    with contextlib.suppress(aiohttp.ClientPayloadError):
        async for part in response.content.iter_any():
            data += part
    return data


def event(name, **fields):
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n".encode()


def finish_one(request):
    request.open_stream(FINISHED)
    request.end(DONE)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_the_first_of_two_tool_calls_is_not_whole_in_a_cut_answer(lab, path):
    if path == MESSAGES:
        block = {"type": "tool_use", "id": "1", "name": "Bash", "input": {}}
        end = event("content_block_stop", index=0)
        events = [
            event("message_start", message={"id": "m", "usage": {"input_tokens": 3}}),
            event("content_block_start", index=0, content_block=block),
            event("content_block_delta", index=0, delta={"partial_json": "{}"}),
            end,
            event("content_block_start", index=1, content_block=block),
        ]
    else:
        item = {"type": "function_call", "name": "bash", "arguments": "{}"}
        end = event("response.output_item.done", item=item)
        added = event("response.output_item.added", item=item)
        events = [event("response.created", response={"id": "r"}), added, end, added]

    def behave(request):
        request.open_stream(*events)
        request.drop()

    proxy = await lab.proxy([await lab.backend(behave=behave)])
    data = await read(proxy, chat(stream=True, max_tokens=9), path)
    assert b"event: error" in data
    assert end not in data


@pytest.mark.parametrize("several", [{"prompt": ["a", "b", "c"]}, {"prompt": "a", "n": 3}])
async def test_choices_that_never_finish_were_aborted(lab, several):
    proxy = await lab.proxy([await lab.backend(behave=finish_one)])
    data = await read(proxy, {"model": "m", "stream": True, **several}, COMPLETIONS)
    choices = [choice for chunk in events_of(data) for choice in chunk["choices"]]
    assert {choice["index"]: choice["finish_reason"] for choice in choices} == {
        0: "abort",
        1: "stop",
        2: "abort",
    }


async def test_a_list_that_a_chat_ignores_is_not_taken_for_more_prompts(lab):
    proxy = await lab.proxy([await lab.backend(behave=finish_one)])
    assert await read(proxy, chat(stream=True, n=1, input=["a", "b"])) == FINISHED + DONE


@pytest.mark.parametrize(("stop_reason", "status"), [(None, 502), ("end_turn", 200)])
async def test_a_large_message_is_judged_whole(lab, stop_reason, status):
    body = {"id": "m", "type": "message", "content": [{"type": "text", "text": "x" * 1_500_000}]}
    body |= {"stop_reason": stop_reason, "usage": {"input_tokens": 1, "output_tokens": 9}}
    proxy = await lab.proxy([await lab.backend(behave=lambda request: request.reply(body=body))])
    assert (await proxy.post(chat(max_tokens=9), MESSAGES)).status == status


async def test_a_deadline_after_the_last_event_adds_no_error(lab):
    backend = await lab.backend(behave=lambda request: request.open_stream(TOKEN, DONE))
    proxy = await lab.proxy([backend], request_timeout=0.4)
    assert await (await proxy.open(chat(stream=True))).read() == TOKEN + DONE

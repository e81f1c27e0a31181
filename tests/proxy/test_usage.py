"""The proxy learns what each answer used, and its caller sees only what it asked for."""

import asyncio
import json
import os
import signal
import subprocess

import pytest

from tests.support.backend import DONE, hold, recorded, replay
from tests.support.lab import CHAT, chat, until
from tests.support.writer import COMPLETIONS, TEXT, Writer, encode, events_of

CHUNK = recorded("chat_stream_usage.http").split(b"\n\n")[1] + b"\n\n"


async def tokens(proxy):
    return [await proxy.metric(f"{kind}_tokens_total") for kind in ("prompt", "output")]


@pytest.mark.parametrize(
    "options", [None, {"include_usage": False, "continuous_usage_stats": True}]
)
@pytest.mark.parametrize("extra", [{}, {"include_reasoning": False}])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_usage_is_asked_for_and_kept_from_a_caller_that_did_not(lab, path, extra, options):
    proxy = await lab.proxy([await lab.backend(behave=Writer(one_by_one=True))])
    body = chat() if path == CHAT else {"model": "m", "prompt": "<user>Hello<assistant>"}
    body |= {"stream": True, "stream_options": options, "max_tokens": 99, **extra}
    answer = (await proxy.post(body, path)).body
    assert b"usage" not in answer and all(chunk["choices"] for chunk in events_of(answer))
    assert await tokens(proxy) == [3, len(encode(TEXT)) + 1]
    assert await proxy.metric("estimated_tokens_total") == 0


async def test_the_fingerprint_stays_on_the_last_chunk(lab):
    proxy = await lab.proxy(
        [await lab.backend(behave=replay(recorded("chat_stream_usage.http"), 9))]
    )
    *_, last = events_of((await proxy.post(chat(stream=True))).body)
    assert last["choices"][0]["finish_reason"] and last["system_fingerprint"].startswith("vllm")


LOGPROBS = [{"7": {"logprob": -1, "decoded_token": '"usage":{"prompt_tokens":1}'}}] * 40_000
USED = {"prompt_tokens": 330, "completion_tokens": 4}


@pytest.mark.parametrize(
    ("path", "body", "used"),
    [
        (CHAT, {"usage": USED, "prompt_logprobs": LOGPROBS}, [330, 4]),
        (CHAT, {"usage": USED, "prompt_logprobs": LOGPROBS[:500]}, [330, 4]),
        ("/v2/embed", {"meta": {"billed_units": {"input_tokens": 9, "image_tokens": 0}}}, [9, 0]),
        ("/v2/embed", {"x": LOGPROBS, "meta": {"billed_units": {"input_tokens": 9}}}, [9, 0]),
        ("/rerank", {"usage": {"total_tokens": 12}}, [12, 0]),
    ],
    ids=["3 MB after it", "30 KB after it", "billed units", "large billed units", "only a total"],
)
async def test_usage_is_read_in_an_answer_of_any_size(lab, path, body, used):
    proxy = await lab.proxy([await lab.backend(behave=lambda request: request.reply(body=body))])
    assert json.loads((await proxy.post(chat(), path)).body) == body
    assert await tokens(proxy) == used


async def leave_after(proxy, request, response, events):
    for event in events:
        request.chunks(event)
        await response.content.readuntil(b"\n\n")
    response.close()
    await proxy.reaches("errors_total", 1, error="client_left")


@pytest.mark.parametrize("words", [1, 100])
async def test_a_left_answer_is_estimated_from_its_text_however_it_was_chunked(lab, words):
    proxy = await lab.proxy([await lab.backend(behave=hold)], resume="off")
    opening, request = asyncio.create_task(proxy.open(chat(stream=True))), await lab.arrival()
    request.open_stream(CHUNK)
    response = await opening
    await response.content.readuntil(b"\n\n")
    await leave_after(
        proxy, request, response, [CHUNK.replace(b"Hello", b" the" * words)] * (300 // words)
    )
    assert (await tokens(proxy))[1] == 301


async def test_a_resumed_answer_that_is_then_left_is_billed_for_both_parts(lab):
    writer = Writer(5, 4, cut=lambda r: r.drop() if len(writer.generations) == 1 else None)
    proxy = await lab.proxy(await lab.backends(2, behave=writer))
    response = await proxy.open(chat(stream=True))
    await response.content.readuntil(b" sky")
    await response.content.readuntil(b"\n\n")
    await leave_after(proxy, None, response, [])
    assert await tokens(proxy) == [3, 7]


async def test_the_streams_of_a_worker_that_is_killed_are_billed_under_their_ids(lab):
    backend = await lab.backend(behave=lambda request: request.open_stream(*[CHUNK] * 5))
    proxy = await lab.process([backend], workers=2, stall_timeout=0)
    headers = [{"x-request-id": f"r{number}", "connection": "close"} for number in range(20)]
    responses = await asyncio.gather(*(proxy.open(chat(stream=True), headers=h) for h in headers))
    reads = len(backend.reads)
    await until(lambda: len(backend.reads) > reads + 100)  # Past the workers' next report.
    workers = subprocess.check_output(["pgrep", "-P", str(proxy.process.pid)], text=True)  # noqa: ASYNC221
    for worker in workers.split():
        os.kill(int(worker), signal.SIGKILL)
    await until(lambda: proxy.log.count("error=worker_died") == len(responses))
    assert all(f"id=r{number} " in proxy.log for number in range(20))
    assert await proxy.metric("output_tokens_total") == 20 * 5


async def test_a_request_that_has_waited_goes_with_the_backend_key_of_that_moment(lab, tmp_path):
    (key := tmp_path / "key").write_text("old")
    backend = await lab.backend(behave=hold)
    proxy = await lab.proxy([backend], backend_api_key_file=key, max_backend_inflight=1)
    calls = [proxy.begin(chat(stream=True)), proxy.begin(chat(stream=True))]
    first = await lab.arrival()
    await proxy.reaches("queue_depth", 1)
    key.write_text("new")
    await until(lambda: backend.reads[-1].header("authorization") == ["Bearer new"])
    first.open_stream(CHUNK)
    first.end(DONE)
    assert (await lab.arrival()).header("authorization") == ["Bearer new"]
    for call in calls:
        call.cancel()


@pytest.mark.parametrize("resume", ["auto", "off"])
@pytest.mark.parametrize("is_cut", [False, True])
async def test_the_prompt_of_an_unfinished_stream_is_counted(lab, tmp_path, is_cut, resume):
    (tmp_path / "tenants.toml").write_text("[tenants.a]\n")
    backend, key = await lab.backend(behave=hold), {"authorization": "Bearer k"}
    proxy = await lab.proxy([backend], tenants_file=tmp_path / "tenants.toml", resume=resume)
    body = chat("1" * 400, stream=True, presence_penalty=1)
    opened = asyncio.create_task(proxy.open(body, headers=key))
    (request := await lab.arrival()).open_stream(CHUNK)
    response = await opened
    request.drop() if is_cut else response.close()
    question = await lab.arrival()
    assert (question.target, question.header("authorization")) == ("/tokenize", ["Bearer k"])
    question.reply(200, {"count": 430})
    await proxy.reaches("prompt_tokens_total", 430)


async def test_a_stream_of_token_ids_is_asked_for_its_usage(lab):
    step = b'data: {"choices":[{"index":0,"finish_reason":"length","token_ids":[7]}]}\n\n'
    usage = b'data: {"choices":[],"usage":{"prompt_tokens":31,"completion_tokens":1}}\n\n'
    proxy = await lab.proxy([await lab.backend(behave=hold)])
    body = {"model": "m", "token_ids": [1, 2], "sampling_params": {}, "stream": True}
    opened = asyncio.create_task(proxy.open(body, "/inference/v1/generate"))
    (request := await lab.arrival()).open_stream(step)
    response = await opened
    request.end(usage, DONE)
    assert request.json["stream_options"] == {"include_usage": True}
    assert await response.read() == step + DONE
    await proxy.reaches("prompt_tokens_total", 31)

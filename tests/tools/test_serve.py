import asyncio
import json
import os
import re
import signal

import aiohttp
import pytest

from tests.support.backend import DONE, TOKEN, answer, hold, recorded, replay
from tests.support.lab import LBPROXY, chat, until


async def with_open_stream(lab, **settings):
    proxy = await lab.process([await lab.backend(behave=hold)], **settings)
    opening = asyncio.create_task(proxy.open(chat(stream=True)))
    request = await lab.arrival()
    request.open_stream(TOKEN)
    request.backend.behave = answer
    return proxy, request, await opening


async def gives(status, call):
    async def reached():
        return (await call()).status == status

    await until(reached)


@pytest.mark.parametrize("workers", [1, 2])
async def test_sigterm_fails_ready_serves_on_for_a_while_and_lets_streams_finish(lab, workers):
    proxy, request, response = await with_open_stream(lab, workers=workers)
    proxy.process.terminate()
    await gives(503, lambda: proxy.get("/ready"))
    assert ((await proxy.get("/health")).status, (await proxy.post()).status) == (200, 200)
    await gives(503, proxy.post)
    assert {(await proxy.get("/ready")).status for _ in range(10)} == {503}
    request.end(DONE)
    assert await response.read() == TOKEN + DONE
    assert await proxy.process.wait() == 0
    assert "Traceback" not in proxy.log


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("hurry", ["timeout", "second signal"])
async def test_a_drain_that_is_cut_short_ends_streams_with_an_error(lab, hurry, workers):
    timeout = 0.2 if hurry == "timeout" else 600
    proxy, _, response = await with_open_stream(lab, drain_timeout=timeout, workers=workers)
    proxy.process.terminate()
    if hurry == "second signal":
        await until(lambda: "Draining" in proxy.log)
        proxy.process.send_signal(signal.SIGINT)
    assert await proxy.process.wait() == 0
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    assert "error=shutting_down" in proxy.log


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_each_request_gets_one_log_line_with_no_prompt_or_key(lab, log_format):
    backend = await lab.backend(behave=replay(recorded("chat_stream_usage.http"), 999))
    keys = {"api_keys": "acme:secret-1", "backend_api_key": "secret-2", "admin_key": "secret-3"}
    proxy = await lab.process([backend], log_format=log_format, **keys)
    assert re.search(rf"strategy adaptive and backends {backend.url}", proxy.log)
    start, headers = len(proxy.log), {"Authorization": "Bearer secret-1"}
    await proxy.post(chat("secret prompt", stream=True), headers=headers)
    await proxy.post(chat(model="a\nforged status=200\u2028\ud83c"), headers=headers)
    await proxy.post(path="/v1/completions?key=secret-4")
    reader, _writer = await proxy.raw(b"GET / HTTP/1.1\r\nAuthorization: Bearer secret-1\0\r\n\r\n")
    await reader.read()
    pages = [await proxy.get("/metrics")]
    pages.append(await proxy.get("/admin/status", headers={"Authorization": "Bearer secret-3"}))
    await until(lambda: "bad_request" in proxy.log)
    lines = proxy.log[start:].splitlines()
    assert len(lines) == 4
    assert "secret" not in proxy.log + "".join(page.body.decode() for page in pages)
    if log_format == "json":
        fields = {name: str(value) for name, value in json.loads(lines[0]).items()}
        assert all(json.loads(line)["level"] for line in proxy.log.splitlines())
    else:
        fields = dict(re.findall(r"(\w+)=(\S+)", lines[0]))
    expected = {"model": "m", "tenant": "acme", "backend": backend.url, "status": "200"}
    expected |= {"reason": "ring", "prompt_tokens": "32", "output_tokens": "4"}
    assert expected.items() <= fields.items()
    assert float(fields["ttft"]) <= float(fields["duration"])


async def test_the_trace_file_is_written_and_can_be_simulated(lab, tmp_path, lbproxy):
    trace = tmp_path / "trace.jsonl"
    proxy = await lab.process([await lab.backend()], trace_file=trace)
    for number in range(4):
        await proxy.where(chat("private " * 1000 + str(number), stream=True))
    await until(lambda: trace.read_text().count("\n") == 4)
    assert "private" not in trace.read_text()
    run = await lbproxy("simulate", "--trace", trace, "--strategy", "adaptive", "--json")
    assert json.loads(run.stdout)[0]["strategy"] == "adaptive"


async def test_the_demo_needs_nothing_and_its_curl_line_works(lab):
    proxy = await lab.process([], command=("demo",))
    body = re.search(r"curl .* -d '(.*)'", proxy.log)[1]
    assert (await proxy.post(json.loads(body) | {"max_tokens": 3})).body.endswith(DONE)

    async def has_traffic():
        return await proxy.metric("route_decisions_total") > 3

    await until(has_traffic)
    proxy.process.send_signal(signal.SIGINT)
    assert await proxy.process.wait() == 0
    assert "Traceback" not in proxy.log


async def test_bad_settings_exit_2_with_a_line_for_each(lab, lbproxy):
    run = await lbproxy("serve", "--port", "x", LBPROXY_STRATEGY="best", LBPROXY_API_KEYS=":secret")
    names = sorted(line.partition(":")[0] for line in run.stderr.splitlines())
    assert names == [f"LBPROXY_{name}" for name in ("API_KEYS", "BACKENDS", "PORT", "STRATEGY")]
    assert (run.code, "secret" in run.stderr) == (2, False)
    taken = await lab.backend()
    run = await lbproxy("serve", "--backends", taken.url, "--port", taken.port, "--workers", 2)
    assert (run.code, len(run.stderr.splitlines()), "LBPROXY_PORT" in run.stderr) == (2, 1, True)


async def test_the_version_is_printed(lbproxy):
    assert re.fullmatch(r"lbproxy \d+\.\d+\.\d+\n", (await lbproxy("--version")).stdout)


async def test_a_drain_waits_for_a_client_to_take_the_end_of_its_answer(lab):
    body = b"data: %b\n\n%b" % (b"a" * (30 << 20), DONE)
    proxy = await lab.proxy([await lab.backend(behave=replay(body, len(body)))])
    response = await proxy.open(chat(stream=True))
    drained = asyncio.create_task(proxy.relay.drain(0, 600))
    await gives(503, lambda: proxy.get("/ready"))
    assert not drained.done()
    assert await response.read() == body
    await drained


async def test_a_request_id_cannot_forge_fields_in_the_log(lab):
    proxy = await lab.process([await lab.backend()])
    await proxy.post(headers={"x-request-id": '"a'})
    await until(lambda: 'request id="\\"a" route=' in proxy.log)


async def test_a_log_that_nobody_reads_costs_lines_and_nothing_else(lab, tmp_path):
    os.mkfifo(pipe := tmp_path / "stderr")
    with open(os.open(pipe, os.O_RDWR), "rb") as log:  # noqa: ASYNC230
        small = "from lbproxy.observe import logs; logs.MAX_UNWRITTEN_BYTES = 1000"
        (tmp_path / "sitecustomize.py").write_text(small)
        script = f'(head -n 2 {pipe} &); exec "$@" 2>{pipe}'
        proxy = await lab.process(
            [await lab.backend()],
            program=("sh", "-c", script, "sh", *LBPROXY),
            env={"PYTHONPATH": str(tmp_path)},
            drain_timeout=0,
        )
        while not await proxy.metric("log_lines_dropped_total"):
            calls = [proxy.where(headers={"x-request-id": "a" * 128}) for _ in range(100)]
            await asyncio.gather(*calls)
        proxy.process.terminate()
        assert await proxy.process.wait() == 0
        assert b" request id=" in log.read1()


async def test_during_a_drain_a_streams_head_says_that_its_connection_will_close(lab):
    proxy = await lab.process([await lab.backend()])
    proxy.process.terminate()
    await gives(503, lambda: proxy.get("/ready"))
    response = await proxy.post(chat(stream=True))
    assert (response.body, response.headers.get("Connection")) == (TOKEN + DONE, "close")

"""A backend that costs next to nothing: `python -m benchmarks.standin TOKEN_GAP PORT...`.

It answers with `max_tokens` events, one every TOKEN_GAP seconds. `GET /mode/NAME` makes it fail.
Given a `seed`, its words count up from there, or from the last token id of its prompt. A word is a
number, which is also its token id.
"""

import asyncio
import json
import re
import sys
from typing import Any

import httptools
import uvloop

EVENT = (
    b'data: {"id":"chatcmpl-0123456789abcdef","object":"chat.completion.chunk","created":1,'
    b'"model":"m","choices":[{"index":0,"delta":{"content":" word"},"logprobs":null,'
    b'"finish_reason":null,"token_ids":null}]}\n\n'
)
WORDS = [EVENT.replace(b" word", word) for word in (b" word", b"words", b"-word", b"word,")]
LAST = EVENT.replace(b" word", b"").replace(b'null,"token', b'"length","token')
ROLE = EVENT.replace(b'"content":" word"', b'"role":"assistant","content":""')
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":250,"completion_tokens":50}}\n\n'
DONE = b"data: [DONE]\n\n"
DIED = b'data: {"error":{"message":"The engine died.","code":500}}\n\n'
ANSWER = (
    b'{"id":"chatcmpl-0123456789abcdef","object":"chat.completion","created":1,"model":"m",'
    b'"choices":[{"index":0,"message":{"role":"assistant","content":"%b"},"finish_reason":"stop"}],'
    b'"usage":{"prompt_tokens":250,"completion_tokens":50,"total_tokens":300}}' % (b"words " * 50)
)
BURST = 10_000  # Asked for so many events or more, it sends them at once, to outrun a slow client.
_FILLER = b'vllm:request_latency_seconds_bucket{engine="0",le="0.5",model_name="m"} 1.0\n' * 1000
_METRICS = (
    b'vllm:cache_config_info{block_size="16",num_gpu_blocks="25000"} 1\n'
    b"vllm:generation_tokens_total %d\n" + _FILLER  # A real page is about as long.
)
_MODELS = b'{"object":"list","data":[{"id":"m","object":"model","owned_by":"vllm"}]}'
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_MAX_TOKENS = re.compile(rb'"max_tokens": ?(\d+)')
_SEED = re.compile(rb'"seed":(\d+)')
_REFUSALS = {
    "401": b"Unauthorized",
    "404": b"The model does not exist.",
    "500": b"No.",
    "503": b"No.",
}


class Engine:
    def __init__(self, gap: float) -> None:
        self.mode, self.tokens = "sound", 0
        # Streams take turns over the gap, as those of separate GPUs would.
        self.slots: list[set[Connection]] = [set() for _ in range(max(1, round(gap / 0.002)))]
        self._gap = gap

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time()
        while True:
            for slot in self.slots:
                due = max(due, loop.time() - 0.1) + self._gap / len(self.slots)
                await asyncio.sleep(due - loop.time())
                if self.mode != "frozen":
                    for connection in list(slot):
                        connection.step()


class Connection(asyncio.Protocol):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._parser = engine, httptools.HttpRequestParser(self)
        self._slot = engine.slots[hash(self) % len(engine.slots)]
        self._url, self._parts = b"", list[bytes]()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._slot.discard(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._transport.close()

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        url, body, engine = self._url, b"".join(self._parts), self._engine
        self._url, self._parts = b"", []
        if url.endswith(b"/completions"):
            self._body = body
            # Its options are at one end or the other.
            self._generate(body[:2000] + body[-2000:])
        elif url == b"/tokenize":
            words = json.loads(body)["prompt"].split()
            self._reply(200, json.dumps({"tokens": [*map(int, words)]}).encode())
        elif url == b"/detokenize":
            text = "".join(f" {token}" for token in json.loads(body)["tokens"])
            self._reply(200, json.dumps({"prompt": text}).encode())
        elif url.startswith(b"/mode/"):
            engine.mode = url[6:].decode()
            self._reply(200, b"")
        elif url == b"/metrics":
            self._reply(200, _METRICS % engine.tokens)
        else:
            page = {b"/health": b"", b"/v1/models": _MODELS}.get(url)
            self._reply(404 if page is None else 200, page or b"")

    def _generate(self, ends: bytes) -> None:
        mode, limit, seed = self._engine.mode, _MAX_TOKENS.search(ends), _SEED.search(ends)
        self._left, self._stream = int(limit[1]) if limit else 1, b'"stream":true' in ends
        self._word = int(seed[1]) if seed else None
        self._words, self._event, self._answer = WORDS, EVENT, ANSWER
        self._usage = USAGE if re.search(rb'"include_usage": ?true', ends) else b""
        if mode in _REFUSALS:
            self._reply(int(mode), b'{"error":{"message":"%b"}}' % _REFUSALS[mode])
            return
        if self._stream:
            self._transport.write(_STREAM_HEAD)
        if b'"return_token_ids"' in ends or b"prompt_token_ids" in self._body[:8000]:
            self._show_token_ids(json.loads(self._body))
        self._slot.add(self)
        if mode != "frozen" and not self._stream:
            self.step()

    def _show_token_ids(self, request: dict[str, Any]) -> None:
        given = request.get("kv_transfer_params", {}).get("prompt_token_ids")
        prompt = given or [0] * (len(request["messages"][0]["content"]) // 4)
        self._word = prompt[-1] or self._word
        self._words = [each.replace(b'_ids":null', b'_ids":[12345]') for each in WORDS]
        self._event = EVENT.replace(b'_ids":null', b'_ids":[word]')
        field = b',"prompt_token_ids":%b}' % json.dumps(prompt, separators=(",", ":")).encode()
        self._answer = ANSWER[:-1] + field
        if self._stream:
            role = ROLE.removesuffix(b"}\n\n") + field + b"\n\n"
            self._transport.write(b"%x\r\n%b\r\n" % (len(role), role))

    def step(self) -> None:
        mode = self._engine.mode
        self._engine.tokens += 1
        if mode == "dropping" or self._transport.is_closing():
            self._transport.abort()
        elif not self._stream:
            self._reply(*((500, DIED[6:]) if mode == "dying" else (200, self._answer)))
        else:
            data = (
                DIED if mode == "dying" else self._events(self._left if self._left >= BURST else 1)
            )
            if self._left and mode != "dying":
                self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
                return
            data += DONE if mode == "dying" else LAST + self._usage + DONE
            self._transport.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data))
        self._slot.discard(self)

    def _events(self, count: int) -> bytes:
        self._left -= count
        if self._word is None:
            return self._words[self._left % len(WORDS)] * count
        self._word += count
        words = range(self._word - count + 1, self._word + 1)
        return b"".join(self._event.replace(b"word", b"%d" % word) for word in words)

    def _reply(self, status: int, body: bytes) -> None:
        head = (
            b"HTTP/1.1 %d X\r\ndate: Fri, 01 Jan 2027 00:00:00 GMT\r\nserver: uvicorn\r\n" % status
        )
        self._transport.write(
            b"%bcontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
            % (head, len(body), body)
        )


async def serve(gap: float, ports: list[int]) -> None:
    engine, loop = Engine(gap), asyncio.get_running_loop()
    for port in ports:
        await loop.create_server(lambda: Connection(engine), "127.0.0.1", port, backlog=8192)
    await engine.run()


if __name__ == "__main__":
    uvloop.run(serve(float(sys.argv[1]), [int(port) for port in sys.argv[2:]]))

"""Simulated vLLM servers on real sockets, for the demo."""

import asyncio
import time
import uuid
from enum import StrEnum
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lbproxy.tools.simulate.connector import Connector
from lbproxy.tools.simulate.engine import Engine, EngineSpec, Sequence
from lbproxy.vllm.decode import decode_object
from lbproxy.vllm.prompt_hash import describe

MODEL = "demo"
MAX_MODEL_LEN = 131_072
_BLOCK_TOKENS = 16
_ANSWER = "This answer comes from a simulated vLLM server, which has no model to run. "
_WORDS = [word + " " for word in _ANSWER.split()]  # One token each, and no two alike.
_IDS = {word.strip(): number for number, word in enumerate(_WORDS, 1)}  # All other tokens are 0.


def answer_text(tokens: int, start: int = 0) -> str:
    return "".join(_WORDS[position % len(_WORDS)] for position in range(start, start + tokens))


class Condition(StrEnum):
    """What has been done to a simulated server."""

    RUNNING = "running"
    FROZEN = "frozen"  # As after SIGSTOP: connections are accepted and stay open, in silence.
    KILLED = "killed"  # As after SIGKILL. It comes back on the same port, with an empty cache.


class SimulatedServer:
    """A simulated vLLM server on a port. It starts out killed. Port 0 stands for a free one."""

    def __init__(self, spec: EngineSpec, host: str = "127.0.0.1", port: int = 0) -> None:
        self.condition, self.port = Condition.KILLED, port
        self._spec, self._host = spec, host
        self._runner: web.AppRunner | None = None
        self._thawed = asyncio.Event()

    async def become(self, condition: Condition) -> None:
        if condition is Condition.KILLED:
            await self._kill()
        elif self._runner is None:
            await self._start()
        (self._thawed.clear if condition is Condition.FROZEN else self._thawed.set)()
        self.condition = condition

    async def _start(self) -> None:
        application = _Process(self._spec, self._thawed).application()
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, self._host, self.port).start()
        self._runner, self.port = runner, runner.addresses[0][1]

    async def _kill(self) -> None:
        runner, self._runner = self._runner, None
        if runner and runner.server:
            for site in runner.sites:
                await site.stop()
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()


class _Process:
    """One life of a server: its routes, its engine and its cache."""

    def __init__(self, spec: EngineSpec, thawed: asyncio.Event) -> None:
        self._stepped, self._thawed = asyncio.Event(), thawed
        self._engine = Engine(asyncio.get_running_loop(), spec, self._wake_requests)
        self._connector, self._started = Connector(self._engine, thawed), time.time()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=64 << 20, middlewares=[self._unless_frozen])
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.on_cleanup.append(self._connector.die)
        return app

    @web.middleware
    async def _unless_frozen(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        await self._thawed.wait()
        response = await handler(request)
        await self._thawed.wait()
        return response

    def _wake_requests(self) -> None:
        self._stepped.set()
        self._stepped.clear()

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        fields, chat = await decode_object(await request.read()) or {}, "chat" in request.path
        if not fields.get(needed := "messages" if chat else "prompt"):
            return _error(400, "BadRequestError", f"The body must be JSON with `{needed}`.")
        prompt = describe(fields, prefix_chars=0)
        transfer = given if isinstance(given := fields.get("kv_transfer_params"), dict) else {}
        if prompt.model not in (MODEL, None):
            self._connector.free(transfer)
            return _error(404, "NotFoundError", f"The model `{prompt.model}` does not exist.")
        ids = _given_ids(fields) or [0] * prompt.tokens * bool(fields.get("return_token_ids"))
        start = len(ids) - ids.count(0)  # The answer so far.
        sequence = Sequence(prompt, prompt.max_tokens or 2 * len(_WORDS) - start)
        if prompt.tokens + sequence.output_tokens > MAX_MODEL_LEN:
            limit = f"This model's maximum context length is {MAX_MODEL_LEN} tokens."
            return _error(400, "BadRequestError", limit)
        handle = None
        if transfer.get("do_remote_decode"):
            sequence, handle = self._connector.leg(prompt)
        elif transfer.get("do_remote_prefill") and not await self._connector.pull(
            transfer, sequence
        ):
            return _error(500, "InternalServerError", "Internal server error")
        reply = _Reply(sequence, chat, start, ids if fields.get("return_token_ids") else None)
        self._engine.submit(sequence)
        try:
            if prompt.stream:
                options = fields.get("stream_options")
                with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
                return await self._stream(request, sequence, reply, with_usage)
            while not sequence.over:
                await self._stepped.wait()
            return web.json_response(reply.whole() | {"kv_transfer_params": handle})
        finally:
            self._engine.abort(sequence)

    async def _stream(
        self, request: web.Request, sequence: Sequence, reply: "_Reply", with_usage: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        try:
            await response.prepare(request)
            for position in range(sequence.output_tokens):
                while self._engine.generated(sequence) <= position:
                    await self._stepped.wait()
                await self._thawed.wait()
                await response.write(_event(reply.chunk(position)))
            if with_usage:
                await response.write(_event(reply.usage_chunk()))
            await response.write_eof(b"data: [DONE]\n\n")
        except ConnectionError:
            pass  # The client has left.
        return response

    async def _tokenize(self, request: web.Request) -> web.Response:
        fields = await decode_object(await request.read()) or {}
        text = fields.get("prompt")
        if isinstance(text, str):
            ids = [_IDS.get(word, 0) for word in text.split()]
        else:
            ids = [0] * describe(fields, 0).tokens
        return web.json_response({"count": len(ids), "max_model_len": MAX_MODEL_LEN, "tokens": ids})

    async def _detokenize(self, request: web.Request) -> web.Response:
        ids = _given_ids(
            {"prompt": (await decode_object(await request.read()) or {}).get("tokens")}
        )
        if ids is None:
            return _error(400, "BadRequestError", "The body must be JSON with `tokens`.")
        words = (_WORDS[each - 1] if 0 < each <= len(_WORDS) else "? " for each in ids)
        return web.json_response({"prompt": "".join(words)})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": MODEL, "object": "model", "created": int(self._started), "owned_by": "vllm"}
        extras = {"root": MODEL, "parent": None, "max_model_len": MAX_MODEL_LEN}
        return web.json_response({"object": "list", "data": [card | extras]})

    async def _metrics(self, _: web.Request) -> web.Response:
        engine, cache = self._engine, self._engine.cache
        model = f'{{engine="0",model_name="{MODEL}"}}'
        blocks = f'num_gpu_blocks="{cache.capacity // _BLOCK_TOKENS}"'
        config = (
            f'{{block_size="{_BLOCK_TOKENS}",enable_prefix_caching="True",engine="0",{blocks}}}'
        )
        samples = [
            ("process_start_time_seconds", "", self._started),
            ("vllm:cache_config_info", config, 1),
            ("vllm:num_requests_running", model, engine.running),
            ("vllm:num_requests_waiting", model, len(engine.waiting)),
            ("vllm:kv_cache_usage_perc", model, cache.pinned_tokens / cache.capacity),
            ("vllm:prompt_tokens_total", model, engine.prompt_tokens),
            ("vllm:generation_tokens_total", model, engine.generated_tokens),
            ("vllm:prefix_cache_queries_total", model, engine.prompt_tokens),
            ("vllm:prefix_cache_hits_total", model, engine.cached_tokens),
        ]
        if pulled := self._connector.pulled_bytes:
            samples.append(("vllm:nixl_bytes_transferred_sum", model, pulled))
        lines = []
        for name, labels, value in samples:
            kind = "counter" if name.endswith("_total") else "gauge"
            lines.append(f"# TYPE {name} {kind}\n{name}{labels} {float(value)}\n")
        return web.Response(text="".join(lines))


class _Reply:
    """The bodies of one answer, in the shape of a chat completion or of a plain one."""

    def __init__(
        self, sequence: Sequence, chat: bool, start: int, prompt_ids: list[int] | None
    ) -> None:
        """With `prompt_ids`, it shows token ids too."""
        self._prompt_ids = prompt_ids
        self._sequence, self._chat, self._start = sequence, chat, start
        self._id = f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._finish_reason = "length" if sequence.prompt.max_tokens else "stop"

    def whole(self) -> dict[str, Any]:
        text = answer_text(self._sequence.output_tokens, self._start)
        message = {"role": "assistant", "content": text}
        choice = self._choice({"message": message} if self._chat else {"text": text}, True)
        body = self._body("chat.completion", [choice]) | self._usage()
        return self._with_ids(body, text, is_first=True)

    def chunk(self, position: int) -> dict[str, Any]:
        text = answer_text(1, self._start + position)
        delta = {"content": text} if position else {"role": "assistant", "content": text}
        last = position == self._sequence.output_tokens - 1
        choice = self._choice({"delta": delta} if self._chat else {"text": text}, last)
        return self._with_ids(self._body("chat.completion.chunk", [choice]), text, not position)

    def usage_chunk(self) -> dict[str, Any]:
        return self._body("chat.completion.chunk", []) | self._usage()

    def _with_ids(self, body: dict[str, Any], text: str, is_first: bool) -> dict[str, Any]:
        if self._prompt_ids is not None:
            (choice,) = body["choices"]
            choice["token_ids"] = [_IDS[word] for word in text.split()]
            if is_first:  # vLLM puts a chat's beside its choices, and a completion's inside.
                (body if self._chat else choice)["prompt_token_ids"] = self._prompt_ids
        return body

    def _choice(self, content: dict[str, Any], last: bool) -> dict[str, Any]:
        finish_reason = self._finish_reason if last else None
        return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}

    def _body(self, chat_kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = chat_kind if self._chat else "text_completion"
        head = {"id": self._id, "object": kind, "created": self._created, "model": MODEL}
        return {**head, "choices": choices}

    def _usage(self) -> dict[str, Any]:
        prompt, output = self._sequence.prompt.tokens, self._sequence.output_tokens
        usage = {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": self._sequence.cached_tokens},
        }
        return {"usage": usage}


def _given_ids(fields: dict[str, Any]) -> list[int] | None:
    """The prompt as token ids, which is how the proxy asks for the rest of a cut answer."""
    match fields:
        case {"kv_transfer_params": {"prompt_token_ids": list(ids)}} | {"prompt": list(ids)}:
            return ids if all(type(each) is int for each in ids) else None
    return None


def _event(body: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(body)


def _error(status: int, kind: str, message: str) -> web.Response:
    error = {"message": message, "type": kind, "param": None, "code": status}
    return web.json_response({"error": error}, status=status)

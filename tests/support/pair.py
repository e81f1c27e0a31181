"""Prefill and decode servers with NixlConnector, which answer as the recorded pair did.

Like the real ones they check nothing: a decoder answers for whatever the handle's blocks hold.
"""

import json
from collections import Counter
from itertools import count

from tests.support.backend import FIXTURES, recorded

APIS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
}
_STREAMS = {"chat": "chat_stream_usage.http"}


def long_body(api="chat", mark="", words=3000, **fields):
    text = f"{mark} " + "word " * words
    prompt = {"completions": {"prompt": text}, "responses": {"input": text}}
    return {
        "model": "m",
        **prompt.get(api, {"messages": [{"role": "user", "content": text}]}),
        **fields,
    }


def prompt_of(request):
    return json.dumps([request.json.get(name) for name in ("messages", "prompt", "input")])


def handle_of(request):
    return request.json.get("kv_transfer_params")


def api_of(request):
    return next(api for api, path in APIS.items() if request.target == path)


def play(request, name):
    """Answer with a recorded status and body."""
    head, body = (FIXTURES / name).read_bytes().split(b"\r\n\r\n", 1)
    if b"text/event-stream" not in head:
        return request.reply(int(head.split()[1]), body)
    request.open_stream(*(event + b"\n\n" for event in body.split(b"\n\n") if event))
    return request.drop() if name == "failed_transfer_responses_stream.http" else request.end()


class Pair:
    """What passes between any number of servers. Give a backend `prefill` or `decode` to behave."""

    def __init__(self):
        self.pinned = {}  # The prompt in each handle's blocks, by the handle's id.
        self.received = Counter()  # How often each handle has reached a decoder.
        self.pulled, self.freed, self.misread = [], [], []
        self.checks_model = True  # False stands for VLLM_SKIP_MODEL_NAME_VALIDATION.
        self._sources, self._ids = {}, count()

    def prefill(self, request):
        if not (handle_of(request) or {}).get("do_remote_decode"):
            return self.generate(request)
        reply, key = json.loads(recorded(f"prefill_{api_of(request)}.http")), f"h{next(self._ids)}"
        reply["kv_transfer_params"]["remote_request_id"] = key
        self.pinned[key], self._sources[key] = prompt_of(request), request.backend
        request.handle = reply["kv_transfer_params"]
        return request.reply(body=reply)

    def receive(self, request):
        """Note a request's handle, and return its id."""
        if key := (handle_of(request) or {}).get("remote_request_id"):
            self.received[key] += 1
        return key

    def decode(self, request):
        key = self.receive(request)
        is_unknown = self.checks_model and request.json.get("model") != "m"
        if is_unknown or request.json.get("max_tokens", 0) > 1 << 20:
            self.freed.append(key)
            self.pinned.pop(key, None)
            return play(request, "freed.http" if is_unknown else "error_prompt_too_long.http")
        if key and not self._sources[key].is_listening:
            return self.fail_transfer(request)
        if key:
            is_own = self.pinned.pop(key, None) == prompt_of(request)
            (self.pulled if is_own else self.misread).append(key)
        return self.generate(request)

    def generate(self, request):
        api = api_of(request)
        if request.json.get("stream"):
            return play(request, _STREAMS.get(api, f"{api}_stream.http"))
        return request.reply() if api == "completions" else play(request, f"{api}.http")

    def fail_transfer(self, request):
        name = f"{api_of(request)}_stream" if request.json.get("stream") else "chat"
        play(request, f"failed_transfer_{name}.http")

    def metrics(self, request):
        request.reply(body=b"vllm:nixl_bytes_transferred_sum %d\n" % (4096 * len(self.pulled)))

    async def start(self, lab, prefillers=1, decoders=1, **settings):
        self.prefillers = await lab.backends(prefillers, behave=self.prefill)
        self.decoders = await lab.backends(decoders, behave=self.decode)
        sources = [f"{backend.url}?role=prefill" for backend in self.prefillers]
        self.proxy = await lab.proxy([*sources, *self.decoders], **settings)
        return self.proxy

"""A stand-in for vLLM whose every byte a test can script."""

import asyncio
import json
import socket
from pathlib import Path

import httptools

FIXTURES = Path(__file__).parents[1] / "fixtures/vllm"
PAGES = ("/health", "/v1/models", "/metrics", "/is_paused")
DONE = b"data: [DONE]\n\n"
TOKEN = b'data: {"choices":[{"delta":{"content":"x"}}]}\n\n'


class Request:
    """One request that a backend received, and the means to answer it."""

    def __init__(self, backend, transport, method, target, headers, body):
        self.backend, self.transport = backend, transport
        self.method, self.target, self.headers, self.body = method, target, headers, body
        self.closed = asyncio.Event()

    def header(self, name):
        return [value for key, value in self.headers if key == name]

    @property
    def json(self):
        try:
            fields = json.loads(self.body)
        except (ValueError, RecursionError):
            return {}
        return fields if isinstance(fields, dict) else {}

    def send(self, data):
        if not self.transport.is_closing():
            self.transport.write(data)

    def reply(self, status=200, body=None, headers=""):
        if not isinstance(body, bytes):
            body = json.dumps({"backend": self.backend.url} if body is None else body).encode()
        head = f"HTTP/1.1 {status} X\r\ncontent-type: application/json\r\n{headers}"
        self.send(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)

    def open_stream(self, *chunks):
        self.send(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
        self.send(b"transfer-encoding: chunked\r\n\r\n")
        self.chunks(*chunks)

    def chunks(self, *chunks):
        for chunk in chunks:
            self.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def end(self, *chunks):
        self.chunks(*chunks, b"")

    def drop(self):
        self.transport.close()


def answer(request):
    if request.json.get("stream"):
        request.open_stream(TOKEN)
        request.end(DONE)
    else:
        request.reply()


def hold(request):
    """Leaves the answer to the test."""


def fail(status):
    return lambda request: request.reply(status, {"error": {"message": "no", "code": status}})


def cache_config(prefix_caching):
    return f'vllm:cache_config_info{{enable_prefix_caching="{prefix_caching}",engine="0"}} 1.0\n'


def recorded(name):
    _head, body = (FIXTURES / name).read_bytes().split(b"\r\n\r\n", 1)
    return body


def replay(body, step):
    def behave(request):
        request.open_stream(*(body[at : at + step] for at in range(0, len(body), step)))
        request.end()

    return behave


class Backend:
    """`behave` answers every request but the proxy's own reads, which `pages` can override."""

    def __init__(self, arrivals, models=("m",), behave=answer, tls=None, host="127.0.0.1", port=0):
        self.models, self.behave = list(models), behave
        self.pages = {}
        self.metrics = None
        self.key = None
        self.requests, self.reads = [], []
        self.connections = set()
        self._arrivals, self._tls = arrivals, tls
        # Bound for the backend's whole life, so that nothing else takes the port while it is down.
        self._reservation = _bound(host, port)
        self.host, self.port = self._reservation.getsockname()
        self.url = f"{'https' if tls else 'http'}://{self.host}:{self.port}"
        self._server = None

    async def start(self):
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self),
            sock=_bound(self.host, self.port),
            ssl=self._tls,
            backlog=4096,
        )
        return self

    @property
    def is_listening(self):
        return self._server is not None

    def stop(self):
        if self._server:
            self._server.close()
            self._server = None
        for transport in list(self.connections):
            transport.abort()

    def refuse_new(self):
        """As vLLM does on SIGTERM: only connections with a request open stay."""
        self._server.close()
        busy = {request.transport for request in self.requests}
        for transport in self.connections - busy:
            transport.abort()

    def close(self):
        self.stop()
        self._reservation.close()

    def receive(self, request):
        page = next((page for page in PAGES if request.target.endswith(page)), None)
        (self.reads if page else self.requests).append(request)
        if page in self.pages:
            self.pages[page](request)
        elif self.key and request.header("authorization") != [f"Bearer {self.key}"]:
            request.reply(401, {"error": "Unauthorized"})
        elif page == "/health":
            request.reply(body=b"")
        elif page == "/v1/models":
            cards = [
                m if isinstance(m, dict) else {"id": m, "object": "model"} for m in self.models
            ]
            request.reply(body={"object": "list", "data": cards})
        elif page == "/metrics":
            request.reply(404 if self.metrics is None else 200, (self.metrics or "").encode())
        elif page:
            request.reply(404, {"detail": "Not Found"})
        else:
            self._arrivals.put_nowait(request)
            self.behave(request)


def _bound(host, port):
    sock = socket.socket()
    if not port:  # Shared from the start, the kernel could hand out another backend's port.
        sock.bind((host, 0))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if port:
        sock.bind((host, port))
    return sock


class _Connection(asyncio.Protocol):
    def __init__(self, backend):
        self._backend, self._request = backend, None
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport
        self._backend.connections.add(transport)

    def connection_lost(self, exc):
        self._backend.connections.discard(self._transport)
        if self._request:
            self._request.closed.set()

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._target, self._headers, self._parts = b"", [], []

    def on_url(self, part):
        self._target += part

    def on_header(self, name, value):
        self._headers.append((name.decode().lower(), value.decode("latin-1")))

    def on_body(self, part):
        self._parts.append(part)

    def on_message_complete(self):
        method, body = self._parser.get_method().decode(), b"".join(self._parts)
        self._request = Request(
            self._backend, self._transport, method, self._target.decode(), self._headers, body
        )
        self._backend.receive(self._request)

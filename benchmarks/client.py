"""An HTTP client light enough to share a core with the backends that it loads."""

import asyncio
import re
from dataclasses import dataclass, field
from typing import Any

import httptools

_SDK_LINES = b"".join(  # As many headers as the OpenAI client sends.
    b"X-Client-%d: some value\r\n" % number for number in range(11)
)


@dataclass
class Answer:
    status: int = 0
    parts: list[bytes] = field(default_factory=list)
    whole: bool = False

    @property
    def body(self) -> bytes:
        return b"".join(self.parts)


class Client(asyncio.Protocol):
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._parser = httptools.HttpResponseParser(self)
        self._ended: asyncio.Future[Answer] | None = None
        self.answer = Answer()

    @classmethod
    async def connect(cls, port: int, key: bytes = b"none") -> "Client":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(key), "127.0.0.1", port))[1]

    def send(self, *request: bytes) -> asyncio.Future[Answer]:
        self.answer, self._ended = Answer(), asyncio.get_running_loop().create_future()
        self.transport.writelines(request)
        return self._ended

    def post(self, *body: bytes, path: str = "/v1/chat/completions") -> asyncio.Future[Answer]:
        head = (
            b"POST %b HTTP/1.1\r\nHost: proxy\r\nAuthorization: Bearer %b\r\n%b"
            b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        )
        size = sum(map(len, body))
        return self.send(head % (path.encode(), self._key, _SDK_LINES, size), *body)

    def get(self, path: str) -> asyncio.Future[Answer]:
        return self.send(b"GET %b HTTP/1.1\r\nHost: proxy\r\n\r\n" % path.encode())

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self.answer.status = self._parser.get_status_code()

    def on_body(self, part: bytes) -> None:
        self.answer.parts.append(part)

    def on_message_complete(self) -> None:
        self.answer.whole = True
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._ended and not self._ended.done():
            self._ended.set_result(self.answer)


async def get(port: int, path: str) -> Answer:
    client = await Client.connect(port)
    try:
        return await client.get(path)
    finally:
        client.transport.close()


async def metric(port: int, name: str, label: str = "") -> float:
    """The sum of the series of `lbproxy_<name>` that have this label value."""
    page = (await get(port, "/metrics")).body.decode()
    series = re.findall(rf"(?m)^lbproxy_{name}(\{{.*\}})? (\S+)$", page)
    if not series:
        raise LookupError(f"no series of lbproxy_{name}")
    return sum(float(value) for labels, value in series if not label or f'"{label}"' in labels)

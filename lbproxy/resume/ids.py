"""Asks a backend for token ids, and hides them from a caller who did not."""

import contextlib
import re

from lbproxy.errors import ProxyError
from lbproxy.proxy.body import Body
from lbproxy.proxy.upstream_response import Sink
from lbproxy.vllm.edit import with_field

_ASKS_FOR_IDS = re.compile(rb'"return_token_ids"\s*+:\s*+(?!false|null)')
_IDS = re.compile(rb'(token_ids": ?)\[[\d, ]*+\]')  # In a string, the quote would be escaped.


class WithoutIds(Sink):
    __slots__ = ("_sink",)

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: bytes) -> bool:
        return self._sink.write(_IDS.sub(_null, data))

    async def drain(self) -> None:
        await self._sink.drain()


def ask_for_ids(body: Body) -> bool:
    """Return False if the caller has asked for them already, or the body cannot be changed."""
    if not _ASKS_FOR_IDS.search(body.data):
        with contextlib.suppress(ProxyError):
            body.replace(with_field(body.data, "return_token_ids", True))
            return True
    return False


def _null(ids: re.Match[bytes]) -> bytes:
    return ids[1] + b"null"

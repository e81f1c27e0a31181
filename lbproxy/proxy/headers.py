"""Which headers cross the proxy."""

import re
from random import getrandbits

from multidict import CIMultiDictProxy

from lbproxy.upstream.connection import Headers

RequestHeaders = CIMultiDictProxy[str]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_OURS_IN_REQUEST = _HOP_BY_HOP | frozenset(
    b"host content-length expect x-request-id x-vllm-priority x-data-parallel-rank".split()
)
_WITH_KEYS = _OURS_IN_REQUEST | {b"authorization", b"x-api-key"}
_OURS_IN_RESPONSE = _HOP_BY_HOP | frozenset(
    b"content-length x-request-id x-lbproxy-backend x-lbproxy-reason x-accel-buffering "
    b"x-lbproxy-prefill-backend".split()
)
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def to_bytes(text: str) -> bytes:
    """What the client sent, of which aiohttp made this text."""
    return text.encode("utf-8", "surrogateescape")


def forwarded_lines(
    raw: tuple[tuple[bytes, bytes], ...], headers: RequestHeaders, drops_keys: bool
) -> bytes:
    """The client's header lines that go upstream as they are."""
    connection = to_bytes(",".join(headers.getall("connection", ())))
    dropped = _dropped(_WITH_KEYS if drops_keys else _OURS_IN_REQUEST, connection)
    passed = [header for header in raw if header[0].lower() not in dropped]
    return b"\r\n".join(map(b": ".join, passed)) + b"\r\n" if passed else b""


def relayed_headers(headers: Headers) -> list[tuple[str, str]]:
    """A backend's headers that go on to the client."""
    options = b",".join([value for name, value in headers if name == b"connection"])
    dropped = _dropped(_OURS_IN_RESPONSE, options)
    return [
        (n.decode(), value.decode(errors="replace")) for n, value in headers if n not in dropped
    ]


def without_origin(headers: list[tuple[str, str]], url: str) -> list[tuple[str, str]]:
    """vLLM's redirects name its own address. Without it, they lead to the proxy."""
    return [(n, value.removeprefix(url) if n == "location" else value) for n, value in headers]


def _dropped(always: frozenset[bytes], connection: bytes) -> frozenset[bytes]:
    """`Connection` may declare more headers to be for one hop alone."""
    if connection in (b"", b"keep-alive"):
        return always
    return always | {name.strip() for name in connection.lower().split(b",")}


def request_id(headers: RequestHeaders) -> str:
    given = headers.get("x-request-id")
    return given if given and _REQUEST_ID.fullmatch(given) else getrandbits(128).to_bytes(16).hex()

"""Which headers cross the proxy."""

import random
import re
from collections.abc import Iterable

from multidict import CIMultiDict
from xxhash import xxh3_64_intdigest

from lbproxy.upstream.connection import Headers

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_REWRITTEN = _HOP_BY_HOP | frozenset(
    b"host content-length expect authorization x-api-key x-request-id x-vllm-priority "
    b"x-data-parallel-rank".split()
)
_NOTED = _REWRITTEN | {b"content-type", b"origin", b"x-session-id", b"x-tenant-id"}
_OURS_IN_REPLY = _HOP_BY_HOP | {b"x-request-id", b"x-lbproxy-backend", b"x-lbproxy-reason"}
_HARMLESS_OPTIONS = (b"keep-alive", b"close")
_REQUEST_ID = re.compile(rb"[!-~]{1,128}")


def split_request_headers(raw: Iterable[tuple[bytes, bytes]]) -> tuple[dict[bytes, bytes], bytes]:
    """Return the headers that the proxy acts on, and the lines that go upstream as they are."""
    noted: dict[bytes, bytes] = {}
    passed = []
    for header in raw:
        name = header[0].lower()
        if name in _NOTED:
            noted.setdefault(name, header[1])
            if name in _REWRITTEN:
                continue
        passed.append(header)
    if nominated := _nominated(noted.get(b"connection")):
        passed = [header for header in passed if header[0].lower() not in nominated]
    return noted, b"".join([b"%b: %b\r\n" % header for header in passed])


def request_id(noted: dict[bytes, bytes]) -> str:
    given = noted.get(b"x-request-id")
    if given and _REQUEST_ID.fullmatch(given):
        return given.decode()
    return f"{random.getrandbits(128):032x}"


def session_hash(noted: dict[bytes, bytes]) -> int | None:
    return xxh3_64_intdigest(session) if (session := noted.get(b"x-session-id")) else None


def reply_headers(upstream: Headers) -> CIMultiDict[str]:
    headers: CIMultiDict[str] = CIMultiDict()
    nominated = None
    for name, value in upstream:
        if name not in _OURS_IN_REPLY:
            headers.add(name.decode(), value.decode("utf-8", "replace"))
        elif name == b"connection":
            nominated = _nominated(value)
    for name in nominated or ():
        headers.popall(name.decode("latin-1"), None)
    return headers


def _nominated(connection: bytes | None) -> set[bytes] | None:
    """The headers that `Connection` declares to be for this hop alone."""
    if connection is None or connection.lower() in _HARMLESS_OPTIONS:
        return None
    return {name.strip() for name in connection.lower().split(b",")}

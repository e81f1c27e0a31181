"""Which headers cross the proxy."""

import random
import re

from xxhash import xxh3_64_intdigest

from lbproxy.upstream.connection import Headers

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)
_REWRITTEN = (
    b"host content-length expect authorization x-api-key x-request-id x-vllm-priority "
    b"x-data-parallel-rank".split()
)
_READ = b"content-type origin access-control-request-headers x-session-id x-tenant-id".split()
NOTED = dict.fromkeys((*_HOP_BY_HOP, *_REWRITTEN), False) | dict.fromkeys(_READ, True)
"""The request headers that the proxy acts on, and whether each also goes upstream as it is."""

_OURS_IN_REPLY = _HOP_BY_HOP | frozenset(
    b"content-length x-request-id x-lbproxy-backend x-lbproxy-reason x-accel-buffering".split()
)
_HARMLESS_OPTIONS = (None, b"keep-alive", b"close")
_REQUEST_ID = re.compile(rb"[!-~]{1,128}")
_SCHEME_AND_HOST = re.compile(rb"(?i)^https?://[^/?]*")


def origin_form(target: bytes) -> bytes:
    """A client that takes us for a forward proxy sends a whole URL."""
    return target if target.startswith(b"/") else _SCHEME_AND_HOST.sub(b"", target)


def drop_nominated(lines: list[bytes], connection: bytes | None) -> None:
    """Remove the headers that `Connection` declares to be for one hop alone."""
    if connection and connection not in _HARMLESS_OPTIONS:
        nominated = {name.strip() for name in connection.lower().split(b",")}
        lines[:] = [line for line in lines if line.partition(b":")[0].lower() not in nominated]


def request_id(noted: dict[bytes, bytes]) -> str:
    given = noted.get(b"x-request-id")
    return given.decode() if given and _REQUEST_ID.fullmatch(given) else random.randbytes(16).hex()


def session_hash(noted: dict[bytes, bytes]) -> int | None:
    return xxh3_64_intdigest(session) if (session := noted.get(b"x-session-id")) else None


def reply_lines(headers: Headers, connection: bytes | None) -> list[bytes]:
    lines = [b"%b: %b\r\n" % header for header in headers if header[0] not in _OURS_IN_REPLY]
    drop_nominated(lines, connection)
    return lines

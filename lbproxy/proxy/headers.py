"""Which headers cross the proxy."""

import re
from random import getrandbits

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
_NOTED = dict.fromkeys((*_HOP_BY_HOP, *_REWRITTEN), False) | dict.fromkeys(_READ, True)
"""The request headers that the proxy acts on, and whether each also goes upstream as it is."""
PLAIN_NAMES: set[bytes] = set()
"""Names, as clients spell them, that are known to need no `sort_header`."""
_MAX_PLAIN_NAMES, _MAX_NAME_BYTES = 1000, 64

_OURS_IN_REPLY = _HOP_BY_HOP | frozenset(
    b"content-length x-request-id x-lbproxy-backend x-lbproxy-reason x-accel-buffering".split()
)
_HARMLESS_OPTIONS = (b"keep-alive", b"close")
_REQUEST_ID = re.compile(rb"[!-~]{1,128}")
_SCHEME_AND_HOST = re.compile(rb"(?i)^https?://[^/?]*")


def origin_form(target: bytes) -> bytes:
    """A client that takes us for a forward proxy sends a whole URL."""
    return _SCHEME_AND_HOST.sub(b"", target)


def sort_header(name: bytes, value: bytes, passed: Headers, noted: dict[bytes, bytes]) -> None:
    passes = _NOTED.get(lower := name.lower())
    if passes is not None:
        noted.setdefault(lower, value.rstrip())
    elif len(PLAIN_NAMES) < _MAX_PLAIN_NAMES and len(name) <= _MAX_NAME_BYTES:
        PLAIN_NAMES.add(name)
    if passes is not False:
        passed.append((name, value))


def to_lines(headers: Headers, connection: bytes | None) -> bytes:
    """Leaves out the headers that `Connection` declares to be for one hop alone."""
    if connection and connection not in _HARMLESS_OPTIONS:
        nominated = {name.strip() for name in connection.lower().split(b",")}
        headers = [header for header in headers if header[0].lower() not in nominated]
    return b"\r\n".join(map(b": ".join, headers)) + b"\r\n" if headers else b""


def request_id(noted: dict[bytes, bytes]) -> str:
    given = noted.get(b"x-request-id")
    return (
        given.decode()
        if given and _REQUEST_ID.fullmatch(given)
        else getrandbits(128).to_bytes(16).hex()
    )


def session_hash(noted: dict[bytes, bytes]) -> int | None:
    return xxh3_64_intdigest(session) if (session := noted.get(b"x-session-id")) else None


def reply_lines(headers: Headers, connection: bytes | None) -> bytes:
    return to_lines([header for header in headers if header[0] not in _OURS_IN_REPLY], connection)

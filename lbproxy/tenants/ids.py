"""Ties the ids that backends keep to one tenant, so that another cannot name or reuse them.

A stored response's id is `resp_<32 hex digits>_<mark>`. The mark is a hash of those digits and
the tenant, so every replica can tell the owner from the id alone.
"""

import hashlib
import re
import secrets

from xxhash import xxh3_64_hexdigest

from lbproxy.dispatch.stored import not_stored

_MARKED_ID = re.compile(r"resp_([0-9a-f]{32})_([0-9a-f]{16})")


def new_response_id(tenant: str) -> str:
    return _marked(secrets.token_hex(16), tenant)


def own_response_id(tenant: str, given: str) -> str:
    """The id that backends have for the one that a tenant gives. Raises a 404 for another's."""
    if match := _MARKED_ID.fullmatch(given):
        if given != _marked(match[1], tenant):
            raise not_stored(given)
        return given
    chosen = f"{tenant}\n{given}".encode("utf-8", "surrogatepass")
    return _marked(hashlib.sha256(chosen).hexdigest()[:32], tenant)


def own_request_id(tenant: str, given: str) -> str:
    return f"{given}-{hashlib.sha256(tenant.encode()).hexdigest()[:16]}"


def _marked(digits: str, tenant: str) -> str:
    return f"resp_{digits}_{xxh3_64_hexdigest(f'{digits}{tenant}'.encode())}"

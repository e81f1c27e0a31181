"""`/admin/add`, `/admin/remove`, `/admin/drain` and `/admin/undrain`."""

import logging

import msgspec

from lbproxy.errors import ProxyError
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.sources.addresses import parse_target

log = logging.getLogger(__name__)


class _Change(msgspec.Struct):
    """The body of each."""

    backend: str


async def change_fleet(fleet: Fleet, action: str, body: bytes) -> str:
    """Add, remove, drain or undrain a server, and return its URL."""
    try:
        target = parse_target(msgspec.json.decode(body, type=_Change).backend.strip())
    except (msgspec.DecodeError, RecursionError):
        message = 'Bad backend: expected {"backend": "http://host:8000"}'
        raise ProxyError(400, "bad_backend", message) from None
    except ValueError as error:
        raise ProxyError(400, "bad_backend", f"Bad backend: {error}") from None
    url = target.endpoint.url
    if action == "add":
        await fleet.add(target)
    elif not fleet.at(url):
        raise ProxyError(404, "not_found", "That backend is not in the fleet.")
    elif action == "remove":
        await fleet.remove(url)
    else:
        fleet.set_drained(url, action == "drain")
    log.info("Admin: %s %s", action, url)
    return url

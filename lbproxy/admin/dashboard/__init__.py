"""The dashboard's files, served as they are. `main.js` is the map of the rest."""

from importlib import resources
from pathlib import PurePath

from lbproxy.dispatch.contract import PageReply
from lbproxy.errors import ProxyError

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    # Inline styles carry the lengths of bars.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def dashboard_file(name: str) -> PageReply:
    for file in resources.files(__package__).iterdir():
        if file.name == name and (kind := _TYPES.get(PurePath(name).suffix)):
            headers = {"Content-Type": f"{kind}; charset=utf-8", **_HEADERS}
            return PageReply(file.read_bytes(), headers=headers)
    raise ProxyError(404, "not_found", "There is no such route.")

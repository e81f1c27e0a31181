"""Lets pages from chosen origins call the API."""

from collections.abc import Collection

from lbproxy.proxy.request import Request


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = {origin.rstrip("/").lower().encode() for origin in origins}

    def lines(self, request: Request) -> bytes:
        origin, anyone = request.noted.get(b"origin"), b"*" in self._origins
        lines = b"vary: Origin\r\n"
        if origin is None or not (anyone or origin.lower() in self._origins):
            return lines
        lines += b"access-control-allow-origin: %b\r\n" % (b"*" if anyone else origin)
        if request.method != b"OPTIONS":
            return lines + b"access-control-expose-headers: *\r\n"
        # A wildcard would not cover Authorization.
        asked = request.noted.get(b"access-control-request-headers", b"")
        lines += b"access-control-allow-methods: *\r\naccess-control-max-age: 600\r\n"
        return lines + b"access-control-allow-headers: %b\r\n" % asked

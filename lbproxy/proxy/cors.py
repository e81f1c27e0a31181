"""Lets pages from chosen origins call the API."""

from collections.abc import Collection

from aiohttp import web


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = {origin.rstrip("/").lower().encode() for origin in origins}

    def headers(self, origin: bytes | None) -> dict[str, str]:
        if origin is None or not (b"*" in self._origins or origin.lower() in self._origins):
            return {}
        return {
            "Access-Control-Allow-Origin": "*" if b"*" in self._origins else origin.decode(),
            "Access-Control-Expose-Headers": "*",
        }

    def preflight(self, request: web.BaseRequest, origin: bytes | None) -> web.Response:
        if headers := self.headers(origin):
            headers["Access-Control-Allow-Methods"] = "*"
            # A wildcard would not cover Authorization.
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers |= {"Access-Control-Allow-Headers": asked, "Access-Control-Max-Age": "600"}
        return web.Response(status=204, headers=headers | {"Vary": "Origin"})

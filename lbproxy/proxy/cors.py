"""Lets pages from chosen origins call the API."""

from collections.abc import Collection

from aiohttp import web


class Cors:
    """Makes the CORS headers for a request."""

    def __init__(self, origins: Collection[str]) -> None:
        self._origins = {origin.rstrip("/").lower() for origin in origins}

    def headers(self, request: web.BaseRequest) -> dict[str, str]:
        origin, anyone = request.headers.get("origin"), "*" in self._origins
        headers = {"Vary": "Origin"}
        if origin is None or not (anyone or origin.lower() in self._origins):
            return headers
        headers["Access-Control-Allow-Origin"] = "*" if anyone else origin
        if request.method != "OPTIONS":
            return headers | {"Access-Control-Expose-Headers": "*"}
        # A wildcard would not cover Authorization.
        asked = request.headers.get("access-control-request-headers", "")
        return headers | {
            "Access-Control-Allow-Methods": "*",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": "600",
        }

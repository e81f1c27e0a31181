"""The paths that the proxy serves. vLLM has routes under `/v1` that no client should reach."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web

from lbproxy.admin.fleet_controller import ROUTES as CONTROL_ROUTES
from lbproxy.errors import ProxyError
from lbproxy.vllm.api import Api
from lbproxy.vllm.apis import APIS, AUDIO, OTHER


class Kind(Enum):
    """What the proxy does with a route's requests."""

    PROMPT = auto()  # Forwarded; the engine prefills its body.
    UPLOAD = auto()  # Forwarded; the engine works on its files.
    PLAIN = auto()  # Forwarded; only its model matters.
    STORED = auto()  # Forwarded to the holder of the response in its path.
    MODELS = auto()
    STATUS = auto()  # Needs no key.
    ADMIN_READ = auto()
    EXPLAIN = auto()
    ADMIN_CHANGE = auto()


class Route(NamedTuple):
    """A path, or a pattern of paths, that the proxy serves."""

    label: str
    """For logs and metrics, in place of a path that a client could vary without end."""
    kind: Kind
    methods: tuple[str, ...]
    api: Api = OTHER
    is_extra: bool = False
    has_model_in_query: bool = False
    """It has no body in which to name one."""

    @property
    def is_forwarded(self) -> bool:
        return self.kind in _FORWARDED

    @property
    def is_recorded(self) -> bool:
        """Probes and the dashboard's reads would drown the log."""
        return self.kind in _RECORDED


_FORWARDED = (Kind.PROMPT, Kind.UPLOAD, Kind.PLAIN, Kind.STORED)
_RECORDED = (*_FORWARDED, Kind.MODELS, Kind.ADMIN_CHANGE)


_POST, _GET = ("POST",), ("GET", "HEAD")
_PROMPT_PATHS = """
    /v1/chat/completions/batch /generative_scoring /v1/embeddings /v2/embed /pooling /classify
    /score /v1/score /rerank /v1/rerank /v2/rerank
"""
_FIXED = {
    path: Route(path, kind, methods, AUDIO if kind is Kind.UPLOAD else OTHER)
    for paths, kind, methods in (
        (_PROMPT_PATHS, Kind.PROMPT, _POST),
        ("/v1/audio/transcriptions /v1/audio/translations", Kind.UPLOAD, _POST),
        ("/v1/messages/count_tokens /tokenize /detokenize", Kind.PLAIN, _POST),
        ("/v1/models", Kind.MODELS, _GET),
        ("/health /ready /metrics /admin /admin/", Kind.STATUS, _GET),
        ("/admin/status", Kind.ADMIN_READ, _GET),
        ("/admin/explain", Kind.EXPLAIN, _POST),
        ("/admin/drain /admin/undrain /admin/add /admin/remove", Kind.ADMIN_CHANGE, _POST),
        (" ".join(f"/admin/fleet/{route}" for route in CONTROL_ROUTES), Kind.ADMIN_CHANGE, _POST),
    )
    for path in paths.split()
} | {api.path: Route(api.path, Kind.PROMPT, _POST, api) for api in APIS}
_FIXED["/tokenizer_info"] = Route("/tokenizer_info", Kind.PLAIN, ("GET",), has_model_in_query=True)
# The demo has no admin key, unless it is given one. Adding a backend still needs it.
_DEMO = {
    path: Route(path, Kind.ADMIN_READ, _POST)
    for path in ("/admin/demo", "/admin/drain", "/admin/undrain")
}
_ASSET = Route("/admin/assets/{name}", Kind.STATUS, _GET)
_MODEL = Route("/v1/models/{id}", Kind.MODELS, _GET)
_RETRIEVE = Route("/v1/responses/{id}", Kind.STORED, ("GET",))
_CANCEL = Route("/v1/responses/{id}/cancel", Kind.STORED, _POST)
_STORED_PATH = re.compile(r"/v1/responses/([^/]+)(/cancel)?")
_OTHER_CONTROLS = ("collective_rpc", "update_weights", "scale_elastic_ep", "start_profile")
_ANY_METHOD = (*_GET, *_POST, "PUT", "PATCH", "DELETE")


class Routes:
    """Finds a request's route among the fixed ones and the operator's extra ones."""

    def __init__(self, extra: Iterable[str], is_demo: bool = False) -> None:
        self._fixed = _FIXED | _DEMO if is_demo else _FIXED
        self._extra = [Route(pattern, Kind.PROMPT, _ANY_METHOD, is_extra=True) for pattern in extra]

    def find(self, request: web.BaseRequest) -> Route:
        route = self._fixed.get(request.raw_path) or self._find_by_path(request.rel_url.raw_path)
        if route is None:
            raise ProxyError(404, "not_found", "There is no such route.")
        # Codex tries a WebSocket first, and this status sends it to HTTP.
        if request.method == "GET" and request.headers.get("upgrade", "").lower() == "websocket":
            raise ProxyError(426, "no_websocket", "WebSockets are not served. Use plain HTTP.")
        if request.method not in route.methods:
            allowed = {"Allow": ", ".join(route.methods)}
            message = f"Use {route.methods[0]} on this route."
            raise ProxyError(405, "method_not_allowed", message, allowed)
        return route

    def warning(self) -> str | None:
        """Says so if the extra routes let every caller control a server."""
        paths = (f"/{route}" for route in (*CONTROL_ROUTES, *_OTHER_CONTROLS))
        if not (opened := [path for path in paths if self._find_by_path(path)]):
            return None
        return (
            f"LBPROXY_EXTRA_ROUTES lets any caller use {', '.join(opened)}, on one server at a "
            "time. /admin/fleet/ROUTE needs the admin key, and reaches them all."
        )

    def _find_by_path(self, path: str) -> Route | None:
        if route := self._fixed.get(path):
            return route
        if path.startswith("/v1/models/"):
            return _MODEL
        if path.startswith("/admin/assets/"):
            return _ASSET
        # The backend, or a proxy before it, would decode and resolve these to another route.
        if any(segment in (".", "..") for segment in re.split(r"[/\\]", unquote(path))):
            return None
        if route := next((route for route in self._extra if route.label == path), None):
            return route
        # Before the patterns: only on these routes is a stored response's owner checked.
        if (match := _STORED_PATH.fullmatch(path)) and _may_be_id(unquote(match[1])):
            return _CANCEL if match[2] else _RETRIEVE
        for route in self._extra:
            pattern = route.label
            if pattern.endswith("*") and path.startswith(pattern[:-1]):
                return route
        return None


def stored_id(target: str) -> str:
    return unquote(target.partition("?")[0].split("/")[3])


def _may_be_id(segment: str) -> bool:
    """`/v1/responses/render` is a route of its own in vLLM."""
    return "/" not in segment and segment != "render"

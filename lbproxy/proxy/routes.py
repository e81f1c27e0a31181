"""The paths that the proxy serves. vLLM has routes under `/v1` that no client should reach."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import unquote

from lbproxy.proxy.request import Request
from lbproxy.routing.refusal import Refusal


class Kind(Enum):
    PROMPT = auto()  # Forwarded; the engine prefills its body.
    UPLOAD = auto()  # Forwarded; the engine works on its files.
    PLAIN = auto()  # Forwarded; only its model matters.
    STORED = auto()  # Forwarded to the holder of the response in its path.
    MODELS = auto()
    STATUS = auto()  # Needs no key.
    ADMIN_READ = auto()
    ADMIN_CHANGE = auto()


class Route(NamedTuple):
    label: str
    """For logs and metrics, in place of a path that a client could vary without end."""
    kind: Kind
    methods: tuple[bytes, ...]


_POST, _GET = (b"POST",), (b"GET", b"HEAD")
_PROMPT_PATHS = """
    /v1/chat/completions /v1/chat/completions/batch /v1/completions /v1/responses /v1/messages
    /generative_scoring /inference/v1/generate /v1/embeddings /v2/embed /pooling /classify
    /score /v1/score /rerank /v1/rerank /v2/rerank
"""
_FIXED = {
    path.encode(): Route(path, kind, methods)
    for paths, kind, methods in (
        (_PROMPT_PATHS, Kind.PROMPT, _POST),
        ("/v1/audio/transcriptions /v1/audio/translations", Kind.UPLOAD, _POST),
        ("/v1/messages/count_tokens /tokenize /detokenize", Kind.PLAIN, _POST),
        ("/tokenizer_info", Kind.PLAIN, (b"GET",)),
        ("/v1/models", Kind.MODELS, _GET),
        ("/health /ready /metrics /admin /admin/", Kind.STATUS, _GET),
        ("/admin/status", Kind.ADMIN_READ, _GET),
        ("/admin/explain", Kind.ADMIN_READ, _POST),
        ("/admin/drain /admin/undrain /admin/add /admin/remove", Kind.ADMIN_CHANGE, _POST),
    )
    for path in paths.split()
}
_MODEL = Route("/v1/models/{id}", Kind.MODELS, _GET)
_RETRIEVE = Route("/v1/responses/{id}", Kind.STORED, (b"GET",))
_CANCEL = Route("/v1/responses/{id}/cancel", Kind.STORED, _POST)
_STORED_PATH = re.compile(r"/v1/responses/([^/]+)(/cancel)?")
_ANY_METHOD = (*_GET, *_POST, b"PUT", b"PATCH", b"DELETE")


class Routes:
    def __init__(self, extra: Iterable[str]) -> None:
        self._extra = [Route(pattern, Kind.PROMPT, _ANY_METHOD) for pattern in extra]

    def find(self, request: Request) -> Route:
        route = _FIXED.get(request.target) or self._find_by_path(request.path)
        if route is None:
            raise Refusal(404, "not_found", "There is no such route.")
        if request.method not in route.methods:
            raise Refusal(
                405, "method_not_allowed", f"Use {route.methods[0].decode()} on this route."
            )
        return route

    def _find_by_path(self, path: str) -> Route | None:
        if route := _FIXED.get(path.encode()):
            return route
        if path.startswith("/v1/models/"):
            return _MODEL
        # The backend, or a proxy before it, would decode and resolve these to another route.
        if any(segment in (".", "..") for segment in re.split(r"[/\\]", unquote(path))):
            return None
        for route in self._extra:
            pattern = route.label
            if path == pattern or (pattern.endswith("*") and path.startswith(pattern[:-1])):
                return route
        if (match := _STORED_PATH.fullmatch(path)) and "/" not in unquote(match[1]):
            return _CANCEL if match[2] else _RETRIEVE
        return None


def stored_id(path: str) -> str:
    return unquote(path.split("/")[3])

"""The proxy's own errors, in the shape that each client library expects."""

import json

from lbproxy.errors import ProxyError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_PARAMS = {
    "model_not_found": "model",
    "model_required": "model",
    "response_not_found": "response_id",
}


def error_body(refusal: ProxyError, path: str, **beside: object) -> bytes:
    kind = _TYPES.get(
        refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error"
    )
    error: dict[str, object] = {"message": refusal.message, "type": kind}
    if path.startswith("/v1/messages"):
        return json.dumps({"type": "error", "error": error}).encode()
    # `code` is the status, as vLLM has it, so that a client sees one convention.
    error |= {"param": _PARAMS.get(refusal.code), "code": refusal.status}
    return json.dumps({**beside, "error": error}).encode()


def error_headers(refusal: ProxyError) -> dict[str, str]:
    headers = {"Content-Type": "application/json"}
    if refusal.status in (429, 503):
        headers["Retry-After"] = "1"
    elif refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return headers | refusal.headers


def error_event(refusal: ProxyError, path: str) -> bytes:
    name = b"event: error\n" if path.startswith(("/v1/messages", "/v1/responses")) else b""
    # The Responses API has the error at the top level, but its client looks for `error` as well.
    flat = {"type": "error", "code": refusal.code, "message": refusal.message, "param": None}
    body = error_body(refusal, path, **(flat if path.startswith("/v1/responses") else {}))
    return b"%bdata: %b\n\n" % (name, body)

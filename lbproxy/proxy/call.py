"""A request that is to be forwarded: what the scheduler is asked, and what a backend is sent."""

from typing import Any

from lbproxy.core.contract import Ask
from lbproxy.proxy.access import Access
from lbproxy.proxy.body import Bodies
from lbproxy.proxy.decode import decode_object
from lbproxy.proxy.headers import session_hash
from lbproxy.proxy.multipart import form_fields
from lbproxy.proxy.request import Request
from lbproxy.proxy.routes import Kind, Route, stored_id
from lbproxy.routing.describe import describe
from lbproxy.routing.prompt import Prompt
from lbproxy.upstream.pool import Origin


class Call:
    __slots__ = ("_bodies", "_request", "ask", "body")

    def __init__(self, request: Request, body: bytes, bodies: Bodies) -> None:
        self._request, self.body, self._bodies = request, body, bodies

    def prepare(
        self, route: Route, tenant: str, request_id: str, access: Access, prefix_chars: int
    ) -> None:
        request, noted, fields = self._request, self._request.noted, self._fields()
        prompt = (
            describe(fields, prefix_chars, prefills=route.kind is Kind.PROMPT)
            if fields
            else Prompt()
        )
        prompt.tenant, prompt.body_bytes = tenant, len(self.body)
        prompt.affinity = session_hash(noted) or prompt.affinity
        claimed = noted.get(b"x-vllm-priority")
        # Under a limit the header always goes: vLLM may read a claim in the body that we cannot.
        tells_vllm = access.limits_priority or claimed is not None or prompt.priority != 0
        prompt.priority = access.grant_priority(tenant, claimed, prompt.priority)
        if tells_vllm:
            request.lines += b"x-vllm-priority: %d\r\n" % prompt.priority
        credentials = access.credentials(noted)
        request.lines += b"%bx-request-id: %b\r\n" % (credentials, request_id.encode())
        if self.body or request.method not in (b"GET", b"HEAD"):
            request.lines += b"content-length: %d\r\n" % len(self.body)

        self.ask = ask = Ask(prompt, bool(prompt.blocks) or route.kind is Kind.UPLOAD)
        if route.kind is Kind.STORED:
            ask.stored_id, ask.credentials = stored_id(request.path), credentials
        elif fields is not None:
            ask.lacks_model, previous = not fields.get("model"), fields.get("previous_response_id")
            if previous and isinstance(previous, str) and route.label == "/v1/responses":
                ask.stored_id, ask.credentials = (
                    previous.encode(errors="replace").decode(),
                    credentials,
                )

    def head(self, origin: Origin) -> bytes:
        request, lines = self._request, self._request.lines
        if (rank := request.noted.get(b"x-data-parallel-rank")) and origin.endpoint.rank is None:
            lines += b"x-data-parallel-rank: %b\r\n" % rank
        return origin.head(request.method, request.target, lines)

    def drop_body(self) -> None:
        """Once output has begun the request cannot move, so a long stream need not keep it."""
        self._bodies.held -= len(self.body)
        self.body = self._request.lines = b""

    def _fields(self) -> dict[str, Any] | None:
        if not self.body:
            return None
        content_type = self._request.noted.get(b"content-type", b"")
        if content_type[:10].lower() == b"multipart/":
            return form_fields(content_type, self.body)
        return decode_object(self.body)

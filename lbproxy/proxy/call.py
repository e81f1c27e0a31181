"""A request that is to be forwarded: what the scheduler is asked, and what a backend is sent."""

from typing import Any

from aiohttp import web

from lbproxy.fleet.seam import Ask
from lbproxy.proxy.access import Access
from lbproxy.proxy.body import Bodies
from lbproxy.proxy.headers import session_hash
from lbproxy.proxy.multipart import form_fields
from lbproxy.proxy.routes import Kind, Route, stored_id
from lbproxy.routing.decode import decode_object
from lbproxy.routing.describe import describe
from lbproxy.routing.prompt import Prompt
from lbproxy.upstream.pool import Origin


class Call:
    __slots__ = ("_bodies", "_lines", "_method", "_rank_line", "_target", "ask", "body")

    def __init__(self, request: web.BaseRequest, lines: bytes, body: bytes, bodies: Bodies) -> None:
        self.body, self._bodies, self._lines = body, bodies, lines
        self._method, self._rank_line = request.method.encode(), b""
        # The raw path is the whole URL when a client speaks as if to a forward proxy.
        target = request.raw_path if request.raw_path[0] == "/" else request.rel_url.raw_path_qs
        self._target = target.encode("utf-8", "surrogateescape")

    def prepare(
        self,
        route: Route,
        noted: dict[bytes, bytes],
        tenant: str,
        request_id: str,
        access: Access,
        prefix_chars: int,
    ) -> None:
        fields = self._fields(noted.get(b"content-type", b""))
        prefills = route.kind is Kind.PROMPT
        prompt = describe(fields, prefix_chars, prefills=prefills) if fields else Prompt()
        claimed = noted.get(b"x-vllm-priority")
        has_priority = claimed is not None or prompt.priority != 0
        prompt.priority = access.grant_priority(tenant, claimed, prompt.priority)
        prompt.tenant, prompt.body_bytes = tenant, len(self.body)
        prompt.affinity = session_hash(noted) or prompt.affinity

        credentials = access.credentials(noted)
        self.ask = Ask(prompt, lacks_model=fields is not None and not fields.get("model"))
        if route.kind is Kind.STORED:
            path = self._target.partition(b"?")[0].decode(errors="replace")
            self.ask = Ask(prompt, False, stored_id(path), credentials)
        elif (
            fields and isinstance(previous := fields.get("previous_response_id"), str) and previous
        ):
            self.ask.stored_id = previous.encode(errors="replace").decode()
            self.ask.credentials = credentials

        self._lines += b"%bx-request-id: %b\r\n" % (credentials, request_id.encode())
        if has_priority or prompt.priority:
            self._lines += b"x-vllm-priority: %d\r\n" % prompt.priority
        if self.body or self._method not in (b"GET", b"HEAD"):
            self._lines += b"content-length: %d\r\n" % len(self.body)
        if rank := noted.get(b"x-data-parallel-rank"):
            self._rank_line = b"x-data-parallel-rank: %b\r\n" % rank

    def head(self, origin: Origin) -> bytes:
        lines = self._lines + self._rank_line if origin.endpoint.rank is None else self._lines
        return origin.head(self._method, self._target, lines)

    def drop_body(self) -> None:
        """Once output has begun the request cannot move, so a long stream need not keep it."""
        self._bodies.held -= len(self.body)
        self.body = self._lines = b""

    def _fields(self, content_type: bytes) -> dict[str, Any] | None:
        if not self.body:
            return None
        if content_type[:10].lower() == b"multipart/":
            return form_fields(content_type, self.body)
        return decode_object(self.body)

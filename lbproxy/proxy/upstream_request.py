"""A request that is to be forwarded: what it needs of the core, and what a backend is sent."""

import re
from typing import Self

import msgspec
from aiohttp import web
from xxhash import xxh3_64_intdigest

from lbproxy.disagg.splittable import can_split, names_transfer
from lbproxy.disagg.transfer import Transfer
from lbproxy.dispatch.contract import Needs
from lbproxy.proxy.body import Body
from lbproxy.proxy.config import Config
from lbproxy.proxy.headers import forwarded_lines, to_bytes
from lbproxy.proxy.routes import Kind, Route, stored_id
from lbproxy.scheduler.prompt import Prompt
from lbproxy.tenants.sessions import session_of
from lbproxy.upstream.pool import Origin
from lbproxy.vllm.prompt_hash import describe
from lbproxy.vllm.sse import Json
from lbproxy.vllm.values import clean_name

_TRACEPARENT = re.compile(rb"(?im)^traceparent:.*\n")
_ACCEPT_ENCODING = re.compile(rb"(?im)^accept-encoding:.*\n")


class UpstreamRequest(msgspec.Struct, frozen=True, gc=False):
    """What to send to whichever backend is chosen."""

    route: Route
    method: bytes
    target: bytes
    lines: bytes
    """The header lines that are the same for every backend."""
    rank: str | None
    """The caller's choice of a data-parallel rank, which holds unless the backend is one rank."""
    body: Body
    needs: Needs
    transfer: Transfer | None = None

    @classmethod
    def of(
        cls,
        request: web.BaseRequest,
        route: Route,
        target: str,
        body: Body,
        fields: Json | None,
        request_id: str,
        config: Config,
    ) -> Self:
        headers, access = request.headers, config.access
        prompt = prompt_of(request, body.tenant, fields, config, route.kind is Kind.PROMPT)
        prompt.body_bytes = len(body.data)
        lines = forwarded_lines(request.raw_headers, headers, access.has_backend_key)
        lines += b"x-request-id: %b\r\n" % request_id.encode()
        # Under a limit the header always goes: vLLM may read a claim in the body that we cannot.
        if prompt.priority or access.limits_priority or "x-vllm-priority" in headers:
            lines += b"x-vllm-priority: %d\r\n" % prompt.priority

        needs = Needs(prompt, own_key=access.has_backend_key)
        if route.kind is Kind.STORED:
            needs.stored_id = stored_id(target)
        elif fields is not None:
            needs.lacks_model = not fields.get("model")
            if route.api.stores_answers and (previous := fields.get("previous_response_id")):
                needs.stored_id = clean_name(previous) if isinstance(previous, str) else None
        if needs.stored_id is not None:
            needs.credentials = access.credentials(headers)
        needs.queues = route.kind is Kind.PROMPT or route.kind is Kind.UPLOAD
        needs.uses_engine = bool(prompt.blocks) if route.is_extra else needs.queues
        if config.policy:
            needs.bars_prefix_cache = config.policy.would_share_cache(route)
        needs.names_transfer = names_transfer(
            headers.get("content-type", "json"), body.data, fields
        )
        if fields is not None and prompt.tokens > config.settings.split_threshold:
            needs.splittable = can_split(route.api, fields)
        rank = headers.get("x-data-parallel-rank")
        return cls(route, request.method.encode(), to_bytes(target), lines, rank, body, needs)

    def for_proxy(self, body: Body, needs: Needs) -> Self:
        """A copy whose answer the proxy reads itself, and so must not be compressed."""
        lines = _ACCEPT_ENCODING.sub(b"", self.lines)
        return msgspec.structs.replace(self, lines=lines, body=body, needs=needs, transfer=None)

    def under(self, traceparent: str) -> Self:
        """A copy that makes the backend's span a child of ours, in place of the caller's."""
        lines = _TRACEPARENT.sub(b"", self.lines) + b"traceparent: %b\r\n" % traceparent.encode()
        return msgspec.structs.replace(self, lines=lines)

    def wire(self, origin: Origin, credentials: bytes) -> tuple[bytes, bytes | bytearray]:
        """The head and the body, which must be sent at once: this uses up a KV transfer."""
        lines, body = self.lines + credentials, self.body.data
        if self.transfer:
            body = self.transfer.add_to(body, origin.loop.time())
        if body or self.method not in (b"GET", b"HEAD"):
            lines += b"content-length: %d\r\n" % len(body)
        if self.rank and origin.endpoint.rank is None:
            lines += b"x-data-parallel-rank: %b\r\n" % to_bytes(self.rank)
        return origin.head(self.method, self.target, lines), body


def prompt_of(
    request: web.BaseRequest, tenant: str, fields: Json | None, config: Config, prefills: bool
) -> Prompt:
    """What the scheduler sees of a request, with the priority that its tenant is granted."""
    headers, access = request.headers, config.access
    prompt = describe(fields or {}, config.settings.prefix_char_length, prefills=prefills)
    prompt.tenant, claimed = tenant, headers.get("x-vllm-priority")
    if access.limits_priority or claimed is not None or prompt.priority:
        prompt.priority = access.grant_priority(tenant, claimed, prompt.priority)
    if session := session_of(headers):
        prompt.affinity = xxh3_64_intdigest(to_bytes(session))
    if config.policy and prompt.affinity is not None:
        prompt.affinity = config.policy.affinity(tenant, prompt.affinity)
    return prompt

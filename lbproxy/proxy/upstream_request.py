"""A request that is to be forwarded: what it needs of the core, and what a backend is sent."""

import re
from typing import Any, Self

import msgspec
from aiohttp import web
from xxhash import xxh3_64_intdigest

from lbproxy.disagg.splittable import can_split, names_transfer
from lbproxy.disagg.transfer import Transfer
from lbproxy.dispatch.contract import Needs
from lbproxy.errors import ProxyError
from lbproxy.proxy.body import Body
from lbproxy.proxy.config import Config
from lbproxy.proxy.headers import call_lines, to_bytes
from lbproxy.proxy.routes import Api, Kind, Route, stored_id
from lbproxy.scheduler.prompt import Prompt
from lbproxy.tenants.aliases import conversation_of, pick
from lbproxy.upstream.pool import Origin
from lbproxy.vllm.decode import decode_object, syntax_fault
from lbproxy.vllm.multipart import form_fields
from lbproxy.vllm.prompt_hash import describe

_TRACEPARENT = re.compile(rb"(?im)^traceparent:.*\n")
_ENGINE_FREE = (Kind.PLAIN, Kind.STORED)


class UpstreamRequest(msgspec.Struct, frozen=True, gc=False):
    route: Route
    method: bytes
    target: bytes
    lines: bytes
    """The header lines that are the same for every backend."""
    rank: str | None
    """The caller's choice, which holds unless the backend is one rank."""
    body: Body
    needs: Needs
    transfer: Transfer | None = None

    @classmethod
    def of(
        cls,
        request: web.BaseRequest,
        route: Route,
        body: Body,
        fields: dict[str, Any] | None,
        request_id: str,
        config: Config,
    ) -> Self:
        headers, access = request.headers, config.access
        prompt = _prompt(request, fields, config, route.kind is Kind.PROMPT)
        prompt.tenant, prompt.body_bytes = body.tenant, len(body.data)
        credentials, claimed = access.credentials(headers), headers.get("x-vllm-priority")
        lines = call_lines(request.raw_headers, headers)
        lines += b"%bx-request-id: %b\r\n" % (credentials, request_id.encode())
        # Under a limit the header always goes: vLLM may read a claim in the body that we cannot.
        if access.limits_priority or claimed is not None or prompt.priority:
            prompt.priority = access.grant_priority(body.tenant, claimed, prompt.priority)
            lines += b"x-vllm-priority: %d\r\n" % prompt.priority

        needs = Needs(prompt, bool(prompt.blocks) or route.kind is Kind.UPLOAD)
        needs.queues, needs.own_key = route.kind not in _ENGINE_FREE, access.has_backend_key
        if route.kind is Kind.STORED:
            needs.stored_id, needs.credentials = stored_id(request.rel_url.raw_path), credentials
        elif fields is not None:
            needs.lacks_model, previous = (
                not fields.get("model"),
                fields.get("previous_response_id"),
            )
            if previous and isinstance(previous, str) and route.api is Api.RESPONSES:
                needs.stored_id = previous.encode(errors="replace").decode()
                needs.credentials = credentials
        if route.kind is Kind.UPLOAD:  # vLLM reads that part of a form as JSON, and we do not.
            needs.names_transfer = b"vllm_xargs" in body.data
        elif fields is None:
            needs.names_transfer = (
                bool(body.data) and "json" in headers.get("content-type", "json").lower()
            )
        else:
            needs.names_transfer = names_transfer(fields)
            is_long = prompt.tokens > config.settings.split_threshold
            needs.splittable = is_long and can_split(route.api, fields)
        # A client that takes us for a forward proxy sends a whole URL.
        target = request.raw_path if request.raw_path[0] == "/" else request.rel_url.raw_path_qs
        rank = headers.get("x-data-parallel-rank")
        return cls(route, request.method.encode(), to_bytes(target), lines, rank, body, needs)

    def under(self, traceparent: str) -> Self:
        """A copy that makes the backend's span a child of ours, in place of the caller's."""
        lines = _TRACEPARENT.sub(b"", self.lines) + b"traceparent: %b\r\n" % traceparent.encode()
        return msgspec.structs.replace(self, lines=lines)

    def wire(self, origin: Origin) -> tuple[bytes, bytes | bytearray]:
        """The head and the body, which must be sent at once: this spends a transfer's handle."""
        lines, body = self.lines, self.body.data
        if self.transfer:
            body = self.transfer.spend(body, origin.loop.time())
        if body or self.method not in (b"GET", b"HEAD"):
            lines += b"content-length: %d\r\n" % len(body)
        if self.rank and origin.endpoint.rank is None:
            lines += b"x-data-parallel-rank: %b\r\n" % to_bytes(self.rank)
        return origin.head(self.method, self.target, lines), body


async def prompt_to_explain(request: web.BaseRequest, body: Body, config: Config) -> Prompt:
    if (fields := await decode_object(body.data)) is None:
        raise ProxyError(
            400, "bad_body", f"The body must be a JSON object{syntax_fault(body.data)}."
        )
    alias, aliases = fields.get("model"), config.settings.models_file or {}
    if isinstance(alias, str) and alias in aliases:
        conversation = conversation_of(fields, request.headers.get("x-session-id"))
        fields["model"] = pick(aliases[alias], alias, conversation)
    return _prompt(request, fields, config, prefills=True)


async def read_fields(request: web.BaseRequest, body: Body) -> dict[str, Any] | None:
    content_type = request.headers.get("content-type", "")
    if content_type[:10].lower() == "multipart/":
        return form_fields(to_bytes(content_type), body.data)
    return await decode_object(body.data) if body.data else None


def _prompt(
    request: web.BaseRequest, fields: dict[str, Any] | None, config: Config, prefills: bool
) -> Prompt:
    prompt = describe(fields or {}, config.settings.prefix_char_length, prefills=prefills)
    if session := request.headers.get("x-session-id"):
        prompt.affinity = xxh3_64_intdigest(to_bytes(session))
    return prompt

"""The routes that the proxy answers itself: checks the caller's key, and asks the core."""

from urllib.parse import unquote

from aiohttp import web

from lbproxy.dispatch.contract import Core, PageReply, PageRequest
from lbproxy.errors import ProxyError
from lbproxy.proxy.body import Body, Buffer
from lbproxy.proxy.config import Config
from lbproxy.proxy.routes import Kind, Route
from lbproxy.proxy.upstream_request import prompt_of
from lbproxy.scheduler.prompt import Prompt
from lbproxy.tenants.access import claimed_tenant
from lbproxy.vllm.apis import CHAT
from lbproxy.vllm.decode import decode_object, syntax_fault


async def get_page(
    request: web.BaseRequest, route: Route, config: Config, core: Core, buffer: Buffer
) -> PageReply:
    if route.kind is Kind.STATUS and not core.responsive:
        raise ProxyError(503, "core_silent", "The proxy's scheduler does not answer.")
    if route.label == "/health":
        return PageReply(b"ok\n", headers={"Content-Type": "text/plain"})
    if route.label == "/metrics":
        config.access.require_for_metrics(request.headers)
    asked = PageRequest(route.label, unquote(request.rel_url.raw_path))
    with Body(buffer, "") as body:
        if route.kind is Kind.MODELS:
            asked.tenant = config.access.tenant(request.headers)
            asked.credentials = config.access.credentials(request.headers)
        elif route.kind is not Kind.STATUS:
            config.access.require_admin(request.headers, route.kind is Kind.ADMIN_CHANGE)
            await body.read(request)
        if route.kind is Kind.EXPLAIN:
            asked.prompt = await _prompt_to_explain(request, body, config, core)
        asked.body, asked.query = bytes(body.data), request.rel_url.raw_query_string
        return await core.page(asked)


async def _prompt_to_explain(
    request: web.BaseRequest, body: Body, config: Config, core: Core
) -> Prompt:
    """As for a chat of the tenant that the admin names: its salt is part of the hashes."""
    if (fields := await decode_object(body.data)) is None:
        message = f"The body must be a JSON object{syntax_fault(body.data)}."
        raise ProxyError(400, "bad_body", message)
    tenant, chat = claimed_tenant(request.headers), Route(CHAT.path, Kind.PROMPT, ("POST",), CHAT)
    if config.policy:
        await config.policy.check(core, tenant, chat, request.headers, CHAT.path, body.data, fields)
    return prompt_of(request, tenant, fields, config, prefills=True)

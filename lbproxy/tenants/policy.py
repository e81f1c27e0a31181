"""Holds a request to its tenant's terms, and puts a real model in place of an alias.

None of it runs for a proxy with one tenant, no tenants file and no models file.
"""

import re
import secrets
from typing import Any

from aiohttp import web
from xxhash import xxh3_64_hexdigest

from lbproxy.dispatch.contract import Admit, Core, ModelsOfResponse, Needs
from lbproxy.dispatch.stored import not_stored
from lbproxy.errors import ProxyError
from lbproxy.fleet.catalog import unknown_model
from lbproxy.proxy.body import Body
from lbproxy.proxy.client_response import ClientResponse
from lbproxy.proxy.config import Config
from lbproxy.proxy.headers import to_bytes
from lbproxy.proxy.routes import Api, Kind, Route, stored_id
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.fair_queue import expected_tokens
from lbproxy.tenants.aliases import conversation_of, pick
from lbproxy.vllm.edit import with_field
from lbproxy.vllm.multipart import with_form_model
from lbproxy.vllm.prompt_hash import describe

_MARKED_ID = re.compile(r"resp_([0-9a-f]{32})_([0-9a-f]{16})")
_OBJECT = re.compile(rb"\s*+\{")
_LONG_BODY = 512 << 10  # Beyond this, a body that we cannot read may yet be sound.


class TenantPolicy:
    def __init__(
        self,
        request: web.BaseRequest,
        route: Route,
        body: Body,
        reply: ClientResponse,
        config: Config,
        core: Core,
    ) -> None:
        self._request, self._route, self._body, self._reply = request, route, body, reply
        self._config, self._core = config, core
        self._tenant = config.settings.tenant(body.tenant)
        reply.record.asked = Prompt(tenant=body.tenant)

    async def impose(self, fields: dict[str, Any] | None) -> None:
        """Refuse the request, or change its body and its fields alike."""
        route, config, known = self._route, self._config, {} if fields is None else fields
        if route.kind is Kind.STORED:
            self._require_own(stored_id(self._request.rel_url.raw_path))
            return
        model, aliases = known.get("model"), config.settings.models_file
        if self._tenant.models is not None and self._body.data and model not in self._tenant.models:
            if model and isinstance(model, str):
                raise unknown_model(describe({"model": model}, 0, prefills=False).model or "")
            raise ProxyError(400, "model_required", "The request must name a model.")
        if route.api is Api.RESPONSES:
            self._mark_response(fields)
        if aliases and isinstance(model, str) and model in aliases:
            self._reply.record.alias = model
            self._set(known, "model", await self._target(model, aliases[model], known))
        if route.kind is Kind.PROMPT and route.api is Api.OTHER and config.access.limits_priority:
            self._bind_priority(fields)

    async def charge(self, needs: Needs) -> None:
        """Raises a 429 if the tenant is past a limit."""
        if not (self._tenant.requests_per_minute or self._tenant.tokens_per_minute):
            return
        record, prompt, tokens = self._reply.record, needs.prompt, 0
        if needs.uses_engine:
            generates = self._route.api or prompt.max_tokens
            tokens = expected_tokens(prompt) if generates else prompt.tokens
        record.asked = Prompt(prompt.model, tenant=prompt.tenant)
        self._reply.headers |= await self._core.ask(Admit(prompt.tenant, tokens))
        record.charged = tokens

    async def _target(self, alias: str, shares: dict[str, float], fields: dict[str, Any]) -> str:
        if len(shares) == 1:
            return next(iter(shares))
        headers, previous = self._request.headers, fields.get("previous_response_id")
        if self._route.api is Api.RESPONSES and isinstance(previous, str) and previous.isascii():
            credentials = self._config.access.credentials(headers)
            question = ModelsOfResponse(previous, self._body.tenant, credentials)
            for models in await self._core.ask(question):
                if held := {model: shares[model] for model in shares if model in models}:
                    shares = held
                    break
        return pick(shares, alias, conversation_of(fields, headers.get("x-session-id")))

    def _mark_response(self, fields: dict[str, Any] | None) -> None:
        """vLLM makes `request_id` the response's id. Marked, it shows every replica its owner."""
        if fields is None:
            if self._config.has_several_tenants:  # It could refer to anybody's response.
                raise ProxyError(400, "bad_body", "The body cannot be read as a JSON object.")
            return
        self._require_own(fields.get("previous_response_id"))
        self._require_own(fields.get("request_id"))
        is_stored = fields.get("store") is not False and "request_id" not in fields
        if is_stored and self._config.has_several_tenants:
            unique = secrets.token_hex(16)
            self._set(fields, "request_id", f"resp_{unique}_{self._mark(unique)}")

    def _require_own(self, response_id: object) -> None:
        marked = isinstance(response_id, str) and _MARKED_ID.fullmatch(response_id)
        if marked and marked[2] != self._mark(marked[1]):
            raise not_stored(marked[0])

    def _mark(self, unique: str) -> str:
        return xxh3_64_hexdigest(f"{unique}{self._body.tenant}".encode())

    def _bind_priority(self, fields: dict[str, Any] | None) -> None:
        """On these routes vLLM reads the body's priority, and not the header's."""
        best = self._tenant.best_priority
        if fields is None:
            if len(self._body.data) > _LONG_BODY and _OBJECT.match(self._body.data):
                self._set({}, "priority", max(0, best))
        elif "priority" in fields or (best > 0 and not (self._route.is_extra or self._is_form())):
            claimed = fields.get("priority")
            if isinstance(claimed, str) and claimed.isalpha():
                return  # No number, but on an extra route it may mean something else.
            if type(claimed) is not int:  # vLLM also takes "-5" and -5.0.
                self._set(fields, "priority", max(0, best))
            elif claimed < best:
                self._set(fields, "priority", best)

    def _is_form(self) -> bool:
        return self._request.headers.get("content-type", "")[:10].lower() == "multipart/"

    def _set(self, fields: dict[str, Any], name: str, value: str | int) -> None:
        body, fields[name] = self._body, value
        if not self._is_form():
            edited = with_field(body.data, name, value)
        elif name == "model":
            content_type = to_bytes(self._request.headers["content-type"])
            edited = with_form_model(content_type, body.data, str(value))
        else:
            return
        body.replace(edited)

"""Checks a request against its tenant's terms, and changes it so that vLLM keeps to them too.

A proxy without keys, a tenants file or a models file has no policy, and runs none of this.
"""

import re
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from lbproxy.dispatch.contract import Core
from lbproxy.errors import ProxyError
from lbproxy.fleet.catalog import unknown_model
from lbproxy.proxy.headers import RequestHeaders
from lbproxy.proxy.routes import Kind, Route
from lbproxy.settings import Settings
from lbproxy.settings.aliases import Shares
from lbproxy.tenants import caches, ids
from lbproxy.tenants.access import Access, has_several_tenants
from lbproxy.tenants.aliases import AliasNames, conversation_of, pick
from lbproxy.tenants.charge import Charge, estimate
from lbproxy.tenants.sessions import session_of
from lbproxy.vllm.decode import PartialFields, syntax_fault
from lbproxy.vllm.edit import set_fields
from lbproxy.vllm.forms import MAX_PARTS, Form
from lbproxy.vllm.prompt_hash import hash_text
from lbproxy.vllm.values import as_flag, clean_name

_READ_PRIORITY_HEADER = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_NO_TRANSFERS = "This proxy takes no `kv_transfer_params` or `ec_transfer_params` from callers."
_MAX_INPUTS_IN_HEADER = 256  # vLLM's `metadata` header has about 110 bytes for each.
_STORED_TARGET = re.compile(r"(/v1/responses/)([^/?]+)")
# In UTF-8, UTF-16 or UTF-32. Its start is enough, and a long run of blanks counts too.
_LIKE_JSON = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]{0,256}+[\s\0{]")

Fields = dict[str, Any]


class CheckedRequest(NamedTuple):
    """A request as it may be forwarded."""

    body: bytes | bytearray
    target: str
    alias: str | None = None
    charge: Charge | None = None
    """None for a request that is free: one that reads or cancels a stored response."""
    hidden_header: str | None = None
    """A header of the answer that we have asked for, and the caller has not."""


class TenantPolicy:
    """The terms of all tenants, and the aliases, under one snapshot of the settings."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._access = settings, Access(settings)
        self._salts, self._aliases = caches.Salts(settings), settings.models_file or {}
        self._alias_names = AliasNames(self._aliases)
        self._has_terms = bool(settings.api_keys) or settings.tenants_file is not None
        self._separates_ids = has_several_tenants(settings)

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        is_needed = settings.api_keys or settings.models_file or settings.tenants_file is not None
        return cls(settings) if is_needed else None

    async def check(
        self,
        core: Core,
        tenant: str,
        route: Route,
        headers: RequestHeaders,
        target: str,
        body: bytes | bytearray,
        fields: Fields | None,
    ) -> CheckedRequest:
        """Refuse the request with a `ProxyError`, or change its body and its `fields` alike."""
        if route.kind is Kind.STORED:
            return CheckedRequest(body, self._stored_target(tenant, target))
        if self._has_terms and body:
            _require_readable(route, body, fields)
        if fields is None:
            if body:
                self._require_allowed(tenant, None, None)
            return CheckedRequest(body, target, None, Charge(tenant))
        if self._settings.api_keys and _has_transfer_params(fields):
            raise ProxyError(400, "own_transfer", _NO_TRANSFERS)
        alias = await self._alias_for(core, model := fields.get("model"))
        self._require_allowed(tenant, model, alias)

        changes: Fields = {}
        if self._has_terms and route.kind is Kind.PROMPT and not isinstance(fields, Form):
            changes = await self._required_changes(tenant, route, body, fields)
        elif route.kind is Kind.PLAIN and (salt := self._salts.of(tenant)):
            changes = await _salted_media(salt, body, fields)  # Tokenizing caches media too.
        if route.api.stores_answers and "request_id" not in fields and fields.get("background"):
            # To bill it we need its id, even if its caller leaves before any answer.
            changes.setdefault("request_id", ids.new_response_id(tenant))
        if alias:
            shares = self._aliases[alias]
            previous = changes.get("previous_response_id") or fields.get("previous_response_id")
            if len(shares) > 1 and route.api.stores_answers:
                shares = await self._able_to_continue(core, tenant, headers, previous, shares)
            changes["model"] = _pick(shares, alias, headers, fields)
        if changes and body:
            body = set_fields(body, fields, changes)
        else:
            fields |= changes

        uses_engine = route.kind is not Kind.PLAIN
        charge = estimate(tenant, route.label, fields, len(body)) if uses_engine else Charge(tenant)
        hidden_header = "metadata" if "encoding_format" in changes else None
        return CheckedRequest(body, target, alias, charge, hidden_header)

    def request_id(self, tenant: str, route: Route, given: str) -> str:
        """The `x-request-id` for the backend.

        vLLM makes that id unique for a generation. On audio and scoring routes it aborts and
        caches by the id as it came, so one tenant could hit another's request by reusing it.
        """
        is_safe = route.api.generates or not self._separates_ids
        return given if is_safe else ids.own_request_id(tenant, given)

    def would_share_cache(self, route: Route) -> bool:
        """Whether tenants that are to be kept apart would meet in a prefix cache on this route."""
        return self._salts.are_several and route.label in caches.UNSALTED_ROUTES

    def affinity(self, tenant: str, session_hash: int) -> int:
        """Two tenants' sessions of one name are two conversations, unless they share a cache."""
        salt = self._salts.of(tenant)
        return hash_text(salt, session_hash) if salt else session_hash

    async def _alias_for(self, core: Core, model: object) -> str | None:
        if not (self._aliases and model and isinstance(model, str)):
            return None
        alias = self._alias_names.find(model)
        if alias and alias != model and await core.has_model(clean_name(model)):
            return None  # A real model wins over a pattern.
        return alias

    async def _required_changes(
        self, tenant: str, route: Route, body: bytes | bytearray, fields: Fields
    ) -> Fields:
        """The fields that make vLLM keep to the tenant's terms, and report what it used."""
        changes = _changes_for_usage(route, fields)
        if self._separates_ids and (route.api.stores_answers or route.is_extra):
            changes |= _own_ids(tenant, route, fields)
        if self._access.limits_priority and route.label not in _READ_PRIORITY_HEADER:
            changes |= _granted_priority(self._settings.tenant(tenant).best_priority, route, fields)
        if salt := self._salts.of(tenant):
            changes["cache_salt"] = caches.cache_salt(salt, fields.get("cache_salt"))
            changes |= await _salted_media(salt, body, fields)
        return changes

    def _stored_target(self, tenant: str, target: str) -> str:
        if not self._separates_ids:
            return target
        return _STORED_TARGET.sub(
            lambda match: match[1] + ids.own_response_id(tenant, unquote(match[2])), target, 1
        )

    def _require_allowed(self, tenant: str, model: object, alias: str | None) -> None:
        allowed = self._settings.tenant(tenant).models
        if allowed is None or model in allowed or alias in allowed:
            return
        if model and isinstance(model, str):
            raise unknown_model(clean_name(model))
        raise ProxyError(400, "model_required", "The request must name a model.")

    async def _able_to_continue(
        self, core: Core, tenant: str, headers: RequestHeaders, previous: object, shares: Shares
    ) -> Shares:
        """Those of an alias's models that can go on from a stored response."""
        if isinstance(previous, str) and previous.isascii():
            credentials = self._access.credentials(headers)
            for models in await core.models_of_response(previous, tenant, credentials):
                if able := {model: shares[model] for model in shares if model in models}:
                    return able
        return shares


def _require_readable(route: Route, body: bytes | bytearray, fields: Fields | None) -> None:
    """Terms bind only if we read a body as vLLM will. Raises a 400 if we cannot be sure of that."""
    if route.kind is Kind.UPLOAD:
        if isinstance(fields, Form):
            return
        message = f"The body must be a well-formed multipart form of at most {MAX_PARTS} parts."
    elif route.is_extra and (isinstance(fields, Form) or not _LIKE_JSON.match(body)):
        return  # Such a route may take anything.
    elif fields is None or isinstance(fields, Form):
        fault = syntax_fault(body) or ", and this one is not, or has too many values to check"
        message = f"The body must be a JSON object{fault}."
    elif b"\0" in body[:4]:
        message = "The body must be in UTF-8."
    elif isinstance(fields, PartialFields) and not fields.is_exact:
        message = "A body this large must be strict JSON, without NaN or lone surrogates."
    else:
        return
    raise ProxyError(400, "bad_body", message)


def _has_transfer_params(fields: Fields) -> bool:
    """They name a host for vLLM to contact, and cache blocks that may have anybody's prompt."""
    sampling = fields.get("sampling_params")
    extra_args = sampling.get("extra_args") if isinstance(sampling, dict) else None
    return any(
        place.get(name) is not None
        for place in (fields, fields.get("vllm_xargs"), extra_args)
        if isinstance(place, dict)
        for name in _TRANSFER_FIELDS
    )


def _changes_for_usage(route: Route, fields: Fields) -> Fields:
    changes: Fields = {}
    # That format has no usage. `bytes` has the same body, and its usage in a header.
    if fields.get("encoding_format") == "bytes_only" and not route.api.generates:
        lists = [
            each for name in ("input", "messages") if isinstance(each := fields.get(name), list)
        ]
        if all(len(each) <= _MAX_INPUTS_IN_HEADER or type(each[0]) is int for each in lists):
            changes["encoding_format"] = "bytes"
    # vLLM also takes "true" and 1. The rest of the proxy, which asks for usage, knows only `true`.
    for name in ("stream", "background"):
        if (flag := as_flag(given := fields.get(name))) is not None and flag is not given:
            changes[name] = flag
    # That route cannot stream. Asked to, it generates everything and reports only its last token.
    if route.label == "/v1/chat/completions/batch" and fields.get("stream"):
        changes["stream"] = False
    return changes


def _own_ids(tenant: str, route: Route, fields: Fields) -> Fields:
    """vLLM stores a response under the request's `request_id`, over any other of that id."""
    names = ("previous_response_id",) if route.is_extra else ("previous_response_id", "request_id")
    changes = {
        name: ids.own_response_id(tenant, given)
        for name in names
        if isinstance(given := fields.get(name), str)
    }
    if not route.is_extra and "request_id" not in fields and fields.get("store") is not False:
        changes["request_id"] = ids.new_response_id(tenant)
    return changes


def _granted_priority(best: int, route: Route, fields: Fields) -> Fields:
    """For the routes on which vLLM reads the body's priority, and not our header."""
    if "priority" not in fields:
        return {"priority": best} if best > 0 and not route.is_extra else {}
    claimed = fields["priority"]
    if isinstance(claimed, str) and claimed.isalpha():
        return {}  # No number, but on an extra route it may mean something else.
    if type(claimed) is not int:  # vLLM also takes "-5" and -5.0.
        return {"priority": max(0, best)}
    return {"priority": best} if claimed < best else {}


async def _salted_media(salt: str, body: bytes | bytearray, fields: Fields) -> Fields:
    if not isinstance(fields, PartialFields):
        return caches.salt_media_ids(salt, fields)
    if await caches.may_have_media_ids(body):
        raise ProxyError(400, "bad_body", "A body this large cannot give its media a `uuid`.")
    return {}


def _pick(shares: Shares, alias: str, headers: RequestHeaders, fields: Fields) -> str:
    if len(shares) == 1:
        return next(iter(shares))
    return pick(shares, alias, conversation_of(fields, session_of(headers)))

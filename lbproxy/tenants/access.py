"""Authenticates callers and admins, and chooses the key and priority that a backend is sent."""

import hashlib
import hmac
import re
from collections.abc import Mapping

from lbproxy.errors import ProxyError
from lbproxy.proxy.headers import RequestHeaders, to_bytes
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.settings import Settings

_TENANT = re.compile(r"[ -~]{1,128}")
_PRIORITY = re.compile(r"[-+]?[0-9]{1,20}")
_PRIORITY_LIMIT = 2**31  # vLLM's priorities are signed 32-bit numbers.


def bearer_line(key: str | None) -> bytes:
    return b"authorization: Bearer %b\r\n" % key.encode() if key else b""


def claimed_tenant(headers: RequestHeaders) -> str:
    claimed = headers.get("x-tenant-id")
    return claimed if claimed and _TENANT.fullmatch(claimed) else DEFAULT_TENANT


def has_several_tenants(settings: Settings) -> bool:
    """Whether the keys belong to more than one tenant. Then each is kept apart from the others."""
    return len({tenant or DEFAULT_TENANT for tenant in settings.api_keys.values()}) > 1


class _Keyring:
    """Finds a key's owner. Only digests are compared, so the time taken gives no key away."""

    def __init__(self, owners: Mapping[str, str | None]) -> None:
        digests = {hashlib.sha256(key.encode()).digest(): owner for key, owner in owners.items()}
        self._entries = {d[:8]: (d, owner or DEFAULT_TENANT) for d, owner in digests.items()}

    def owner(self, headers: RequestHeaders) -> str | None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = hashlib.sha256(to_bytes(key).strip()).digest()
            if (entry := self._entries.get(digest[:8])) and hmac.compare_digest(entry[0], digest):
                return entry[1]
        return None


class Access:
    """The keys of one snapshot of the settings."""

    def __init__(self, settings: Settings) -> None:
        api_keys, backend_key = settings.api_keys, settings.backend_api_key
        self._callers = _Keyring(api_keys) if api_keys else None
        self._admins = _Keyring({settings.admin_key: None}) if settings.admin_key else None
        self._backend_line = bearer_line(backend_key) if backend_key or api_keys else None
        self.has_backend_key = self._backend_line is not None
        self._terms, self.limits_priority = settings.tenant, settings.tenants_file is not None

    def tenant(self, headers: RequestHeaders) -> str:
        """Raises a 401 if keys are set and the caller has none of them."""
        if self._callers is None:
            return claimed_tenant(headers)
        if (tenant := self._callers.owner(headers)) is None:
            raise ProxyError(401, "invalid_api_key", "A valid API key is required.")
        return tenant

    def require_admin(self, headers: RequestHeaders, to_change: bool) -> None:
        if self._admins is not None:
            if self._admins.owner(headers) is None:
                raise ProxyError(401, "invalid_api_key", "The admin key is required.")
        elif to_change or self._backend_line is not None:
            raise ProxyError(
                401, "invalid_api_key", "This needs LBPROXY_ADMIN_KEY, which is not set."
            )

    def require_for_metrics(self, headers: RequestHeaders) -> None:
        """They show every tenant's usage and every backend's address."""
        if self._callers is None:
            return
        if self._admins is None or self._admins.owner(headers) is None:
            message = "With API keys, /metrics needs LBPROXY_ADMIN_KEY, or LBPROXY_METRICS_PORT."
            raise ProxyError(401, "invalid_api_key", message)

    def credentials(self, headers: RequestHeaders) -> bytes:
        """The header lines that identify the request to the backend."""
        if self._backend_line is not None:
            return self._backend_line
        lines = b""
        for name in ("authorization", "x-api-key"):
            if name in headers:
                lines += to_bytes(f"{name}: {headers[name]}\r\n")
        return lines

    def grant_priority(self, tenant: str, header: str | None, in_body: int) -> int:
        """The header wins over the body, as in vLLM."""
        claimed = int(header) if header and _PRIORITY.fullmatch(header) else in_body
        if self.limits_priority:
            claimed = max(claimed, self._terms(tenant).best_priority)
        return claimed and max(-_PRIORITY_LIMIT, min(_PRIORITY_LIMIT - 1, claimed))

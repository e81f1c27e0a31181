"""Who is calling, what they may claim, and which key goes on to the backend."""

import hashlib
import hmac
import re
from collections.abc import Mapping

from lbproxy.routing.prompt import DEFAULT_TENANT
from lbproxy.routing.refusal import Refusal

_TENANT = re.compile(rb"[ -~]{1,128}")
_PRIORITY = re.compile(rb"[-+]?\d{1,20}")
_PRIORITY_LIMIT = 2**31  # vLLM's priorities are signed 32-bit numbers.


def bearer_line(key: str | None) -> bytes:
    return b"authorization: Bearer %b\r\n" % key.encode() if key else b""


class _Keyring:
    """Only digests are compared, so the time taken tells nothing about a key."""

    def __init__(self, owners: Mapping[str, str | None]) -> None:
        digests = {hashlib.sha256(key.encode()).digest(): owner for key, owner in owners.items()}
        self._entries = {d[:8]: (d, owner or DEFAULT_TENANT) for d, owner in digests.items()}

    def owner(self, noted: dict[bytes, bytes]) -> str | None:
        scheme, _, token = noted.get(b"authorization", b"").partition(b" ")
        for key in (token if scheme.lower() == b"bearer" else b"", noted.get(b"x-api-key", b"")):
            digest = hashlib.sha256(key.strip()).digest()
            if (entry := self._entries.get(digest[:8])) and hmac.compare_digest(entry[0], digest):
                return entry[1]
        return None


class Access:
    def __init__(
        self,
        api_keys: Mapping[str, str | None],
        backend_key: str | None,
        admin_key: str | None,
        best_priorities: Mapping[str, int] | None,
    ) -> None:
        """Without `best_priorities`, any priority may be claimed."""
        self._callers = _Keyring(api_keys) if api_keys else None
        self._admins = _Keyring({admin_key: None}) if admin_key else None
        self._backend_line = bearer_line(backend_key) if backend_key or api_keys else None
        self._best_priorities = best_priorities
        self.limits_priority = best_priorities is not None

    def tenant(self, noted: dict[bytes, bytes]) -> str:
        """Raises a 401 if keys are set and the caller has none of them."""
        if self._callers is None:
            claimed = noted.get(b"x-tenant-id")
            return claimed.decode() if claimed and _TENANT.fullmatch(claimed) else DEFAULT_TENANT
        if (tenant := self._callers.owner(noted)) is None:
            raise Refusal(401, "invalid_api_key", "A valid API key is required.")
        return tenant

    def require_admin(self, noted: dict[bytes, bytes], *, to_change: bool) -> None:
        if self._admins is not None:
            if self._admins.owner(noted) is None:
                raise Refusal(401, "invalid_api_key", "The admin key is required.")
        elif to_change or self._backend_line is not None:
            raise Refusal(401, "invalid_api_key", "This needs LBPROXY_ADMIN_KEY, which is not set.")

    def credentials(self, noted: dict[bytes, bytes]) -> bytes:
        """The header lines that identify the request to the backend."""
        if self._backend_line is not None:
            return self._backend_line
        lines = b""
        for name in (b"authorization", b"x-api-key"):
            if name in noted:
                lines += b"%b: %b\r\n" % (name, noted[name])
        return lines

    def grant_priority(self, tenant: str, header: bytes | None, in_body: int) -> int:
        """The header wins over the body, as in vLLM."""
        claimed = int(header) if header and _PRIORITY.fullmatch(header) else in_body
        if (limits := self._best_priorities) is not None:
            claimed = max(claimed, limits.get(tenant, limits.get(DEFAULT_TENANT, 0)))
        return claimed and max(-_PRIORITY_LIMIT, min(_PRIORITY_LIMIT - 1, claimed))

"""Keeps tenants out of each other's caches on the backends.

vLLM's prefix cache is divided by a request's `cache_salt`. Its caches of images and other media
are not: they go by the ids that callers give, so each such id is tied to the salt as well.
"""

import asyncio
import hmac
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lbproxy.errors import ProxyError
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.settings import Settings
from lbproxy.tenants.access import has_several_tenants
from lbproxy.vllm.decode import SLICE_BYTES

UNSALTED_ROUTES = ("/v2/embed", "/v1/audio/transcriptions", "/v1/audio/translations")
"""vLLM drops a salt there."""

_PART_FIELDS = frozenset(
    (
        *("messages", "input", "content_parts", "previous_input_messages", "query", "queries"),
        *("documents", "items", "text_1", "text_2", "data_1", "data_2"),
    )
)
"""The fields in which a content part, and so a media id, can stand."""
_NESTING_KEYS = ("content", "output")
_MAX_ITEMS = 70_000  # More than real messages come to, in a body that is decoded whole.


class Salts:
    """The salt of each tenant's cache. Replicas with the same settings arrive at the same ones.

    The proxy replaces whatever salt a caller sends, so knowing another's is of no use here. They
    are made from a key all the same, for the sake of anybody who can reach a backend directly.
    The backend's key is best, since changing it already means restarting vLLM.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._all_are_salted = settings, has_several_tenants(settings)
        self._keys: dict[str, str] = {}
        """For each cache, the first of its tenants' keys in alphabetical order."""
        for key, tenant in sorted(settings.api_keys.items()):
            self._keys.setdefault(self._cache_of(tenant or DEFAULT_TENANT), key)
        self._salts = {cache: self._make(cache) for cache in self._keys}
        self.are_several = len(self._salts) > 1

    def of(self, tenant: str) -> str | None:
        """None if the tenant needs no salt."""
        if not (self._all_are_salted or self._settings.tenant(tenant).cache):
            return None
        cache = self._cache_of(tenant)
        return self._salts.get(cache) or self._make(cache)

    def _cache_of(self, tenant: str) -> str:
        shared = self._settings.tenant(tenant).cache
        return f"cache {shared}" if shared else f"tenant {tenant}"

    def _make(self, cache: str) -> str:
        return salted(self._settings.backend_api_key or self._keys.get(cache, ""), cache)


def salted(salt: str, text: str) -> str:
    """128 bits in hex, since vLLM refuses some of base64's characters in a salt."""
    return hmac.digest(salt.encode(), text.encode("utf-8", "surrogatepass"), "sha256")[:16].hex()


def cache_salt(salt: str, callers_own: object) -> str:
    """A caller's own salt divides its tenant's cache further."""
    if callers_own is None:
        return salt
    if not isinstance(callers_own, str) or not callers_own:
        raise ProxyError(400, "bad_body", "`cache_salt` must be a string that is not empty.")
    return salted(salt, callers_own)


def salt_media_ids(salt: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Replace each media id in the fields, and return the fields that may have changed."""
    searched, changed = {name: fields[name] for name in _PART_FIELDS & fields.keys()}, {}
    for part in _parts_with_ids(searched.values()):
        part["uuid"], changed = salted(salt, str(part["uuid"])), searched
    features = fields.get("features")  # Of `/inference/v1/generate`.
    if isinstance(features, dict) and isinstance(hashes := features.get("mm_hashes"), dict):
        for kind, ids in hashes.items():
            if isinstance(ids, list):
                hashes[kind], changed["features"] = [salted(salt, str(i)) for i in ids], features
    return changed


def _parts_with_ids(values: Iterable[Any]) -> Iterator[dict[str, Any]]:
    unseen = [*values]
    for _ in range(_MAX_ITEMS):
        if not unseen:
            return
        if type(item := unseen.pop()) is list:
            if item and type(item[0]) is not int:  # Token ids may be many.
                unseen += [each for each in item if each and type(each) is not str]
        elif type(item) is dict:
            if item.get("uuid") is not None:
                yield item
            unseen += [each for key in _NESTING_KEYS if type(each := item.get(key)) is list]
    raise ProxyError(400, "bad_body", "The body has too many messages or parts to check.")


def _any_spelling(key: str) -> str:
    return "".join(rf"(?:{letter}|\\u00(?i:{ord(letter):x}))" for letter in key)


_MEDIA_ID_KEY = re.compile(f'"(?:{_any_spelling("uuid")}|{_any_spelling("mm_hashes")})"'.encode())
_LONGEST_KEY = len("mm_hashes") * len("\\u0000") + 2


async def may_have_media_ids(body: bytes | bytearray) -> bool:
    """For a body that was not decoded whole."""
    for start in range(0, len(body), SLICE_BYTES):
        if _MEDIA_ID_KEY.search(body, start, start + SLICE_BYTES + _LONGEST_KEY):
            return True
        await asyncio.sleep(0)
    return False

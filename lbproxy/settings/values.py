"""The spellings that settings accept. Each parser raises ValueError with what it expected."""

import re
import ssl
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from lbproxy.fleet.sources.addresses import (
    FileSource,
    Source,
    parse_source,
    read_backend_file,
    split_list,
)
from lbproxy.scheduler.plugins import load_class
from lbproxy.textfile import read_text

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9} | {
    letter + ending: 1024**power
    for power, letter in enumerate("kmg", 1)
    for ending in ("", "i", "ib")
}
_OFF = ("off", "none", "no", "false")  # YAML reads a bare `off` as false.
_PRINTABLE = re.compile(r"[!-~]+")
_VARIABLE = re.compile(r"\$\{\w+(:-)?\}|^\$\(?[A-Z][A-Z_]+\d?\)?$")
_COMMENT = re.compile(r"(?m)((?<!\S)#|(?<=,)#(?!\S)).*")


def duration(value: Any) -> float:
    if (text := str(value).lower()) in _OFF:
        return 0
    match = _QUANTITY.fullmatch(text)
    if not match or match[2] not in _SECONDS:
        raise ValueError("expected seconds, or a time such as 500ms or 5m")
    return float(match[1]) * _SECONDS[match[2]]


def size(value: Any) -> int:
    match = _QUANTITY.fullmatch(str(count(value)).lower())
    if not match or match[2] not in _BYTES:
        raise ValueError("expected bytes, or a size such as 64MiB")
    return int(float(match[1]) * _BYTES[match[2]])


def count(value: Any) -> Any:
    if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", str(value)):
        raise ValueError("expected a whole number, without a thousands separator")
    return value


def zero_if_off(value: Any) -> Any:
    return 0 if str(value).lower() in _OFF else value


def load_factor(value: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?)\s*(%?)", str(value))
    factor = float(match[1]) if match else 0
    if match and (match[2] or factor >= 100):
        factor /= 100
    if factor < 1:
        raise ValueError("expected a number of at least 1, such as 1.25 or 125%")
    return factor


def choice(names: Collection[str], plugin_method: str | None = None) -> Callable[[Any], str]:
    def squash(name: str) -> str:
        return re.sub(r"[-_ ]", "", name.lower())

    def parse(value: Any) -> str:
        if plugin_method and ":" in (text := str(value)):
            load_class(text, plugin_method)
            return text
        if "off" in names and str(value).lower() in _OFF:
            return "off"
        for name in names:
            if squash(name) == squash(str(value)):
                return name
        custom = " or package.module:Class" if plugin_method else ""
        raise ValueError(f"expected one of {', '.join(names)}{custom}")

    return parse


def log_level(value: Any) -> str:
    name = "warning" if str(value).lower() == "warn" else value
    return choice(("debug", "info", "warning", "error", "critical"))(name)


def words(value: Any) -> tuple[str, ...]:
    return tuple(split_list(value) if isinstance(value, str) else value)


def sources(value: Any) -> tuple[Source, ...]:
    parsed, faults = [], []
    for text in words(value):
        try:
            parsed.append(source := parse_source(text))
            if isinstance(source, FileSource) and source.path.is_file():  # It may yet be written.
                read_backend_file(source)
        except (ValueError, OSError) as error:
            faults.append(str(error))
    if faults:
        raise ValueError("\n".join(faults))
    return tuple(dict.fromkeys(parsed))


def routes(value: Any) -> tuple[str, ...]:
    if not all(re.fullmatch(r"/[\w./~-]*\*?", path, re.ASCII) for path in words(value)):
        raise ValueError("expected paths such as /v1/decisions or /cohere/*")
    return words(value)


def _expanded(value: str) -> str:
    if _VARIABLE.search(value):
        raise ValueError("names a variable that is empty, not set or not expanded")
    return value


def secret(value: Any) -> str:
    if not _PRINTABLE.fullmatch(_expanded(value)):
        raise ValueError("a key must be printable ASCII, without spaces")
    return str(value)


def api_keys(value: Any) -> dict[str, str | None]:
    """Map each key to its tenant."""
    keys: dict[str, str | None] = {}
    text = _expanded(_COMMENT.sub("", value).strip())
    if ";" in text and not text.startswith("["):
        raise ValueError("has a `;`: separate keys with commas, or give them as a JSON array")
    # In `key -- the team`, each word of the note would become a key.
    if re.search(r"((?<!\S)([-=|:*]+|//)|#)[ \t]+[^\s,]", text):
        raise ValueError("has a note or a stray mark: a comment starts with ` #`")
    for number, entry in enumerate(words(text), 1):
        tenant, colon, key = entry.partition(":")
        if colon and not (tenant and key):
            raise ValueError(f"entry {number} should be key or tenant:key")
        key, owner = (key, secret(tenant)) if colon else (entry, None)
        if keys.setdefault(secret(key), owner) != owner:
            raise ValueError(f"entry {number} gives an earlier key to another tenant")
    if not keys:
        raise ValueError("has no key")
    return keys


def redis_url(value: Any) -> str:
    if not re.match(r"(rediss?|unix)://", _expanded(value)):
        raise ValueError("expected a URL such as redis://host:6379/0")
    try:
        from redis.asyncio.connection import parse_url
    except ImportError:
        raise ValueError("needs the redis package: install lbproxy's `redis` extra") from None
    try:
        parse_url(value)
    except ValueError:  # Its message may quote the password.
        raise ValueError("expected a URL such as redis://host:6379/0") from None
    return str(value)


def ca_file(value: Any) -> str:
    """Return the certificates themselves, so that a later fault in the file does no harm."""
    try:
        pem = read_text(Path(value)).encode("ascii", "ignore").decode()  # Bundles have comments.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load certificates: {error}") from None
    return pem

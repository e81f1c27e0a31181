"""Parses `LBPROXY_BACKENDS` and backend lists into servers and sources."""

import ipaddress
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

from lbproxy.textfile import read_text
from lbproxy.upstream.endpoint import Endpoint

MAX_WEIGHT = 100
MAX_RANKS = 1024
PREFILL, DECODE = "prefill", "decode"
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,62})(\.[a-z0-9_][a-z0-9_-]{0,62})*\.?")
_KUBERNETES = re.compile(r"([a-z0-9-]+)(?:/([a-z0-9-]+))?:([a-z0-9-]+)/?")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))


@dataclass(frozen=True)
class Options:
    """What an address's query says about its backends, such as `?weight=2`."""

    weight: float = 1.0
    ranks: int | None = None
    models: tuple[str, ...] = ()
    cache_tokens: int | None = None
    role: str | None = None


@dataclass(frozen=True)
class Target:
    """One server."""

    endpoint: Endpoint
    options: Options

    def __str__(self) -> str:
        return self.endpoint.url


@dataclass(frozen=True)
class FileSource:
    """`file://`: a list of servers in a file."""

    path: Path
    options: Options

    def __str__(self) -> str:
        return f"file://{self.path}"


@dataclass(frozen=True)
class DnsSource:
    """`dns+http://`: a server for each address of a name."""

    endpoint: Endpoint
    options: Options

    def __str__(self) -> str:
        return f"dns+{self.endpoint.url}"


@dataclass(frozen=True)
class KubernetesSource:
    """`k8s://`: the ready pods of a Service, or of a label selector."""

    namespace: str
    service: str | None
    selector: str | None
    port: str
    """A number or a port's name."""
    options: Options

    def __str__(self) -> str:
        if self.service:
            return f"k8s://{self.namespace}/{self.service}:{self.port}"
        return f"k8s://{self.namespace}:{self.port}?selector={quote(self.selector or '')}"


Source = Target | FileSource | DnsSource | KubernetesSource


def of_one_family(targets: list[Target]) -> list[Target]:
    """Prefer IPv4. A dual-stack pod is listed twice, and would count as two backends."""
    return [target for target in targets if ":" not in target.endpoint.host] or targets


def roles_first(targets: Iterable[Target]) -> list[Target]:
    """Put listings with a role first, so that they win if a server is listed twice."""
    return sorted(targets, key=lambda target: target.options.role is None)


def split_list(text: str) -> list[str]:
    """Split a JSON array of strings, or text separated by commas, semicolons or white space."""
    text = text.translate(_INVISIBLE).strip()
    if not re.match(r"""\[\s*["'\]]""", text):  # `[::1]:8000` starts with a bracket too.
        return [item.strip("\"'") for item in re.split(r"[\s,;]+", text) if item.strip("\"'")]
    try:
        items = json.loads(text)
    except ValueError:
        items = None
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("is not a valid JSON array of strings")
    return [item.strip() for item in items if item.strip()]


def parse_source(text: str, defaults: Options | None = None) -> Source:
    """Raise ValueError with a message that names the text and its fault."""
    if "@" in text.partition("?")[0] and not text.startswith("file:"):
        raise ValueError("an address holds credentials; use LBPROXY_BACKEND_API_KEY instead")
    try:
        return _parse(text, defaults or Options())
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}") from None


def parse_target(text: str, defaults: Options | None = None) -> Target:
    if not isinstance(target := parse_source(text, defaults), Target):
        raise ValueError(f"{text!r}: expected one backend, such as http://host:8000")
    return target


def read_backend_file(source: FileSource) -> list[Target]:
    targets: list[Target] = []
    for number, line in enumerate(read_text(source.path).split("\n"), 1):
        try:
            targets += _parse_line(line, source.options)
        except ValueError as error:
            raise ValueError(f"{source.path}, line {number}: {error}") from None
    return targets


@lru_cache(maxsize=8192)  # A change to a long list leaves most lines as they were.
def _parse_line(line: str, defaults: Options) -> tuple[Target, ...]:
    return tuple(parse_target(text, defaults) for text in split_list(line.partition("#")[0]))


def _parse(text: str, defaults: Options) -> Source:
    if "\ufffd" in text:
        raise ValueError("is not UTF-8")
    parts = urlsplit(text if "://" in text else f"//{text}")
    query = parse_qsl(parts.query, keep_blank_values=True)
    if parts.scheme == "k8s":
        return _kubernetes(parts, query)
    options = _options(query, defaults)
    if parts.scheme == "file":
        return FileSource(Path(unquote(parts.netloc + parts.path)), options)
    if parts.scheme in ("dns+http", "dns+https"):
        return DnsSource(_endpoint(parts), options)
    if parts.scheme not in ("http", "https", ""):
        raise ValueError("the scheme must be http, https, file, dns+http, dns+https or k8s")
    return Target(_endpoint(parts), options)


def _endpoint(parts: SplitResult) -> Endpoint:
    try:
        port = parts.port
    except ValueError:
        port = 0
    if port == 0:
        raise ValueError("the port must be a number from 1 to 65535")
    if port is None and not parts.scheme:
        raise ValueError("expected a URL or host:port")
    try:
        host = str(ipaddress.ip_address(parts.hostname or ""))
    except ValueError:
        host = (parts.hostname or "").encode("idna").decode()
        if not _HOST_NAME.fullmatch(host):
            raise ValueError("the host is no name or IP address") from None
    tls = parts.scheme.endswith("https")
    prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%:@+=~")
    return Endpoint(host, port or (443 if tls else 80), tls, prefix)


def _kubernetes(parts: SplitResult, query: list[tuple[str, str]]) -> KubernetesSource:
    selector = ",".join(value for name, value in query if name == "selector" and value)
    match = _KUBERNETES.fullmatch(parts.netloc + parts.path)
    if not match or bool(match[2]) == bool(selector):
        raise ValueError("expected k8s://namespace/service:port or k8s://namespace:port?selector=")
    options = _options([pair for pair in query if pair[0] != "selector"], Options())
    return KubernetesSource(match[1], match[2], selector or None, match[3], options)


def _options(query: list[tuple[str, str]], defaults: Options) -> Options:
    weight, ranks, models = defaults.weight, defaults.ranks, list(defaults.models)
    cache_tokens, role = defaults.cache_tokens, defaults.role
    for name, value in query:
        match name.lower():
            case "weight":
                weight = _number(value)
                if not 0 < weight <= MAX_WEIGHT:
                    raise ValueError(f"weight must be a number above 0 and up to {MAX_WEIGHT}")
            case "ranks":
                if not (value.isdecimal() and 1 <= int(value) <= MAX_RANKS):
                    raise ValueError(f"ranks must be a whole number from 1 to {MAX_RANKS}")
                ranks = int(value) if int(value) > 1 else None
            case "cache_tokens" | "cache-tokens":
                if not re.fullmatch(r"[1-9][0-9]{0,11}", digits := value.replace("_", "")):
                    raise ValueError("cache_tokens must be a whole number above 0, such as 2000000")
                cache_tokens = int(digits)
            case "role":
                if (role := value.lower()) not in (PREFILL, DECODE):
                    raise ValueError(f"role must be {PREFILL} or {DECODE}")
            case "model" if value:
                models.append(value)
            case _:
                raise ValueError(
                    f"{name}={value} is none of weight=, ranks=, model=, role= and cache_tokens="
                )
    return Options(weight, ranks, tuple(models), cache_tokens, role)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan

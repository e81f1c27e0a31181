"""Every setting. The flags and docs/settings.md are made from this file."""

import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    PlainValidator,
    ValidationError,
)

from lbproxy.fleet.sources.addresses import Source
from lbproxy.scheduler.placement.strategies import ADAPTIVE_LOAD_SLACK, CACHE_BLIND, STRATEGIES
from lbproxy.scheduler.policy import Policy
from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.scheduler.queue.order import ORDERS
from lbproxy.settings import values
from lbproxy.settings.aliases import Shares, read_aliases
from lbproxy.settings.tenants import Tenant, read_tenants
from lbproxy.settings.tls import Identity
from lbproxy.textfile import read_text

PREFIX = "LBPROXY_"
SECRETS = ("api_keys", "backend_api_key", "admin_key", "redis_url")
# In the order of a reload: a new tenant's limits must hold before its key does.
_FOLLOWED = (
    *("models", "tenants", "api_keys", "backend_api_key", "admin_key"),
    *("backend_ca", "tls_cert", "tls_key"),
)
_UNLIMITED = Tenant()

Seconds = Annotated[float, BeforeValidator(values.duration)]
Bytes = Annotated[int, BeforeValidator(values.size)]
Count = Annotated[int, BeforeValidator(values.count)]
Limit = Annotated[Count, BeforeValidator(values.zero_if_off)]
Secret = Annotated[str | None, PlainValidator(values.secret)]


class SettingsError(Exception):
    """The settings are bad. `faults` has a line for each fault."""

    def __init__(self, faults: list[str]) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


def _setting(default: Any, meaning: str, shown: str | None = None, **limits: Any) -> Any:
    """`shown` is the default as the docs give it, where the value itself would not do."""
    return Field(default, description=meaning, title=shown or str(default), **limits)


class Settings(BaseModel):
    """Every setting, with its default and its meaning."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    backends: Annotated[tuple[Source, ...], PlainValidator(values.sources)] = _setting(
        (),
        "Backends or their sources, separated by commas, spaces or newlines, or as a JSON array.",
        "required unless `ADMIN_KEY` is set",
    )
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: Count = _setting(8080, "The port to listen on.", ge=0, le=65535)
    metrics_port: Count | None = _setting(
        None, "Also serves `/metrics` on this port, without a key.", "none", ge=0, le=65535
    )
    workers: Count = _setting(1, "Processes that relay traffic behind the one port.", ge=1, le=256)

    strategy: Annotated[str, PlainValidator(values.choice(STRATEGIES, "choose"))] = _setting(
        "adaptive",
        "Also `prefix-hash`, `least-load`, `round-robin`, `weighted-random` or "
        "`package.module:Class`.",
    )
    mean_load_factor: Annotated[float, PlainValidator(values.load_factor)] = _setting(
        1.25, "How far above the mean load a backend may be. `125` and `125%` mean the same."
    )
    min_load_threshold: Limit = _setting(0, "A floor under the load bound.", ge=0)
    load_slack: float | None = _setting(
        None,
        "Requests added to the load bound.",
        f"`{ADAPTIVE_LOAD_SLACK}` under `adaptive`, else `0`",
        ge=0,
    )
    replication: Count = _setting(256, "Ring points per backend of weight 1.", ge=1, le=10_000)
    prefix_char_length: Count = _setting(
        256, "Characters of the first user turn in the key of `prefix-hash`.", ge=0
    )

    max_backend_inflight: Limit = _setting(
        0, "A hard cap on each backend's open requests; the rest wait in the proxy.", "off", ge=0
    )
    prefill_budget: Limit = _setting(
        0, "Uncached prompt tokens that a backend may have pending.", "off", ge=0
    )
    prefill_delay_factor: Annotated[float, BeforeValidator(values.zero_if_off)] = _setting(
        0, "The pause between a decoding backend's prompt batches, as a share of its last prefill."
    )
    max_cache_wait: Seconds = _setting(
        480,
        "The longest that a conversation waits for room in a cache; it is then sent. Or `off`.",
        "`8m` under `adaptive`",
    )
    split_threshold: Count = _setting(
        2048, "A prompt goes to a prefill backend first if its decoder lacks more tokens.", ge=0
    )
    max_queue: Count = _setting(10_000, "Requests that may wait; more get 429.", ge=0)
    queue_timeout: Seconds = _setting(60, "How long a request may wait before it gets 503.", gt=0)
    queue_order: Annotated[str, PlainValidator(values.choice(ORDERS, "place"))] = _setting(
        "first-come", "The order within a tenant. Also `shortest-first` or `package.module:Class`."
    )
    tenants_file: Annotated[dict[str, Tenant] | None, PlainValidator(read_tenants)] = _setting(
        None, "A TOML file of tenants' weights, priorities, limits, models and caches.", "none"
    )
    models_file: Annotated[dict[str, Shares] | None, PlainValidator(read_aliases)] = _setting(
        None, "A TOML file of aliases: other names for a model, or for shares of several.", "none"
    )
    no_backend_wait: Seconds = _setting(
        0, "How long a request waits while no backend is up. Above 0, `/ready` needs no backend."
    )

    health_interval: Seconds = _setting(
        2, "The time between probes. Also paces the refresh of models, files and DNS.", gt=0
    )
    connect_timeout: Seconds = _setting(2, "How long connecting to a backend may take.", gt=0)
    stall_timeout: Seconds = _setting(
        120, "How long a backend with open requests may go without a token. 0 is off."
    )
    resume: Annotated[str, PlainValidator(values.choice(("auto", "exact", "off")))] = _setting(
        "auto",
        "How a [cut stream](failures.md#resuming) goes on: `auto` by what it shows, `exact` by "
        "token ids that the proxy asks for, or `off`.",
    )
    request_timeout: Seconds = _setting(0, "A limit on a request's total time.", "off")
    stream_keepalive: Seconds = _setting(
        30,
        "Sends a [keep-alive](agents.md#waiting) after this much silence in a stream. Or `off`.",
        "`30s`",
    )
    drain_timeout: Seconds = _setting(300, "How long open requests get after SIGTERM.")
    client_timeout: Seconds = _setting(
        30, "How long a client may stop sending its body, or stop reading its answer.", gt=0
    )
    idle_timeout: Seconds = _setting(
        75, "How long a connection may take to send its next request's headers.", gt=0
    )
    max_body_size: Bytes = _setting(64 << 20, "A larger request body gets 413.", "`64MiB`", gt=0)
    max_buffer_size: Bytes = _setting(
        1 << 30,
        "The request bodies held at once, beyond which requests get 503. The queue may fill half.",
        "`1GiB`",
        gt=0,
    )

    api_keys: Annotated[dict[str, str | None], PlainValidator(values.api_keys)] = _setting(
        {}, "Callers' keys, each `key` or `tenant:key`, separated by commas.", "none", repr=False
    )
    backend_api_key: Secret = _setting(
        None, "Sent to backends in place of the caller's key, and on probes.", "none", repr=False
    )
    admin_key: Secret = _setting(
        None,
        "Needed for changes through `/admin`, and for its data once any key is set.",
        "none",
        repr=False,
    )
    backend_ca_file: Annotated[str | None, PlainValidator(values.ca_file)] = _setting(
        None, "A private CA to trust for `https://` backends, beside the system's.", "none"
    )
    tls_cert_file: FilePath | None = _setting(None, "Serve HTTPS with this PEM chain.", "none")
    tls_key_file: FilePath | None = _setting(None, "Its key, if in a file of its own.", "none")
    cors_origins: Annotated[tuple[str, ...], PlainValidator(values.words)] = _setting(
        (), "Origins whose pages may call the API, or `*`.", "none"
    )
    extra_routes: Annotated[tuple[str, ...], PlainValidator(values.routes)] = _setting(
        (), "More paths to forward; a final `*` matches any rest.", "none"
    )
    hide_placement: bool = _setting(
        False,
        "Leaves out the `x-lbproxy-…` headers, which name backends and reasons.",
        "`true` once `API_KEYS` is set",
    )

    redis_url: Annotated[str | None, PlainValidator(values.redis_url)] = _setting(
        None, "Shares load and placements between replicas.", "none", repr=False
    )
    trace_file: Path | None = _setting(
        None, "Appends each request's hashes, sizes and time here, for `lbproxy simulate`.", "none"
    )
    log_level: Annotated[str, PlainValidator(values.log_level)] = _setting(
        "info", "`warning` leaves out the line per request. Also `debug` or `error`."
    )
    log_format: Annotated[str, PlainValidator(values.choice(("text", "json")))] = _setting(
        "text", "Or `json`."
    )

    _files: dict[str, Path] = {}
    _identity: Identity | None = None
    _is_demo = False

    @classmethod
    def from_values(cls, given: Mapping[str, Any]) -> Self:
        """Validate values given by field name, whatever the environment holds."""
        given, faults = dict(given), []
        files = {n: Path(given[n]) for each in _FOLLOWED if given.get(n := f"{each}_file")}
        for name in SECRETS:
            try:
                if path := given.pop(f"{name}_file", None):
                    given[name] = _read_secret(Path(path), also_given=name in given)
            except (OSError, ValueError) as error:
                faults.append(f"{PREFIX}{name.upper()}_FILE: {error}")
        if "api_keys" in given:
            given.setdefault("hide_placement", True)
        try:
            settings = cls(**given)
            # A pipe, as from `<(command)`, can be read only once.
            settings._files = {name: path for name, path in files.items() if path.is_file()}
            faults += settings._conflicts()
        except ValidationError as error:
            faults += [line for each in error.errors() for line in _faults(each)]
        if faults:
            raise SettingsError(faults)
        return settings

    def _conflicts(self) -> list[str]:
        faults = []
        if self.max_body_size > self.max_buffer_size:
            faults.append(f"{PREFIX}MAX_BUFFER_SIZE: must be at least {PREFIX}MAX_BODY_SIZE")
        if self.metrics_port and self.metrics_port == self.port:
            faults.append(f"{PREFIX}METRICS_PORT: must differ from {PREFIX}PORT")
        if self.tls_key_file and not self.tls_cert_file:
            faults.append(f"{PREFIX}TLS_KEY_FILE: needs {PREFIX}TLS_CERT_FILE")
        try:
            if self.tls_cert_file:
                self._identity = Identity.read(self.tls_cert_file, self.tls_key_file)
        except OSError as error:
            faults.append(f"{PREFIX}TLS_CERT_FILE: cannot load it with its key: {error}")
        return faults

    @property
    def files(self) -> dict[str, Path]:
        """The files that are followed as they change, by the name of their setting."""
        return self._files

    def reread(self, files: Mapping[str, Path]) -> Self:
        """Return a copy with what these files hold now. Raises `SettingsError`."""
        fresh = self.from_values(files)
        names = fresh.model_fields_set - {"hide_placement"}  # No file sets it: it is a default.
        settings = self.model_copy(update={name: getattr(fresh, name) for name in names})
        settings._identity = fresh._identity or self._identity
        return settings

    @property
    def is_demo(self) -> bool:
        """No variable sets this: only `lbproxy demo` does."""
        return self._is_demo

    def for_demo(self) -> Self:
        settings = self.model_copy()
        settings._is_demo = True
        return settings

    def server_tls(self) -> ssl.SSLContext | None:
        return self._identity.context() if self._identity else None

    def tenant(self, name: str) -> Tenant:
        tenants = self.tenants_file or {}
        return tenants.get(name) or tenants.get(DEFAULT_TENANT) or _UNLIMITED

    def policy(self) -> Policy:
        default_slack = ADAPTIVE_LOAD_SLACK if self.strategy == "adaptive" else 0
        return Policy(
            mean_load_factor=self.mean_load_factor,
            min_load_threshold=self.min_load_threshold,
            load_slack=default_slack if self.load_slack is None else self.load_slack,
            replication=self.replication,
            max_backend_inflight=self.max_backend_inflight or None,
            prefill_budget=self.prefill_budget or None,
            prefill_delay_factor=self.prefill_delay_factor,
            max_queue=self.max_queue,
            max_queue_bytes=max(self.max_body_size, self.max_buffer_size // 2),
            queue_timeout=self.queue_timeout,
            no_backend_wait=self.no_backend_wait,
            max_cache_wait=self.max_cache_wait if self.strategy == "adaptive" else 0,
            max_cache_wait_bytes=self.max_buffer_size // 2 or 1,
            split_threshold=self.split_threshold,
            waits_for_cache=self.strategy not in CACHE_BLIND,
        )


def _read_secret(path: Path, *, also_given: bool) -> str:
    if also_given:
        raise ValueError("set either this or the variable without _FILE, not both")
    if not (secret := read_text(path).strip()):  # Taking it as unset would leave the proxy open.
        raise ValueError(f"{path} is empty")
    return secret


def _faults(error: Mapping[str, Any]) -> list[str]:
    name = str(error["loc"][0])
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if name not in (*SECRETS, "backends"):  # A backend's fault quotes its own entry.
        message += f" (got {error['input']!r})"
    return [f"{PREFIX}{name.upper()}: {line}" for line in message.splitlines()]

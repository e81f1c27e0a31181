"""Gathers settings: a flag wins over the environment, and that over `.env`."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_settings import BaseSettings, DotEnvSettingsSource, InitSettingsSource

from lbproxy.settings.dotenv import read_dotenv
from lbproxy.settings.schema import PREFIX, SECRETS, Settings, SettingsError

_NAMES = (*Settings.model_fields, *(f"{name}_file" for name in SECRETS))
# Kubernetes adds these for every Service whose name starts with "lbproxy".
_SERVICE_LINK = re.compile(r"(\w+_)?(service_host|service_port\w*|port_\d+_(tcp|udp|sctp)\w*)")
_SERVICE_ADDRESS = re.compile(r"(tcp|udp|sctp)://")
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")


def load_settings(
    flags: Mapping[str, str], *, needs_backends: bool = True
) -> tuple[Settings, list[str]]:
    """Return the settings and any warnings, or raise `SettingsError` with every fault."""
    faults: list[str] = []
    warnings: list[str] = []

    class DotEnv(DotEnvSettingsSource):
        """The library's source for `.env`, with our reader."""

        def _read_env_file(self, file_path: Path) -> Mapping[str, str | None]:
            return read_dotenv(file_path, faults, warnings)

    class Layers(BaseSettings, extra="allow"):
        """Merges the layers, and leaves the values as text."""

        @classmethod
        def settings_customise_sources(cls, *_: Any, **sources: Any) -> Any:
            layers = (
                {PREFIX + name: value for name, value in flags.items()},
                sources["env_settings"].env_vars,
                DotEnv(cls, env_file=".env").env_vars,
            )
            return tuple(InitSettingsSource(cls, _ours(layer, warnings)) for layer in layers)

    given = Layers().model_dump(exclude_none=True)
    has_admin = given.keys() & {"admin_key", "admin_key_file"}
    if needs_backends and not given.get("backends", "").strip("[],; ") and not has_admin:
        faults.append(f"{PREFIX}BACKENDS: required, for example http://vllm-1:8000,vllm-2:8000")
    for name in (name for name, value in given.items() if "\ufffd" in value):
        faults.append(f"{PREFIX}{name.upper()}: is not UTF-8; save .env as that")
    try:
        settings = Settings.from_values(given)
    except SettingsError as error:
        faults += error.faults
    if faults:
        raise SettingsError(faults + warnings)
    return settings, warnings


def _ours(variables: Mapping[str, str | None], warnings: list[str]) -> dict[str, str | None]:
    """Pick our settings from one layer's variables, by their names without the prefix."""
    layer: dict[str, str | None] = {}
    variables = {variable.upper(): value for variable, value in variables.items()}
    for variable, value in variables.items():
        if not variable.startswith(PREFIX):
            continue
        name, value = variable[len(PREFIX) :].lower(), (value or "").strip()
        if len(value) > 1 and value[0] + value[-1] in _QUOTES and value[0] not in value[1:-1]:
            value = value[1:-1].strip()  # `docker run --env-file` keeps them.
        secret = name.removesuffix("_file")
        if not value and secret in SECRETS and not variables.get(f"{variable}_FILE"):
            warnings.append(f"{variable} is empty, which counts as not set")
        is_address = name.endswith(("host", "port")) and _SERVICE_ADDRESS.match(value)
        if not value or is_address or _SERVICE_LINK.fullmatch(name):
            continue
        if secret in SECRETS:  # A secret or its _FILE overrides both in the layers below.
            layer = {secret: None, f"{secret}_file": None} | layer
        if name in _NAMES:
            layer[name] = value
        else:
            nearest = difflib.get_close_matches(name, _NAMES, n=1, cutoff=0)[0].upper()
            warnings.append(f"{variable} is not a setting; the nearest is {PREFIX}{nearest}")
    return layer

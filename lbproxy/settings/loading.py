"""Gathers settings: a flag wins over the environment, and that over `.env`."""

import difflib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from lbproxy.settings.schema import PREFIX, SECRETS, Settings, SettingsError
from lbproxy.textfile import read_text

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
    given: dict[str, str] = {}
    as_variables = {PREFIX + name: value for name, value in flags.items()}
    for variables in (_read_dotenv(Path(".env"), faults), os.environ, as_variables):
        layer = _ours(variables, warnings)
        given |= _with_secrets_read(layer, faults)
    if needs_backends and not given.get("backends", "").strip("[], ") and "admin_key" not in given:
        faults.append(f"{PREFIX}BACKENDS: required, for example http://vllm-1:8000,vllm-2:8000")
    try:
        settings = Settings.from_values(given)
    except SettingsError as error:
        faults += error.faults
    if faults:
        raise SettingsError(faults + warnings)
    return settings, warnings


def _read_dotenv(path: Path, faults: list[str]) -> Mapping[str, str | None]:
    if not path.is_file():
        return {}
    try:
        text = read_text(path).replace("\xa0", " ")
    except (OSError, ValueError) as error:
        faults.append(f"{path}: cannot be read: {error}")
        return {}
    sound = []
    for binding in parse_stream(io.StringIO(text)):
        line = binding.original.string
        if not binding.error and (binding.key is None or binding.value is not None):
            sound.append(line)
        elif name := re.search(rf"{PREFIX}\w+", line, re.IGNORECASE):
            number = binding.original.line + line[: name.start()].count("\n")
            faults.append(f"{name[0].upper()}: line {number} of {path} is not NAME=value")
    return dotenv_values(stream=io.StringIO("".join(sound)))


def _ours(variables: Mapping[str, str | None], warnings: list[str]) -> dict[str, str]:
    layer = {}
    for variable, value in variables.items():
        if not variable.upper().startswith(PREFIX):
            continue
        name, value = variable[len(PREFIX) :].lower(), (value or "").strip()
        if len(value) > 1 and value[0] + value[-1] in _QUOTES and value[0] not in value[1:-1]:
            value = value[1:-1].strip()  # `docker run --env-file` keeps them.
        if not value or _SERVICE_LINK.fullmatch(name):
            continue
        if name.endswith(("host", "port")) and _SERVICE_ADDRESS.match(value):
            continue
        if name in _NAMES:
            layer[name] = value
        else:
            nearest = difflib.get_close_matches(name, _NAMES, n=1, cutoff=0)[0]
            warnings.append(
                f"{variable} is not a setting; the nearest is {PREFIX}{nearest.upper()}"
            )
    return layer


def _with_secrets_read(layer: dict[str, str], faults: list[str]) -> dict[str, str]:
    for name in SECRETS:
        if (path := layer.pop(f"{name}_file", None)) is None:
            continue
        variable = f"{PREFIX}{name.upper()}"
        if name in layer:
            faults.append(f"{variable}_FILE: set either this or {variable}, not both")
            continue
        try:
            secret = read_text(Path(path)).strip()
        except (OSError, ValueError) as error:
            faults.append(f"{variable}_FILE: cannot be read: {error}")
            continue
        if secret:
            layer[name] = secret
        else:  # Taking it as unset would leave the proxy open.
            faults.append(f"{variable}_FILE: {path} is empty")
    return layer

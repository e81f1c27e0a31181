"""Reads `.env`, and names the lines that the library would skip or misread without a word."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from lbproxy.settings.schema import PREFIX, SECRETS
from lbproxy.textfile import read_text

_LISTS = [PREFIX + name for name in ("BACKENDS", "API_KEYS", "CORS_ORIGINS", "EXTRA_ROUTES")]
# An address, a path or `tenant:key`, or one word that is not spelt as a variable.
_LIST_ITEM = re.compile(r"[^\s=#]*[:/]\S|(?![A-Z_\d]+$)\w[^\s=]*(\s+#.*)?$")


def read_dotenv(path: Path, faults: list[str], warnings: list[str]) -> dict[str, str | None]:
    try:
        text = read_text(path).replace("\xa0", " ")
    except OSError as error:
        faults.append(f"{path}: cannot be read: {error}")
        return {}
    text = "".join(_sound_lines(text, faults, warnings))
    values = dotenv_values(stream=io.StringIO(text))
    known = {**os.environ, **values}
    for name, written in dotenv_values(stream=io.StringIO(text), interpolate=False).items():
        if written and name.upper().removeprefix(PREFIX).removesuffix("_FILE").lower() in SECRETS:
            used = (other for other in re.findall(r"\$\{(\w+)\}", written) if other != name)
            if not (values[name] and all(map(known.get, used))):
                values[name] = written  # Refused as a secret, unless another layer wins over it.
    return values


def _sound_lines(text: str, faults: list[str], warnings: list[str]) -> Iterator[str]:
    seen, last = set(), ""
    for binding in parse_stream(io.StringIO(text)):
        line = binding.original.string.lstrip()
        number = binding.original.line + binding.original.string.removesuffix(line).count("\n")
        if line.startswith("#"):
            continue
        if binding.value is None and (name := re.search(rf"(?i){PREFIX}\w+", line)):
            faults.append(f"{name[0].upper()}: line {number} of .env is not NAME=value")
        elif last in _LISTS and _LIST_ITEM.match(line.rstrip()):
            faults.append(f"{last}: line {number} of .env goes on with it; keep it on one line")
        elif binding.key and binding.value is not None:
            if (last := binding.key.upper()) in seen and last.startswith(PREFIX):
                warnings.append(f"{last} is set again on line {number} of .env, which wins")
            seen.add(last)
            yield line

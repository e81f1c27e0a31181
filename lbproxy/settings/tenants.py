"""The tenants file. docs/queueing.md describes the format."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, model_validator

from lbproxy.textfile import read_text

FORMAT_VERSION = 1


class _Table(BaseModel, frozen=True, allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown := table.keys() - cls.model_fields.keys()):
            raise ValueError(f"{min(unknown)!r} is none of {', '.join(cls.model_fields)}")
        return table


class Tenant(_Table, frozen=True):
    weight: float = Field(1, gt=0)
    best_priority: int = Field(0, ge=-(2**31), lt=2**31)


class _TenantsFile(_Table, frozen=True):
    version: int = FORMAT_VERSION
    tenants: dict[str, Tenant] = {}


def read_tenants(value: Any) -> dict[str, Tenant]:
    try:
        # Text pasted from a web page or a word processor brings these spaces and quotes.
        text = read_text(Path(value)).translate(str.maketrans("\xa0\u201c\u201d", ' ""'))
        document = tomllib.loads(text)
        if str(document.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise ValueError(f"this lbproxy reads only version = {FORMAT_VERSION}")
        return _TenantsFile.model_validate(document).tenants
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"not valid TOML: {error}") from None
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg'].lower()}" for e in error.errors())
        raise ValueError("; ".join(faults).replace("value error, ", "").lstrip(": ")) from None

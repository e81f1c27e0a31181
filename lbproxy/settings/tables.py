"""Reads the TOML files: checks their version and keys, and puts their faults on one line."""

import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ValidationError, model_validator

from lbproxy.textfile import read_text

FORMAT_VERSION = 1
# Text pasted from a web page or a word processor brings these spaces and quotes.
_PASTED = str.maketrans("\xa0\u201c\u201d", ' ""')


def _clean_name(name: str) -> str:
    if not name or name != name.strip() or not name.isprintable() or "\ufffd" in name:
        raise ValueError(f"{name!r} is empty, or has a stray space or character")
    return name


Name = Annotated[str, AfterValidator(_clean_name)]


class Table(BaseModel, frozen=True, allow_inf_nan=False):
    """A TOML table that refuses unknown keys, and says which are known."""

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (unknown := table.keys() - cls.model_fields.keys()):
            raise ValueError(f"{min(unknown)!r} is none of {', '.join(cls.model_fields)}")
        return table


class Document(Table, frozen=True):
    """A whole TOML file."""

    version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Any) -> Self:
        """Raises ValueError."""
        try:
            # A Decimal keeps the zeros of `10.000`, so that a count can refuse it.
            document = tomllib.loads(read_text(Path(path)).translate(_PASTED), parse_float=Decimal)
            if str(document.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
                raise ValueError(f"this lbproxy reads only version = {FORMAT_VERSION}")
            return cls.model_validate(document)
        except OSError as error:
            raise ValueError(f"cannot read it: {error.strerror}") from None
        except tomllib.TOMLDecodeError as error:
            raise ValueError(f"not valid TOML: {error}") from None
        except ValidationError as error:
            faults = "; ".join(
                f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()
            )
            faults = (
                faults.replace(".[key]", "")
                .replace("Value error, ", "")
                .replace("Input should", "should")
            )
            raise ValueError(faults.lstrip(": ")) from None

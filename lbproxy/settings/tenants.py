"""The tenants file. docs/tenants.md describes the format."""

import difflib
from collections.abc import Collection, Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from lbproxy.scheduler.prompt import DEFAULT_TENANT
from lbproxy.settings import values
from lbproxy.settings.tables import Document, Name, Table

_MAX_WARNINGS = 10  # Each compares a name with those of all tenants, which may be thousands.
_Limit = Annotated[int, Field(gt=0, lt=2**53), BeforeValidator(values.count)]


class Tenant(Table, frozen=True):
    """One tenant's terms."""

    weight: float = Field(default=1, gt=0)
    best_priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    max_open_requests: _Limit | None = None
    models: list[Name] | None = None
    cache: Name | None = None


class _TenantsFile(Document, frozen=True):
    """The whole file."""

    tenants: dict[str, Tenant] = Field(default={})


def read_tenants(path: Any) -> dict[str, Tenant]:
    return _TenantsFile.read(path).tenants


def tables_without_keys(tables: Collection[str], keyed: Collection[str]) -> Iterator[str]:
    """Warn of each table that no key belongs to. Misspelt, it sets no limits."""
    without_table = sorted({*keyed} - {*tables})
    for name in sorted({*tables} - {*keyed, DEFAULT_TENANT})[:_MAX_WARNINGS]:
        nearest = difflib.get_close_matches(name, without_table or keyed, n=1, cutoff=0)[0]
        yield (
            f"The tenants file has {name!r}, but no key in LBPROXY_API_KEYS is that tenant's; "
            f"the nearest is {nearest!r}."
        )

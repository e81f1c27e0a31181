"""The tenants file. docs/tenants.md describes the format."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from lbproxy.settings import values
from lbproxy.settings.tables import Document, Table, model_name

_PerMinute = Annotated[int, Field(gt=0, lt=2**53), BeforeValidator(values.count)]
_Models = list[Annotated[str, AfterValidator(model_name)]]


class Tenant(Table, frozen=True):
    weight: float = Field(default=1, gt=0)
    best_priority: int = Field(default=0, ge=-(2**31), lt=2**31)
    requests_per_minute: _PerMinute | None = None
    tokens_per_minute: _PerMinute | None = None
    models: _Models | None = None


class _TenantsFile(Document, frozen=True):
    tenants: dict[str, Tenant] = Field(default={})


def read_tenants(path: Any) -> dict[str, Tenant]:
    return _TenantsFile.read(path).tenants

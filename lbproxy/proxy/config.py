"""The settings as the request path reads them."""

from dataclasses import dataclass
from typing import Self

from lbproxy.proxy.cors import Cors
from lbproxy.proxy.routes import Routes
from lbproxy.settings import Settings
from lbproxy.tenants.access import Access
from lbproxy.tenants.policy import TenantPolicy


@dataclass(frozen=True, slots=True)
class Config:
    """One frozen snapshot, which a reload replaces whole. A request keeps the one it began with."""

    settings: Settings
    routes: Routes
    access: Access
    cors: Cors | None
    policy: TenantPolicy | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        cors = Cors(settings.cors_origins) if settings.cors_origins else None
        routes = Routes(settings.extra_routes, settings.is_demo)
        return cls(settings, routes, Access(settings), cors, TenantPolicy.of(settings))

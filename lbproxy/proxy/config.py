"""The settings as the request path reads them: one frozen snapshot, which is replaced whole."""

from dataclasses import dataclass
from typing import Self

from lbproxy.proxy.cors import Cors
from lbproxy.proxy.routes import Routes
from lbproxy.settings import Settings
from lbproxy.tenants.access import Access


@dataclass(frozen=True, slots=True)
class Config:
    settings: Settings
    routes: Routes
    access: Access
    cors: Cors | None
    has_several_tenants: bool
    has_terms: bool
    """Whether a request may have to be refused or changed for its tenant or its model."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        cors = Cors(settings.cors_origins) if settings.cors_origins else None
        routes = Routes(settings.extra_routes, settings.is_demo)
        several = len({*settings.api_keys.values()}) > 1
        has_terms = several or settings.tenants_file is not None or bool(settings.models_file)
        return cls(settings, routes, Access(settings), cors, several, has_terms)

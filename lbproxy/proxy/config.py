"""The settings as the request path reads them: one frozen snapshot, which is replaced whole."""

from dataclasses import dataclass
from typing import Self

from lbproxy.proxy.access import Access
from lbproxy.proxy.cors import Cors
from lbproxy.proxy.routes import Routes
from lbproxy.settings import Settings


@dataclass(frozen=True, slots=True)
class Config:
    settings: Settings
    routes: Routes
    access: Access
    cors: Cors | None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        cors = Cors(settings.cors_origins) if settings.cors_origins else None
        return cls(settings, Routes(settings.extra_routes), Access(settings), cors)

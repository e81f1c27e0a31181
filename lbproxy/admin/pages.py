"""The routes that the proxy answers from its own state. The handler has checked the keys."""

from collections.abc import Awaitable, Callable

import msgspec

from lbproxy.admin.backends import change_fleet
from lbproxy.admin.dashboard import dashboard_file
from lbproxy.admin.fleet_controller import FleetController
from lbproxy.admin.status.status import Status
from lbproxy.dispatch.contract import PageReply, PageRequest
from lbproxy.errors import no_backend
from lbproxy.fleet.catalog import unknown_model
from lbproxy.fleet.fleet import Fleet
from lbproxy.observe.metrics import CONTENT_TYPE, Metrics
from lbproxy.settings.reload import Reloader
from lbproxy.tenants.listing import cards_for


class Site:
    """Answers a `PageRequest`: readiness, metrics, the models and all of `/admin`."""

    def __init__(
        self,
        fleet: Fleet,
        metrics: Metrics,
        status: Status,
        reloader: Reloader,
        control: FleetController,
    ) -> None:
        self._reloader, self._control = reloader, control
        self._fleet, self._metrics, self._status = fleet, metrics, status
        self.change_demo: Callable[[bytes], Awaitable[object]]  # Only the demo has its route.

    async def page(self, request: PageRequest) -> PageReply:
        fleet = self._fleet
        match request.route:
            case "/ready":
                waits = fleet.scheduler.policy.no_backend_wait > 0
                if not (
                    waits or any(m.admin_paused or fleet.is_up(m) for m in fleet.members.values())
                ):
                    raise no_backend()
                return PageReply(b"ready\n", headers={"Content-Type": "text/plain"})
            case "/metrics":
                return PageReply(await self._metrics.page(), headers={"Content-Type": CONTENT_TYPE})
            case "/v1/models" | "/v1/models/{id}":
                cards = await fleet.catalog.cards(request.credentials)
                cards = cards_for(request.tenant, cards, self._reloader.settings)
                if not (model := request.path[len("/v1/models/") :]):
                    return _json({"object": "list", "data": [cards[id] for id in sorted(cards)]})
                if model not in cards:
                    raise unknown_model(model)
                return _json(cards[model])
            case "/admin":
                return PageReply(b"", 308, {"Location": "admin/"})
            case "/admin/":
                return dashboard_file("index.html")
            case "/admin/assets/{name}":
                return dashboard_file(request.path.removeprefix("/admin/assets/"))
            case "/admin/demo":
                return _json(await self.change_demo(request.body))
            case "/admin/status":
                return _json(await self._status.status())
            case "/admin/explain" if request.prompt:
                return _json(await self._status.explain(request.prompt, request.body))
            case route if route.startswith("/admin/fleet/"):
                route = route.removeprefix("/admin/fleet/")
                results = await self._control.call(route, request.query, request.body)
                status = 200 if all(result.succeeded for result in results.values()) else 502
                return PageReply(msgspec.json.encode({"results": results}), status)
        url = await change_fleet(fleet, request.route.removeprefix("/admin/"), request.body)
        return _json({"backend": url, "members": self._status.describe(fleet.at(url))})


def _json(value: object) -> PageReply:
    return PageReply(msgspec.json.encode(value))

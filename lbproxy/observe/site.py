"""The routes that the proxy answers from its own state. The frontend has checked the keys."""

from importlib import resources

import msgspec

from lbproxy.fleet.catalog import unknown_model
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.seam import PageReply, PageRequest
from lbproxy.observe.admin import Admin
from lbproxy.observe.metrics import CONTENT_TYPE, render_metrics
from lbproxy.observe.recorder import Recorder
from lbproxy.routing.refusal import no_backend

_DASHBOARD_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'",
}


class Site:
    def __init__(self, fleet: Fleet, recorder: Recorder, admin: Admin) -> None:
        self._fleet, self._recorder, self._admin = fleet, recorder, admin

    async def page(self, request: PageRequest) -> PageReply:
        fleet = self._fleet
        match request.path.split("/")[1:]:
            case ["ready"]:
                waits = fleet.scheduler.policy.no_backend_wait > 0
                if not (waits or any(map(fleet.is_up, fleet.members.values()))):
                    raise no_backend()
                return PageReply(b"ready\n", headers={"Content-Type": "text/plain"})
            case ["metrics"]:
                page = await render_metrics(fleet, self._recorder)
                return PageReply(page, headers={"Content-Type": CONTENT_TYPE})
            case ["v1", "models", *segments]:
                cards = await fleet.catalog.cards(request.credentials)
                if not (model := "/".join(segments)):
                    return _json({"object": "list", "data": [cards[id] for id in sorted(cards)]})
                if model not in cards:
                    raise unknown_model(model)
                return _json(cards[model])
            case ["admin"]:
                return PageReply(b"", 308, {"Location": "admin/"})
            case ["admin", ""]:
                page = resources.files(__package__).joinpath("dashboard.html").read_bytes()
                return PageReply(page, headers=_DASHBOARD_HEADERS)
            case ["admin", "status"]:
                return _json(await self._admin.status())
            case ["admin", "explain"]:
                return _json(self._admin.explain(request.body, request.affinity))
            case segments:
                return _json(await self._admin.change(segments[-1], request.body))


def _json(value: object) -> PageReply:
    return PageReply(msgspec.json.encode(value))

"""The routes that the proxy answers from its own state. The frontend has checked the keys."""

from importlib import resources

import msgspec

from lbproxy.core.admin import change_fleet
from lbproxy.core.contract import PageReply, PageRequest
from lbproxy.fleet.catalog import unknown_model
from lbproxy.fleet.fleet import Fleet
from lbproxy.observe.metrics import CONTENT_TYPE, render_metrics
from lbproxy.observe.recorder import Recorder
from lbproxy.observe.status import Status
from lbproxy.proxy.decode import decode_object
from lbproxy.routing.describe import describe
from lbproxy.routing.refusal import Refusal, no_backend

_DASHBOARD_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'",
}


class Site:
    def __init__(self, fleet: Fleet, recorder: Recorder, status: Status, prefix_chars: int) -> None:
        self._fleet, self._recorder, self._status = fleet, recorder, status
        self._prefix_chars = prefix_chars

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
                page = resources.files("lbproxy.observe").joinpath("dashboard.html").read_bytes()
                return PageReply(page, headers=_DASHBOARD_HEADERS)
            case ["admin", "status"]:
                return _json(await self._status.status())
            case ["admin", "explain"]:
                prompt = describe(_json_object(request.body), self._prefix_chars)
                prompt.affinity = request.affinity or prompt.affinity
                return _json(self._status.explain(prompt))
            case segments:
                backend = _json_object(request.body).get("backend")
                url = await change_fleet(fleet, segments[-1], backend)
                return _json(
                    {"backend": url, "members": [*map(self._status.describe, fleet.at(url))]}
                )


def _json_object(body: bytes) -> dict[str, object]:
    if (fields := decode_object(body)) is None:
        raise Refusal(400, "bad_body", "The body must be a JSON object.")
    return fields


def _json(value: object) -> PageReply:
    return PageReply(msgspec.json.encode(value))

"""`/admin/fleet/…`: calls every server, and keeps the proxy's view in step with the outcome."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec

from lbproxy.errors import no_backend
from lbproxy.fleet.catalog import unknown_model
from lbproxy.fleet.commands import FleetCommand, FleetCommands
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.prober import READ_TIMEOUT
from lbproxy.fleet.survey import survey

log = logging.getLogger(__name__)

CALL_SECONDS = 600.0  # A pause may wait for the longest answer, and a wake-up loads weights.
RELOAD_SECONDS = 30.0  # Between tries at an adapter that a server refuses.
NOTICE_SECONDS = 0.1  # For other replicas to hear of a hold or an abort before they meet it.
LOAD, UNLOAD = "v1/load_lora_adapter", "v1/unload_lora_adapter"
ROUTES = (
    *("pause", "resume", "sleep", "wake_up", "reset_prefix_cache", "abort_requests"),
    *(LOAD, UNLOAD),
)
_HOLD_OF: dict[str, Literal["pause", "sleep"]] = {
    "pause": "pause", "resume": "pause", "sleep": "sleep", "wake_up": "sleep",
}  # fmt: skip
_QUESTIONS = {"pause": "is_paused", "sleep": "is_sleeping"}
_NO = ("0", "false", "f", "no", "n", "off")


class Result(msgspec.Struct):
    status: int
    body: Any

    def says(self, name: str) -> Any:
        return self.body.get(name) if isinstance(self.body, dict) else None

    @property
    def succeeded(self) -> bool:
        return 200 <= self.status < 300 and self.says("success") is not False


class FleetController:
    def __init__(self, fleet: Fleet, interval: float) -> None:
        self._fleet, self._interval = fleet, interval
        self.orders = FleetCommands(fleet)
        self.listeners: list[Callable[[FleetCommand], None]] = []
        """Each hears of the orders that are issued here."""
        self._calls: set[asyncio.Task[dict[str, Result]]] = set()
        self._loads: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._latest = 0.0

    async def call(self, route: str, query: str, body: bytes) -> dict[str, Result]:
        """Return each server's result by its URL. Raises `ProxyError` if there is no server."""
        options = dict(parse_qsl(query, keep_blank_values=True))
        scope = FleetCommand("abort", options.get("model"))
        if not (members := [m for m in self._fleet.members.values() if scope.covers(m)]):
            raise no_backend() if scope.model is None else unknown_model(scope.model)
        query = "&".join(part for part in query.split("&") if not part.startswith("model="))
        target = f"{route}?{query}" if query else route
        task = asyncio.create_task(self._carry_out(route, target, options, body, members))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        return await asyncio.shield(task)  # An admin who hangs up must not leave half a change.

    async def _carry_out(
        self, route: str, target: str, options: dict[str, str], body: bytes, members: list[Member]
    ) -> dict[str, Result]:
        model, hold = options.get("model"), _HOLD_OF.get(route)
        stops = route == hold
        was_held = any(each.kind == hold for m in members for each in self.orders.holds(m))
        if stops and hold:
            self._issue(FleetCommand(hold, model))
        if route == "abort_requests" or (stops and options.get("mode", "abort") == "abort"):
            self._issue(FleetCommand("abort", model))
        if self._fleet.scheduler.peers:
            await asyncio.sleep(NOTICE_SECONDS)
        results = await self._ask(members, target, CALL_SECONDS, body)
        urls = tuple(url for url, result in results.items() if result.succeeded)
        log.info("Admin: %s worked on %d of %d servers", route, len(urls), len(results))
        if _clears_cache(route, options):
            self._issue(FleetCommand("forget", model, urls=urls))
        if hold and stops:
            self._issue(FleetCommand(hold, model, on=bool(urls) or was_held))
        elif hold and (awake := [u for u in urls if results[u].says("status") != "sleeping"]):
            self._issue(FleetCommand(hold, model, on=False, urls=tuple(awake)))
        elif route in (LOAD, UNLOAD) and (name := _adapter_name(body)):
            if urls or route == UNLOAD:
                # Once it is unloaded, its own name covers no server.
                scope = None if model == name and route == UNLOAD else model
                self._issue(FleetCommand("adapter", scope, route == LOAD, name, body))
            await self._read_models(members)
        return results

    def hear(self, order: FleetCommand) -> None:
        """Take over another replica's order."""
        self._latest = max(self._latest, order.at)
        self.orders.apply(order)

    def _issue(self, order: FleetCommand) -> None:
        # Later than all that we have heard of, whatever the other replicas' clocks say.
        self.hear(order := msgspec.structs.replace(order, at=max(time.time(), self._latest + 1e-3)))
        for listener in self.listeners:
            listener(order)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(self._interval)
                if self.orders.kept and not self._calls:
                    self._restore_adapters(tasks)
                    await self._end_stale_holds()

    async def _end_stale_holds(self) -> None:
        """Somebody may have resumed the servers directly, or through another replica."""
        held: dict[FleetCommand, list[Member]] = {}
        for member in self._fleet.members.values():
            for order in self.orders.holds(member):
                held.setdefault(order, []).append(member)
        for order, members in held.items():
            latest, question = self._latest, _QUESTIONS[order.kind]
            results = await self._ask(members, question, READ_TIMEOUT)
            answers = {url: result.says(question) for url, result in results.items()}
            awake = tuple(url for url, answer in answers.items() if answer is False)
            is_settled = latest == self._latest and time.time() - order.at > self._interval
            if awake and True not in answers.values() and is_settled and not self._calls:
                log.info("No server is in its %s any more, so requests go on", order.kind)
                self._issue(FleetCommand(order.kind, order.model, on=False, urls=awake))

    def _restore_adapters(self, tasks: asyncio.TaskGroup) -> None:
        self._loads = {key: task for key, task in self._loads.items() if not task.done()}
        for member in self._fleet.members.values():
            if member.cards is None or member.health.state in (State.STARTING, State.DOWN):
                continue
            for order in self.orders.adapters(member):
                key = (member.endpoint.url, order.name)
                if order.name not in member.cards and key not in self._loads:
                    self._loads[key] = tasks.create_task(self._restore(member, order))

    async def _restore(self, member: Member, order: FleetCommand) -> None:
        url = member.endpoint.url
        await self._read_models(self._fleet.at(url))  # Another replica may have loaded it.
        if order.name in (member.cards or ()) or order not in self.orders.adapters(member):
            return
        result = (await self._ask([member], LOAD, CALL_SECONDS, order.body))[url]
        await self._read_models(self._fleet.at(url))
        if order.name in (member.cards or ()):
            log.info("Loaded the adapter %r on %s", order.name, url)
        else:
            log.warning("Cannot load the adapter %r on %s: %.300r", order.name, url, result.body)
            await asyncio.sleep(RELOAD_SECONDS)

    async def _read_models(self, members: Iterable[Member]) -> None:
        reachable = [member for member in members if member.health.state is not State.DOWN]
        await survey(reachable, lambda member: self._fleet.prober.read_models(member, urgent=True))

    async def _ask(
        self, members: Iterable[Member], target: str, timeout: float, body: bytes | None = None
    ) -> dict[str, Result]:
        """POST, or GET without a body, once to each server however many ranks it has."""
        servers = {m.endpoint.url: msgspec.structs.replace(m.endpoint, rank=None) for m in members}
        prober = self._fleet.prober

        async def ask(url: str) -> Result:
            try:
                page = await prober.pool.fetch(
                    servers[url], f"/{target}", prober.credentials, timeout, body
                )
            except OSError as error:
                return Result(502, str(error) or "It did not answer in time.")
            with contextlib.suppress(ValueError, RecursionError):
                return Result(page.status, msgspec.json.decode(page.body))
            return Result(page.status, page.body.decode(errors="replace"))

        return await survey(servers, ask, at_once=len(servers))


def _clears_cache(route: str, options: dict[str, str]) -> bool:
    if route == "pause":
        return options.get("clear_cache", "").lower() not in _NO
    return route == "reset_prefix_cache" or (route == "sleep" and options.get("level") != "0")


def _adapter_name(body: bytes) -> str | None:
    with contextlib.suppress(ValueError, RecursionError):
        return msgspec.json.decode(body, type=_Adapter).lora_name
    return None


class _Adapter(msgspec.Struct):
    lora_name: str

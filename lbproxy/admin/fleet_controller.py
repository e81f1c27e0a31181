"""`/admin/fleet/…`: calls every server, and keeps the proxy's view in step with the outcome."""

import asyncio
import json
import logging
import time
from functools import partial
from typing import Literal
from urllib.parse import parse_qsl

from lbproxy.admin.adapters import LOAD, UNLOAD, Adapters, json_object
from lbproxy.admin.control_calls import ControlCalls, Results, servers_of, succeeded
from lbproxy.errors import no_backend
from lbproxy.fleet.catalog import unknown_model
from lbproxy.fleet.commands import FleetCommand, FleetCommands
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.fleet.prober import READ_TIMEOUT
from lbproxy.fleet.survey import survey

log = logging.getLogger(__name__)

ROUTES = (
    *("pause", "resume", "sleep", "wake_up", "reset_prefix_cache", "abort_requests"),
    *(LOAD, UNLOAD),
)
_PauseKind = Literal["pause", "sleep"]
_BEGINS: dict[str, _PauseKind] = {"pause": "pause", "sleep": "sleep"}
_ENDS: dict[str, _PauseKind] = {"resume": "pause", "wake_up": "sleep"}
_QUESTIONS = {"pause": "is_paused", "sleep": "is_sleeping"}
_FALSE = ("0", "false", "f", "no", "n", "off")  # As pydantic reads a query parameter.


class FleetController:
    """Carries out an admin's calls, and keeps pauses and adapters in force afterwards."""

    def __init__(self, fleet: Fleet, interval: float) -> None:
        self._fleet, self._interval = fleet, interval
        self.commands = FleetCommands(fleet)
        self.calls = ControlCalls(fleet, self.commands)
        self._adapters = Adapters(fleet, self.commands, self.calls)
        self._tasks: set[asyncio.Task[Results]] = set()

    async def call(self, route: str, query: str, body: bytes) -> Results:
        """Raises `ProxyError` if there is no server to call."""
        options = dict(parse_qsl(query, keep_blank_values=True))
        model = options.get("model")
        scope = FleetCommand("pause", model)
        if not (members := [m for m in self._fleet.members.values() if scope.covers(m)]):
            raise no_backend() if model is None else unknown_model(model)
        if route in (LOAD, UNLOAD) and isinstance(name := json_object(body).get("lora_name"), str):
            change = self._adapters.load if route == LOAD else self._adapters.unload
            work = change(members, model, name, body)
        else:
            query = "&".join(part for part in query.split("&") if not part.startswith("model="))
            target = f"{route}?{query}" if query else route
            work = self._carry_out(route, target, options, body, members)
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(partial(self._finish, route))
        return await asyncio.shield(task)  # An admin who hangs up must not leave half a change.

    def _finish(self, route: str, task: asyncio.Task[Results]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            worked, called = len(succeeded(task.result())), len(task.result())
            log.info("Admin: %s worked on %d of %d servers", route, worked, called)

    async def _carry_out(
        self, route: str, target: str, options: dict[str, str], body: bytes, members: list[Member]
    ) -> Results:
        model, servers, issue = options.get("model"), servers_of(members), self.calls.issue
        begins, aborted = _BEGINS.get(route), _aborted_ids(route, options, body)
        was_paused = any(each.kind == begins for m in members for each in self.commands.pauses(m))
        if begins:
            issue(FleetCommand(begins, model))
        if aborted is not None:
            issue(FleetCommand("abort", urls=tuple(servers), answer_ids=aborted))

        def on_results(results: Results) -> None:
            if aborted is not None:  # Again, for requests that were on their way the first time.
                issue(FleetCommand("abort", urls=tuple(results), answer_ids=aborted))
            if _clears_cache(route, options):
                issue(FleetCommand("forget", urls=succeeded(results)))

        send = partial(self.calls.send, target=target, body=body)
        results = await self.calls.call_all(servers, send, on_results, requests_wait=aborted == ())
        urls = succeeded(results)
        awake = tuple(url for url in urls if results[url].says("status") != "sleeping")
        if begins:
            issue(FleetCommand(begins, model, on=bool(urls) or was_paused))
        elif route in _ENDS and awake:
            issue(FleetCommand(_ENDS[route], model, on=False, urls=awake))
        return results

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(self._interval)
                if self.commands.kept and not self._tasks:
                    self._adapters.restore_missing(tasks)
                    await self._end_stale_pauses()

    async def _end_stale_pauses(self) -> None:
        """Somebody may have resumed the servers directly, or through a replica without Redis."""
        paused: dict[FleetCommand, list[Member]] = {}
        for member in self._fleet.members.values():
            for command in self.commands.pauses(member):
                paused.setdefault(command, []).append(member)
        for command, members in paused.items():
            latest, question = self.calls.latest, _QUESTIONS[command.kind]
            ask = partial(self.calls.send, target=question, body=None, timeout=READ_TIMEOUT)
            servers = servers_of(members).values()
            results = await survey(servers, ask, at_once=len(servers))
            answers = {server.url: result.says(question) for server, result in results.items()}
            awake = tuple(url for url, answer in answers.items() if answer is False)
            is_settled = latest == self.calls.latest and time.time() - command.at > self._interval
            is_changing = self._tasks or any(member.in_control_call for member in members)
            if awake and True not in answers.values() and is_settled and not is_changing:
                log.info("No server is in its %s any more, so requests go on", command.kind)
                self.calls.issue(FleetCommand(command.kind, command.model, on=False, urls=awake))


def _aborted_ids(route: str, options: dict[str, str], body: bytes) -> tuple[str, ...] | None:
    """The ids of the answers that the call aborts: empty for all, None if it aborts nothing."""
    if route in _BEGINS:
        return () if options.get("mode", "abort") == "abort" else None
    if route != "abort_requests":
        return None
    try:
        named = json.loads(body).get("request_ids") or ()
        ids = (named,) if isinstance(named, str) else tuple(named)
    except (ValueError, RecursionError, AttributeError, TypeError):  # vLLM refuses it, too.
        return None
    return tuple(str(each) for each in ids)


def _clears_cache(route: str, options: dict[str, str]) -> bool:
    if route == "pause":
        return options.get("clear_cache", "").lower() not in _FALSE
    return route == "reset_prefix_cache" or (route == "sleep" and options.get("level") != "0")

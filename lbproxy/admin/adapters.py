"""Loads and unloads LoRA adapters across the fleet, and reloads them on servers that lack them.

vLLM finds an adapter's cached blocks by its name and path, not by its weights. So when a name is
loaded a second time, answers could come from the first adapter's blocks. To prevent that, new
requests wait while the adapter loads, and then the server's prefix cache is reset.

A reset is not enough in two cases: the server has no such route, or requests for the unloaded
adapter still run, and would fill the cache again. The adapter is then loaded under a new spelling
of its path, which vLLM takes for another adapter.
"""

import asyncio
import json
import logging
import random
import re
from collections import deque
from collections.abc import Collection
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import msgspec

from lbproxy.admin.control_calls import ControlCalls, Result, Results, servers_of, succeeded
from lbproxy.fleet.commands import MAX_ENDED, FleetCommand, FleetCommands
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.health import State
from lbproxy.fleet.member import Member
from lbproxy.fleet.prober import READ_TIMEOUT
from lbproxy.fleet.survey import survey
from lbproxy.upstream.endpoint import Endpoint

log = logging.getLogger(__name__)

LOAD, UNLOAD = "v1/load_lora_adapter", "v1/unload_lora_adapter"
RELOAD_SECONDS = 30.0  # Between tries at an adapter that a server refuses.
RESET_TRIES, RESET_GAP = 3, 0.5  # vLLM refuses a reset while a KV transfer is under way.
_FULL_RESET = "reset_prefix_cache?reset_running_requests=true&reset_external=true"
_HASHES_PATHS = (0, 32)  # The oldest vLLM that we have seen keep blocks apart by adapter path.
_MAX_UNLOADED_PATHS = 16  # A request would have to outlive this many unloads to be missed.
_SPELLING_BITS = 24  # One in 16 million spellings repeats a given earlier one.
_CANNOT_RESET = (
    "Not loaded: this server may have cached blocks of an earlier adapter of that name, and has no "
    "/reset_prefix_cache. Start it with VLLM_SERVER_DEV_MODE=1, or use a new name."
)


class Adapters:
    """The adapter calls of `/admin/fleet`."""

    def __init__(self, fleet: Fleet, commands: FleetCommands, calls: ControlCalls) -> None:
        self._fleet, self._commands, self._calls = fleet, commands, calls
        self._restores: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._vanished: deque[str] = deque(maxlen=MAX_ENDED)
        """Names that no server lists any more, as after an unload that bypassed the proxy."""
        fleet.catalog.unload_listeners.append(self._vanished.append)

    async def load(
        self, members: list[Member], model: str | None, name: str, body: bytes
    ) -> Results:
        if json_object(body).get("load_inplace") and not _cards(members, name):
            await self._read_models(members)  # It may have been loaded a moment ago.
        earlier = self._latest_command(name)
        command = FleetCommand(
            "adapter",
            model,
            name=name,
            body=body,
            replaces=bool(earlier or _cards(members, name)) or name in self._vanished,
            unloaded_paths=earlier.unloaded_paths if earlier else (),
        )
        return await self._load(members, command, is_restore=False)

    async def unload(
        self, members: list[Member], model: str | None, name: str, body: bytes
    ) -> Results:
        earlier = self._latest_command(name)
        paths = {_plain_path(card.get("root")) for card in _cards(members, name)}
        unloaded = (*(earlier.unloaded_paths if earlier else ()), *paths)[-_MAX_UNLOADED_PATHS:]
        scope = None if model == name else model  # Once it is unloaded, its name covers no server.
        self._calls.issue(FleetCommand("adapter", scope, False, name=name, unloaded_paths=unloaded))
        send = partial(self._calls.send, target=UNLOAD, body=body)
        results = await self._calls.call_all(
            servers_of(members), send, lambda _: None, requests_wait=False
        )
        await self._read_models(members)
        return results

    def restore_missing(self, tasks: asyncio.TaskGroup) -> None:
        """Start loading each adapter on the servers that should have it, and do not."""
        self._restores = {key: task for key, task in self._restores.items() if not task.done()}
        for member in self._fleet.members.values():
            is_reachable = member.health.state not in (State.STARTING, State.DOWN)
            if member.cards is None or member.in_control_call or not is_reachable:
                continue
            for command in self._commands.adapters(member):
                key = (member.endpoint.url, command.name)
                if command.name not in member.cards and key not in self._restores:
                    self._restores[key] = tasks.create_task(self._restore(member, command))

    async def _restore(self, member: Member, command: FleetCommand) -> None:
        url, name = member.endpoint.url, command.name
        await self._read_models(ranks := self._fleet.at(url))  # Another replica may have loaded it.
        is_wanted = command in self._commands.adapters(member) and not member.in_control_call
        if not (ranks and is_wanted) or _cards(ranks, name):
            return
        result = (await self._load(ranks, command, is_restore=True))[url]
        if _cards(ranks, name):
            log.info("Loaded the adapter %r on %s", name, url)
        else:
            log.warning("Cannot load the adapter %r on %s: %.300r", name, url, result.body)
            await asyncio.sleep(RELOAD_SECONDS)

    async def _load(
        self, members: list[Member], command: FleetCommand, *, is_restore: bool
    ) -> Results:
        respelt = _with_path_respelt(command.body)  # Once, so that all servers hash alike.

        async def load_on(server: Endpoint) -> Result:
            ranks = self._fleet.at(server.url)
            if command.replaces:
                result = await self._replace(server, ranks, command, respelt)
            else:
                result = await self._calls.send(server, LOAD, command.body)
            await self._read_models(ranks)
            return result

        def on_results(results: Results) -> None:
            if (urls := succeeded(results)) and not is_restore:
                self._calls.issue(msgspec.structs.replace(command, urls=urls))

        return await self._calls.call_all(
            servers_of(members), load_on, on_results, requests_wait=command.replaces
        )

    async def _replace(
        self, server: Endpoint, ranks: list[Member], command: FleetCommand, respelt: bytes | None
    ) -> Result:
        """Load an adapter under a name that was in use, and leave no block of the earlier one."""
        send, fields = partial(self._calls.send, server), json_object(command.body)
        if not fields.get("load_inplace"):
            await self._read_models(ranks)
            if _cards(ranks, command.name):  # vLLM will refuse it, so the cache must stay.
                return await send(LOAD, command.body)
        # An in-place load cannot be taken back, so first find out whether a reset is possible.
        trial = await self._reset(server, "reset_prefix_cache")
        if trial.status == 404:
            if respelt and await self._hashes_paths(server):
                return await send(LOAD, respelt)
            return Result(409, _CANNOT_RESET)
        if trial.status != 200:
            return trial
        was_unloaded = _plain_path(fields.get("lora_path")) in command.unloaded_paths
        is_busy = any(member.backend.load for member in ranks)
        body = respelt if respelt and was_unloaded and is_busy else command.body
        # Open requests get the new weights at once, and must not use them on the old blocks.
        pauses = bool(is_busy and fields.get("load_inplace")) and await self._pause(server)
        result = await self._load_and_reset(server, command.name, body)
        if pauses and not any(self._commands.pauses(member) for member in ranks):
            resumed = await send("resume", b"")
            return result if resumed.succeeded else Result(502, f"Left paused: {resumed.body}")
        return result

    async def _pause(self, server: Endpoint) -> bool:
        """Return whether the server may now be paused because of us."""
        if (await self._calls.send(server, "is_paused", None)).says("is_paused") is not False:
            return False
        await self._calls.send(server, "pause?mode=keep&clear_cache=false", b"")
        return True

    async def _load_and_reset(self, server: Endpoint, name: str, body: bytes) -> Result:
        loaded = await self._calls.send(server, LOAD, body)
        if 400 <= loaded.status < 500:  # After any other failure, it may have been loaded.
            return loaded
        for _ in range(RESET_TRIES):
            if (reset := await self._reset(server, _FULL_RESET)).succeeded:
                return loaded
            await asyncio.sleep(RESET_GAP)
        if (in_force := self._latest_command(name)) and not in_force.replaces:
            self._calls.issue(msgspec.structs.replace(in_force, replaces=True))  # For `_restore`.
        await self._calls.send(server, UNLOAD, json.dumps({"lora_name": name}).encode())
        return Result(502, f"Unloaded, since the prefix cache could not be reset: {reset.body}")

    async def _reset(self, server: Endpoint, target: str) -> Result:
        if (result := await self._calls.send(server, target, b"")).succeeded:
            self._calls.issue(FleetCommand("forget", urls=(server.url,)))
        return result

    async def _hashes_paths(self, server: Endpoint) -> bool:
        version = (await self._calls.send(server, "version", None, READ_TIMEOUT)).says("version")
        return tuple(map(int, re.findall(r"\d{1,9}", str(version))[:2])) >= _HASHES_PATHS

    def _latest_command(self, name: str) -> FleetCommand | None:
        commands = reversed(self._commands.kept.values())
        return next((c for c in commands if c.kind == "adapter" and c.name == name), None)

    async def _read_models(self, members: Collection[Member]) -> None:
        reachable = [member for member in members if member.health.state is not State.DOWN]
        await survey(reachable, partial(self._fleet.prober.read_models, urgent=True))


def json_object(body: bytes) -> dict[str, Any]:
    """A control call's fields, read with the parser that vLLM uses. Empty if it is no object."""
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _cards(members: Collection[Member], name: str) -> list[dict[str, Any]]:
    return [member.cards[name] for member in members if member.cards and name in member.cards]


def _plain_path(path: object) -> str:
    return str(PurePosixPath(str(path)))


def _with_path_respelt(body: bytes) -> bytes | None:
    """`/a/b` becomes, say, `/a/b/.//././`. None if the path may be a name on a model hub."""
    fields = json_object(body)
    if not (isinstance(path := fields.get("lora_path"), str) and path.startswith(("/", "~", "."))):
        return None
    suffix = "".join(random.choices(("/", "./"), k=_SPELLING_BITS))
    return json.dumps(fields | {"lora_path": f"{path}/{suffix}"}).encode()

"""Sends control calls to vLLM servers, and tells this replica and the others what they do."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import msgspec

from lbproxy.fleet.commands import FleetCommand, FleetCommands, OpenCalls
from lbproxy.fleet.fleet import Fleet
from lbproxy.fleet.member import Member
from lbproxy.upstream.endpoint import Endpoint

CALL_SECONDS = 600.0  # A pause may wait for the longest answer, and a wake-up loads weights.
NOTICE_SECONDS = 0.1  # For other replicas to hear of a call before they meet its effects.
# Servers that answer within this time of each other get requests again together. One by one, the
# first would get all that wait. All at once, a server that hangs would stop the fleet.
BATCH_SECONDS = 1.0
_THIS_REPLICA = ""


class Result(msgspec.Struct):
    """One server's answer to a control call."""

    status: int
    body: Any

    def says(self, name: str) -> Any:
        return self.body.get(name) if isinstance(self.body, dict) else None

    @property
    def succeeded(self) -> bool:
        return 200 <= self.status < 300 and self.says("success") is not False


Results = dict[str, Result]
"""By the server's URL."""


def servers_of(members: Iterable[Member]) -> dict[str, Endpoint]:
    """Each server once, however many ranks it has."""
    return {m.endpoint.url: msgspec.structs.replace(m.endpoint, rank=None) for m in members}


def succeeded(results: Results) -> tuple[str, ...]:
    return tuple(url for url, result in results.items() if result.succeeded)


class ControlCalls:
    """This replica's calls and commands. `listeners` pass them on to the other replicas."""

    def __init__(self, fleet: Fleet, commands: FleetCommands) -> None:
        self._fleet, self._commands = fleet, commands
        self.listeners: list[Callable[..., None]] = []
        """Each is called with a command that is issued here, or with none if `open` changed."""
        self.open: OpenCalls = {}
        self.latest = 0.0
        """The time of the latest command, from whichever replica."""
        self._unanswered: dict[object, tuple[str, bool]] = {}

    def issue(self, command: FleetCommand) -> None:
        # Later than all that we have heard of, whatever the other replicas' clocks say.
        command = msgspec.structs.replace(command, at=max(time.time(), self.latest + 1e-3))
        self.hear(command)
        for listener in self.listeners:
            listener(command)

    def hear(self, command: FleetCommand) -> None:
        self.latest = max(self.latest, command.at)
        self._commands.apply(command)

    async def send(
        self, server: Endpoint, target: str, body: bytes | None, timeout: float = CALL_SECONDS
    ) -> Result:
        """POST, or GET if the body is None."""
        prober = self._fleet.prober
        try:
            page = await prober.pool.fetch(server, f"/{target}", prober.credentials, timeout, body)
        except OSError as error:
            return Result(502, str(error) or "It did not answer in time.")
        with contextlib.suppress(ValueError, RecursionError):
            return Result(page.status, msgspec.json.decode(page.body))
        return Result(page.status, page.body.decode(errors="replace"))

    async def call_all(
        self,
        servers: Mapping[str, Endpoint],
        call: Callable[[Endpoint], Awaitable[Result]],
        on_results: Callable[[Results], None],
        *,
        requests_wait: bool,
    ) -> Results:
        """Run `call` for all servers at once. Until it returns, a server's silence is no stall.

        With `requests_wait`, a server also gets no new request until `on_results` has seen its
        result.
        """

        async def call_after_notice(server: Endpoint) -> Result:
            if self._fleet.scheduler.peers:
                await asyncio.sleep(NOTICE_SECONDS)
            return await call(server)

        results: Results = {}
        urls = {asyncio.create_task(call_after_notice(s)): url for url, s in servers.items()}
        pending = set(urls)
        self._unanswered |= {task: (url, requests_wait) for task, url in urls.items()}
        try:
            while pending:
                self._announce()
                done, pending = await asyncio.wait(pending, timeout=BATCH_SECONDS)
                if batch := {urls[task]: task.result() for task in done}:
                    on_results(batch)
                    results |= batch
                for task in done:
                    del self._unanswered[task]
        finally:
            for task in urls:
                task.cancel()
                self._unanswered.pop(task, None)
            self._announce()
        return {url: results[url] for url in servers}

    def _announce(self) -> None:
        # Sorted, so that of two calls to one server, the one that makes requests wait counts.
        self.open = dict(sorted(self._unanswered.values()))
        self._commands.set_open_calls(_THIS_REPLICA, self.open)
        for listener in self.listeners:
            listener()

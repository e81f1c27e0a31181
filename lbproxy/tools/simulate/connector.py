"""NixlConnector for the demo's servers. They are in one process, and find each other there."""

import asyncio
import uuid
from typing import Any
from weakref import WeakValueDictionary

from lbproxy.scheduler.prompt import Prompt
from lbproxy.tools.simulate.engine import Engine, Sequence
from lbproxy.tools.simulate.split import TOKEN_BYTES, Leg, Links

LEASE_SECONDS = 30

_alive: WeakValueDictionary[str, "Connector"] = WeakValueDictionary()


class Connector:
    """One server's end of KV transfers."""

    def __init__(self, engine: Engine, thawed: asyncio.Event) -> None:
        self._engine, self._thawed, self._id = engine, thawed, str(uuid.uuid4())
        self._loop = asyncio.get_running_loop()
        self._links, self._kept = Links(self._loop), dict[str, Leg]()
        _alive[self._id] = self

    @property
    def pulled_bytes(self) -> int:
        return self._engine.pulled_tokens * TOKEN_BYTES

    def leg(self, prompt: Prompt) -> tuple[Leg, dict[str, Any]]:
        """A sequence to submit, and the handle for its reply."""
        key = str(uuid.uuid4())

        def keep() -> None:
            self._kept[key] = leg
            self._loop.call_later(LEASE_SECONDS, self._let_go, key)

        leg = Leg(prompt, self._engine, keep)
        handle = {"do_remote_prefill": True, "do_remote_decode": False, "remote_block_ids": [[0]]}
        source = {"remote_engine_id": self._id, "remote_host": "", "remote_port": 0}
        return leg, handle | source | {"remote_request_id": key}

    async def pull(self, handle: dict[str, Any], sequence: Sequence) -> bool:
        """Return whether the sequence's blocks have arrived."""
        try:
            if source := _alive.get(str(handle.get("remote_engine_id"))):
                await source._thawed.wait()
            await asyncio.sleep(self._links.reserve(self._engine, sequence.prompt))
        finally:
            sequence.is_pulled = self.free(handle)
        return sequence.is_pulled

    def free(self, handle: dict[str, Any]) -> bool:
        source = _alive.get(str(handle.get("remote_engine_id")))
        return source is not None and source._let_go(str(handle.get("remote_request_id")))

    async def die(self, _: object) -> None:
        del _alive[self._id]

    def _let_go(self, key: str) -> bool:
        if leg := self._kept.pop(key, None):
            leg.let_go()
        return leg is not None

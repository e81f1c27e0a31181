"""A stand-in with a connector: `python -m benchmarks.standin_pair TOKEN_GAP PORT LEDGER`.

As a decoder it appends each handle that it is sent to the file LEDGER, and pulls from the prefill
stand-in, which must be there and must answer. What it pulls is the prompt's `seed`, so a handle of
another prompt, or a used one, gives the wrong words.
"""

import asyncio
import os
import re
import sys
import uuid
from collections.abc import Coroutine

import uvloop

from benchmarks import standin
from benchmarks.client import get

_HANDLE = (
    b',"kv_transfer_params":{"do_remote_prefill":true,"remote_block_ids":[[1]],'
    b'"remote_engine_id":"e","remote_host":"127.0.0.1","remote_port":%d,"remote_request_id":"%b"}}'
)
_PULL = re.compile(rb'"remote_port":(\d+),"remote_request_id":"([\w-]+)"')
_SEED = re.compile(rb'"seed":\d+')
_LIFE = uuid.uuid4().hex.encode()
_blocks: dict[bytes, bytes] = {}
_pulls: set[asyncio.Task[None]] = set()


class Connection(standin.Connection):
    def __init__(self, engine: standin.Engine, port: int, ledger: int) -> None:
        super().__init__(engine)
        self._port, self._ledger, self._kept = port, ledger, b""

    def on_message_complete(self) -> None:
        if not self._url.startswith(b"/pull/"):
            return super().on_message_complete()
        key, self._url = self._url[6:], b""
        return self._start(self._give(key))

    async def _give(self, key: bytes) -> None:
        while self._engine.mode == "frozen":  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        self._reply(200 if key.startswith(_LIFE) else 500, _blocks.pop(key, b'"seed":0'))

    def _generate(self, ends: bytes) -> None:
        self._kept = _SEED.search(ends)[0] if b'"do_remote_decode":true' in ends else b""
        if handle := _PULL.search(ends):
            os.write(self._ledger, handle[2] + b"\n")
            self._start(self._pull(int(handle[1]), handle[2], ends))
        else:
            super()._generate(ends)

    async def _pull(self, port: int, key: bytes, ends: bytes) -> None:
        try:
            pulled = await get(port, f"/pull/{key.decode()}")
        except OSError:
            pulled = None
        if b'"model":"m"' not in ends:
            self._reply(404, b'{"error":{"message":"The model does not exist."}}')
        elif not (pulled and pulled.whole and pulled.status == 200):
            self._reply(500, standin.DIED[6:])
        elif not self._transport.is_closing():
            super()._generate(_SEED.sub(bytes(pulled.body), ends))

    def _reply(self, status: int, body: bytes) -> None:
        if body.startswith(standin.ANSWER[:-1]) and self._kept:
            key = b"%b-%b" % (_LIFE, uuid.uuid4().hex.encode())
            _blocks[key], body = self._kept, body[:-1] + _HANDLE % (self._port, key)
        if not self._transport.is_closing():
            super()._reply(status, body)

    def _start(self, work: Coroutine[None, None, None]) -> None:
        _pulls.add(task := asyncio.create_task(work))
        task.add_done_callback(_pulls.discard)


async def serve(gap: float, port: int, ledger_path: str) -> None:
    engine, ledger = standin.Engine(gap), os.open(ledger_path, os.O_WRONLY | os.O_APPEND)
    await asyncio.get_running_loop().create_server(
        lambda: Connection(engine, port, ledger), "127.0.0.1", port, backlog=8192
    )
    await engine.run()


if __name__ == "__main__":
    uvloop.run(serve(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))

"""Batches socket writes: those of one turn of the event loop go out at the start of the next.

That saves CPU. A write after each request would run the kernel's network stack in between, and
push the interpreter's state out of the CPU's caches.
"""

import asyncio

MAX_MESSAGES = 16  # In a burst, the first requests must not wait for the last to be placed.


class Outbox:
    """The writes that wait for the next turn."""

    def __init__(self) -> None:
        self._messages: list[tuple[asyncio.Transport, tuple[bytes, bytes | bytearray]]] = []
        self._loop = asyncio.get_running_loop()

    def post(self, transport: asyncio.Transport, head: bytes, body: bytes | bytearray) -> None:
        """The caller must not write to the transport or close it until it has yielded."""
        if not self._messages:
            self._loop.call_soon(self._flush)
        self._messages.append((transport, (head, body)))
        if len(self._messages) == MAX_MESSAGES:
            self._flush()

    def _flush(self) -> None:
        messages, self._messages = self._messages, []
        for transport, parts in messages:
            if not transport.is_closing():
                transport.writelines(parts)

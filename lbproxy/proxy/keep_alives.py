"""Keeps clients from hanging up on a stream that has had nothing to say for a while."""

import asyncio

from lbproxy.dispatch.contract import Ticket
from lbproxy.proxy.client_response import ClientResponse
from lbproxy.vllm.api import StreamEditor

_CHECKS = 4  # In each interval. Counting checks spares each event a look at the clock.


class _Stream:
    """One streamed request, and for how many checks its client has been sent nothing."""

    __slots__ = ("editor", "silent_checks", "ticket")

    def __init__(self, editor: StreamEditor, ticket: Ticket) -> None:
        self.editor, self.ticket, self.silent_checks = editor, ticket, 0


class KeepAlives:
    """Sends each silent stream its API's keep-alive, from one timer for all."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._streams: dict[ClientResponse, _Stream] = {}

    def add(self, client: ClientResponse, editor: StreamEditor, ticket: Ticket) -> None:
        self._streams[client] = _Stream(editor, ticket)

    def remove(self, client: ClientResponse) -> None:
        self._streams.pop(client, None)

    async def run(self) -> None:
        while self._interval:
            await asyncio.sleep(self._interval / _CHECKS)
            due = []
            for client, stream in self._streams.items():
                stream.silent_checks = stream.silent_checks + 1 if client.is_silent else 0
                client.is_silent = True
                if stream.silent_checks >= _CHECKS:
                    due.append((client, stream))
            for client, stream in due:
                await self._send(client, stream)

    async def _send(self, client: ClientResponse, stream: _Stream) -> None:
        # A keep-alive commits the status 200, and SDKs retry a 503 but not an error event.
        if not client.has_begun and await stream.ticket.may_be_refused():
            return
        if client in self._streams and client.takes_keep_alive:
            try:
                await client.begin(
                    200, [("Content-Type", "text/event-stream; charset=utf-8")], True
                )
            except ConnectionError:
                return
            client.write_now(stream.editor.keep_alive())
            client.is_silent, stream.silent_checks = True, 0

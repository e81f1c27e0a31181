"""Counts the function calls that a plain request takes, and fails if they have grown by a tenth.

A count is the same on any machine, so CI can check it where it could not check a time. When a
change must add calls, or removes some, put the new count in `RECORDED`. `--list` shows them all.
"""

import argparse
import asyncio
import http.client
import os
import socket
import sys
from collections import Counter
from types import FrameType
from typing import Any

import uvloop

from benchmarks.overhead import conversation
from benchmarks.processes import free_ports, start_standin, urls
from lbproxy.app import Relay
from lbproxy.core import LocalCore
from lbproxy.proxy.server import listen
from lbproxy.settings import Settings

RECORDED = {"call": 560, "stream": 780}  # With Python 3.11, builtins included.
ALLOWED_GROWTH = 1.1
REQUESTS = 300
_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: proxy\r\nContent-Length: %d\r\n\r\n"
_ENDS = {"call": b' %d"}]}', "stream": b' %d"}],"stream":true,"max_tokens":1}'}


def send_requests(port: int, end: bytes) -> None:
    """From a thread, whose own calls are not counted."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        for number in range(REQUESTS):
            body = conversation(number % 8, 1000, 2) + end % number
            connection.sendall(_HEAD % len(body) + body)  # In two writes, the count would vary.
            (response := http.client.HTTPResponse(connection)).begin()
            if response.status != 200 or b"word" not in response.read():
                raise SystemExit(f"The proxy answered {response.status}")


async def count_calls() -> dict[str, Counter[str]]:
    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            calls[f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}"] += 1
        elif event == "c_call":
            calls[f"builtins in {frame.f_globals['__name__']}.{frame.f_code.co_qualname}"] += 1

    ports, counts = free_ports(4), {}
    with await start_standin(ports, 0.001):
        settings = Settings.from_values({"backends": " ".join(urls(ports)), "health_interval": 600})
        core, listener = LocalCore(settings), listen("127.0.0.1", 0, 30)
        relay, port = Relay(settings, listener, core), listener.getsockname()[1]
        await core.start()
        await relay.start()
        for kind, end in _ENDS.items():
            await asyncio.to_thread(send_requests, port, end)  # Fills the pool and the caches.
            calls = counts[kind] = Counter[str]()
            sys.setprofile(note)
            await asyncio.to_thread(send_requests, port, b" again" + end)
            sys.setprofile(None)
        await relay.close()
        await core.close()
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true")
    shows_all, has_grown = parser.parse_args().list, False
    sys.stderr = open(os.dup(2), "w")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The proxy's log goes to this descriptor.
    results = uvloop.run(count_calls())
    for kind, calls in results.items():
        for name, count in sorted(calls.items()) if shows_all else ():
            if count > REQUESTS / 4:
                print(f"{count / REQUESTS:6.1f} {name}")
        each = calls.total() / REQUESTS
        print(f"A plain {kind} takes {each:.0f} function calls; recorded: {RECORDED[kind]}")
        has_grown |= each > ALLOWED_GROWTH * RECORDED[kind]
    raise SystemExit(has_grown)

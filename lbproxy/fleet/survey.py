"""Asks many backends at once."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

AT_ONCE = 32  # Keeps a survey of a large fleet from using up file descriptors.

Asked = TypeVar("Asked")
Result = TypeVar("Result")


async def survey(
    backends: Iterable[Asked],
    ask: Callable[[Asked], Awaitable[Result]],
    timeout: float | None = None,
    *,
    until: Callable[[Result], bool] | None = None,
    at_once: int = AT_ONCE,
) -> dict[Asked, Result]:
    """Return the results that came in time, or before one that `until` accepts.

    A backend whose question raises OSError is left out.
    """
    results: dict[Asked, Result] = {}
    unasked = list(backends)[::-1]

    async def ask_in_turn() -> None:
        while unasked:
            backend = unasked.pop()
            with contextlib.suppress(OSError):
                results[backend] = await ask(backend)
                if until and until(results[backend]):
                    for asker in askers:
                        asker.cancel()
                    return

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout), asyncio.TaskGroup() as group:
            askers = [group.create_task(ask_in_turn()) for _ in unasked[:at_once]]
    return results

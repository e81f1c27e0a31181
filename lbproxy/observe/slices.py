"""Splits long work on the event loop into slices, so that streams flow in between."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

# A row of metrics takes 5 to 10 µs to format, so a slice stays under a millisecond.
SLICE_SIZE = 100


async def in_slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """The items are listed first, so their collection may change meanwhile."""
    listed = list(items)
    for start in range(0, len(listed), SLICE_SIZE):
        if start:
            await asyncio.sleep(0)
        yield listed[start : start + SLICE_SIZE]

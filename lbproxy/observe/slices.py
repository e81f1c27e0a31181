"""Splits long work on the event loop into slices, so that streams flow in between."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

# A tenant's or a backend's row takes 10 to 20 µs to format, so a slice takes under a millisecond.
SLICE_SIZE = 50
CHUNK_BYTES = 1 << 20


async def in_slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """The items are listed first, so their collection may change meanwhile."""
    listed = list(items)
    for start in range(0, len(listed), SLICE_SIZE):
        if start:
            await asyncio.sleep(0)
        yield listed[start : start + SLICE_SIZE]


async def in_chunks(page: bytes) -> AsyncIterator[bytes]:
    """aiohttp copies a body that it is given whole, which takes 20 ms for a page of 30 MB."""
    for start in range(0, len(page), CHUNK_BYTES):
        yield page[start : start + CHUNK_BYTES]
        await asyncio.sleep(0)

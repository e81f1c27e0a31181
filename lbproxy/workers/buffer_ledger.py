"""Lets the workers share one limit on buffered bytes, without asking the core for each request."""

import mmap
import sys
import tempfile
from typing import IO

_SLOT_BYTES = 8


def new_ledger_file(workers: int) -> IO[bytes]:
    # A container's root may be read-only, and macOS has no /dev/shm.
    folder = "/dev/shm" if sys.platform == "linux" else None
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (It lives as long as the workers.)
    file.truncate(workers * _SLOT_BYTES)
    return file


class BufferLedger:
    """Shared memory with one number for each worker: the bytes that it has buffered."""

    def __init__(self, descriptor: int, worker: int) -> None:
        self._slots = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._own, self.workers = worker, len(self._slots)
        self.publish(0)  # Its predecessor may have died with a full buffer.

    def publish(self, size: int) -> None:
        self._slots[self._own] = size

    def others(self) -> int:
        return sum(self._slots) - self._slots[self._own]

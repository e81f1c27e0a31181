"""Writes the trace log that `lbproxy simulate --trace` replays: hashes, sizes and times.

Every row is a line of JSON that starts with its format version, and is appended in one write, so
several processes can share a file and files can be joined. docs/simulator.md lists the fields.
"""

import logging
import os
import queue
import threading
from pathlib import Path

import msgspec

from lbproxy.observe.trace_outline import LoggedOutline
from lbproxy.scheduler.prompt import Prompt
from lbproxy.vllm.prompt_hash import hash_text

log = logging.getLogger(__name__)

VERSION = 1
_MAX_UNWRITTEN_ROWS = 10_000  # Past it rows are dropped, or a stuck disk would fill memory.
_CLOSE_SECONDS = 5  # A stuck disk must not block the exit.


class TraceLog:
    """Appends rows from a thread, so a slow or full disk costs rows, never requests."""

    def __init__(self, path: Path) -> None:
        """Raise OSError if the file cannot be opened."""
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._line_is_cut = _ends_within_a_line(path)
        self._losing_rows = False
        self._rows: queue.SimpleQueue[tuple[Prompt, float, int] | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_rows, name="trace-log", daemon=True)
        self._writer.start()

    def write(self, prompt: Prompt, arrived_at: float, output_tokens: int) -> None:
        if self._rows.qsize() < _MAX_UNWRITTEN_ROWS:
            self._rows.put((prompt, arrived_at, output_tokens))
        else:
            self._report_loss("the disk is too slow")

    def close(self) -> None:
        self._rows.put(None)
        self._writer.join(_CLOSE_SECONDS)

    def _write_rows(self) -> None:
        with self._file:
            while (row := self._rows.get()) is not None:
                self._append(_encode(*row))

    def _append(self, line: bytes) -> None:
        if self._line_is_cut:
            line = b"\n" + line
        try:
            written = self._file.write(line)
        except OSError as error:
            self._report_loss(error.strerror)
            return
        self._line_is_cut = written != len(line)
        if self._rows.empty():
            self._losing_rows = False

    def _report_loss(self, cause: str | None) -> None:
        if not self._losing_rows:
            self._losing_rows = True
            log.warning("Requests are missing from the trace log %s: %s", self._path, cause)


def tenant_label(tenant: str) -> str:
    """How the log names a tenant, whose own name may come from a client."""
    return f"{hash_text(tenant):016x}"


def _ends_within_a_line(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"


def _encode(prompt: Prompt, arrived_at: float, output_tokens: int) -> bytes:
    row: dict[str, object] = {
        "lbproxy_trace": VERSION,
        "arrived_at": round(arrived_at, 4),
        "prompt_tokens": prompt.tokens,
        "output_tokens": output_tokens,
        "stream": prompt.stream,
        "priority": prompt.priority,
        "tenant": tenant_label(prompt.tenant),
        "affinity": _hex(prompt.affinity),
        "prefix_key": _hex(prompt.prefix_key),
        "blocks": [_hex(block) for block in prompt.blocks],
        "block_ends": prompt.block_ends,
    }
    if prompt.turn:
        row["turn"] = prompt.turn
    if prompt.outline:
        row["outline"] = LoggedOutline.of(prompt.outline)
    return msgspec.json.encode(row) + b"\n"


def _hex(digest: int | None) -> str | None:
    """Most JSON tools would round a 64-bit number."""
    return None if digest is None else f"{digest:016x}"

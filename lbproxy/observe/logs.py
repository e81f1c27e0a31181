"""Log lines on stderr, as text or JSON."""

import asyncio
import atexit
import contextlib
import json
import logging
import queue
import re
import threading
import time
from functools import lru_cache

import msgspec

from lbproxy.dispatch.contract import RequestRecord
from lbproxy.misses.causes import Miss
from lbproxy.scheduler.prompt import Prompt

log = logging.getLogger(__name__)

FLUSH_SECONDS = 0.1  # Too short for a reader to mind. Each batch costs a switch of threads.
MAX_UNWRITTEN_BYTES = 1 << 20  # Past it lines are dropped, or an unread pipe would fill memory.
_LAST_WRITE_SECONDS = 1.0  # At exit, which an unread pipe must not block.
_MAX_NAME = 200  # Of a name that a client chose.
_PLAIN = re.compile(r"[!#-\[\]-~]+")


class _Stderr:
    """Writes to stderr from a thread, so a reader that stops costs log lines, never requests."""

    def __init__(self) -> None:
        self.dropped_lines = 0
        self._unwritten: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._accepted = self._written = 0
        self._writer: threading.Thread | None = None

    def write(self, text: str) -> None:
        if self._writer is None:
            self._writer = threading.Thread(target=self._write_all, name="stderr", daemon=True)
            self._writer.start()
            atexit.register(self._writer.join, _LAST_WRITE_SECONDS)
            atexit.register(self._unwritten.put, None)
        if self._accepted - self._written > MAX_UNWRITTEN_BYTES:
            self.dropped_lines += text.count("\n")
        else:
            self._accepted += len(data := text.encode(errors="backslashreplace"))
            self._unwritten.put(data)

    def _write_all(self) -> None:
        reported = 0
        for data in iter(self._unwritten.get, None):
            # A closed pipe or a full disk is no reason to stop serving.
            with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(data)
            self._written += len(data)
            if (lost := self.dropped_lines - reported) and self._unwritten.empty():
                reported += lost
                log.warning("%d log lines were dropped, since nobody read them", lost)


STDERR = _Stderr()


def configure_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler(STDERR)
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    handler.setLevel(level.upper())
    # The dashboard's events are made of these lines, whatever reaches stderr.
    logging.getLogger("lbproxy").setLevel(min(handler.level, logging.INFO))


class _TextFormatter(logging.Formatter):
    """The time, the level and the message."""

    def format(self, record: logging.LogRecord) -> str:
        return f"{_timestamp(record.created)} {record.levelname} {super().format(record)}"


class _JsonFormatter(logging.Formatter):
    """The same as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        stamp, level = _timestamp(record.created), record.levelname.lower()
        return json.dumps({"time": stamp, "level": level, "message": super().format(record)})


class RequestLog:
    """Writes a line for each request, in batches, since `logging` costs too much a line."""

    def __init__(self, log_format: str) -> None:
        self._format = _as_json if log_format == "json" else _as_text
        self._unwritten: list[tuple[Prompt | None, RequestRecord, Miss | None]] = []
        self._loop = asyncio.get_running_loop()

    def write(self, prompt: Prompt | None, record: RequestRecord, miss: Miss | None) -> None:
        if not self._unwritten:
            self._loop.call_later(FLUSH_SECONDS, self.flush)
        self._unwritten.append((prompt, record, miss))

    def flush(self) -> None:
        requests, self._unwritten, now = self._unwritten, [], _timestamp(time.time())
        STDERR.write("".join([self._format(now, *request) for request in requests]))


def _as_text(now: str, prompt: Prompt | None, r: RequestRecord, miss: Miss | None) -> str:
    name = r.request_id if r.request_id.isalnum() else _quoted(r.request_id)
    line = (
        f"{now} INFO request id={name} route={r.route} "
        f"model={_quoted(prompt and prompt.model)} tenant={_quoted(prompt and prompt.tenant)} "
        f"backend={r.backend or '-'} reason={r.reason or '-'} status={r.status} "
        f"ttft={'-' if r.ttft is None else f'{r.ttft:.3f}'} duration={r.duration:.3f}"
    )
    if usage := r.usage:
        if usage.prompt is not None:
            line += f" prompt_tokens={usage.prompt}"
        if usage.cached is not None:
            line += f" cached_tokens={usage.cached}"
        if usage.output is not None:
            line += f" output_tokens={usage.output}"
        if usage.audio_seconds is not None:
            line += f" audio_seconds={usage.audio_seconds:g}"
    if r.estimated:
        line += " estimated=true"
    cause, changed_at, is_predicted = _cause_of(r, miss)
    if cause:
        line += f" miss={cause}"
        if changed_at:
            line += f" changed_at={changed_at}"
        if is_predicted:
            line += " miss_predicted=true"
    if r.prefill_backend:
        line += f" prefill_backend={r.prefill_backend}"
    if r.alias:
        line += f" alias={_quoted(r.alias)}"
    if r.trace_id:
        line += f" trace_id={r.trace_id}"
    if r.attempts > 1:
        line += f" attempts={r.attempts}"
    if "resumed" in r.resumes:
        line += f" resumes={r.resumes.count('resumed')}"
    return f"{line} error={r.error}\n" if r.error else line + "\n"


def _as_json(now: str, prompt: Prompt | None, r: RequestRecord, miss: Miss | None) -> str:
    cause, changed_at, is_predicted = _cause_of(r, miss)
    fields = {
        "time": now,
        "level": "info",
        "message": "request",
        "id": r.request_id,
        "route": r.route,
        "model": prompt and prompt.model and prompt.model[:_MAX_NAME],
        "tenant": prompt and prompt.tenant,
        "backend": r.backend,
        "prefill_backend": r.prefill_backend,
        "reason": r.reason,
        "status": r.status,
        "ttft": r.ttft and round(r.ttft, 3),
        "duration": round(r.duration, 3),
        "prompt_tokens": r.usage and r.usage.prompt,
        "cached_tokens": r.usage and r.usage.cached,
        "output_tokens": r.usage and r.usage.output,
        "audio_seconds": r.usage and r.usage.audio_seconds,
        "estimated": r.estimated is not None,
        "miss": cause,
        "changed_at": changed_at,
        "miss_predicted": is_predicted,
        "alias": r.alias,
        "trace_id": r.trace_id,
        "attempts": r.attempts,
        "resumes": r.resumes.count("resumed"),
        "error": r.error,
    }
    line = msgspec.json.encode(fields).decode()
    return (line if line.isascii() else json.dumps(fields)) + "\n"  # U+2028 ends a line for some.


def _cause_of(r: RequestRecord, miss: Miss | None) -> tuple[str | None, str | None, bool]:
    """The largest cause of its uncached tokens, where it changed, and whether that is predicted."""
    if not (usage := r.usage) or (usage.prompt or 0) <= (usage.cached or 0):
        return None, None, False
    is_predicted = usage.cached is None or bool(r.estimated and r.estimated.cached is not None)
    if miss is None:
        return "new", None, is_predicted
    cause = miss.largest
    return cause, miss.change.place if miss.change and cause == "changed" else None, is_predicted


@lru_cache(256)
def _quoted(name: str | None) -> str:
    """A name that a client chose must not break the line or pass for another field."""
    if name is None:
        return "-"
    return name[:_MAX_NAME] if _PLAIN.fullmatch(name) else json.dumps(name[:_MAX_NAME])


def _timestamp(now: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03d}Z"

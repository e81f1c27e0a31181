"""Log lines on stderr, as text or JSON."""

import asyncio
import contextlib
import json
import logging
import re
import sys
import time
from functools import lru_cache

import msgspec

from lbproxy.core.contract import Record
from lbproxy.routing.prompt import Prompt

FLUSH_SECONDS = 0.02
_MAX_NAME = 200
_PLAIN = re.compile(r"[!#-\[\]-~]+")


def configure_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("lbproxy").setLevel(level.upper())


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{_timestamp(record.created)} {record.levelname} {super().format(record)}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stamp, level = _timestamp(record.created), record.levelname.lower()
        return json.dumps({"time": stamp, "level": level, "message": super().format(record)})


class RequestLog:
    """One line per request, in batches: `logging` and a write for each would cost too much."""

    def __init__(self, log_format: str) -> None:
        self._format = _as_json if log_format == "json" else _as_text
        self._unwritten: list[tuple[Prompt | None, Record]] = []
        self._loop = asyncio.get_running_loop()

    def write(self, prompt: Prompt | None, record: Record) -> None:
        if not self._unwritten:
            self._loop.call_later(FLUSH_SECONDS, self.flush)
        self._unwritten.append((prompt, record))

    def flush(self) -> None:
        requests, self._unwritten, now = self._unwritten, [], _timestamp(time.time())
        # A closed pipe or a full disk is no reason to stop serving.
        with contextlib.suppress(OSError):
            sys.stderr.write("".join([self._format(now, *request) for request in requests]))
            sys.stderr.flush()


def _as_text(now: str, prompt: Prompt | None, r: Record) -> str:
    line = (
        f"{now} INFO request id={r.request_id} route={r.route} "
        f"model={_quoted(prompt and prompt.model)} tenant={_quoted(prompt and prompt.tenant)} "
        f"backend={r.backend or '-'} reason={r.reason or '-'} status={r.status} "
        f"ttft={'-' if r.ttft is None else f'{r.ttft:.3f}'} duration={r.duration:.3f}"
    )
    if r.prompt_tokens is not None:
        line += f" prompt_tokens={r.prompt_tokens}"
    if r.cached_tokens is not None:
        line += f" cached_tokens={r.cached_tokens}"
    if r.output_tokens is not None:
        line += f" output_tokens={r.output_tokens}"
    if r.attempts > 1:
        line += f" attempts={r.attempts}"
    return f"{line} error={r.error}\n" if r.error else line + "\n"


def _as_json(now: str, prompt: Prompt | None, r: Record) -> str:
    fields = {
        "time": now,
        "level": "info",
        "message": "request",
        "id": r.request_id,
        "route": r.route,
        "model": prompt and prompt.model and prompt.model[:_MAX_NAME],
        "tenant": prompt and prompt.tenant,
        "backend": r.backend,
        "reason": r.reason,
        "status": r.status,
        "ttft": r.ttft and round(r.ttft, 3),
        "duration": round(r.duration, 3),
        "prompt_tokens": r.prompt_tokens,
        "cached_tokens": r.cached_tokens,
        "output_tokens": r.output_tokens,
        "attempts": r.attempts,
        "error": r.error,
    }
    line = msgspec.json.encode(fields).decode()
    return (line if line.isascii() else json.dumps(fields)) + "\n"  # U+2028 ends a line for some.


@lru_cache(256)
def _quoted(name: str | None) -> str:
    """A client's word must not break the line or pass for another field."""
    if name is None:
        return "-"
    return name[:_MAX_NAME] if _PLAIN.fullmatch(name) else json.dumps(name[:_MAX_NAME])


def _timestamp(now: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03d}Z"

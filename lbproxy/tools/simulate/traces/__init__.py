"""Reads traces, whatever their format. docs/simulator.md lists the fields of each."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import msgspec

from lbproxy.textfile import decode_text
from lbproxy.tools.simulate.swarm import Session
from lbproxy.tools.simulate.traces.azure import is_azure, read_azure
from lbproxy.tools.simulate.traces.rows import LOG_VERSION, LogRow, MooncakeRow, is_cut_short
from lbproxy.tools.simulate.traces.weka import WekaTrace
from lbproxy.tools.simulate.workload import Conversation

TIME_UNITS = {"ms": 0.001, "s": 1.0}
_LOG, _MOONCAKE, _WEKA, _AZURE = "lbproxy's trace log", "Mooncake's", "WEKA's", "Azure's CSV"
_FORMATS = f"The formats that play are {_LOG}, {_MOONCAKE}, {_WEKA} agent traces and {_AZURE}."
_SUFFIXES = (".json", ".jsonl", ".csv", ".gz")
# Requests a second past which Mooncake's times are more likely seconds than milliseconds.
_UNLIKELY_RATE, _UNLIKELY_RATE_WITH_FRACTIONS, _ROWS_TO_TELL = 500, 100, 10


class TraceError(Exception):
    """A trace or an option cannot be used; the message says why."""


@dataclass
class Trace:
    """Has either requests at recorded times, or sessions whose turns wait for each other."""

    conversations: list[Conversation] = field(default_factory=list)
    sessions: list[Session] = field(default_factory=list)


class _Header(msgspec.Struct):
    """The fields of a row that tell its format."""

    lbproxy_trace: int | None = None
    requests: msgspec.Raw = msgspec.Raw()


def read_traces(
    paths: Sequence[Path],
    warn: Callable[[str], object],
    time_unit: str | None = None,
    limit: int | None = None,
) -> Trace:
    """Several files play as one. A folder stands for the traces in it."""
    trace, formats = Trace(), dict[str, Path]()
    for path in _files(paths):
        before = len(trace.conversations) + len(trace.sessions)
        for kind, item in _items(path, warn, limit):
            formats.setdefault(kind, path)
            if isinstance(item, Conversation):
                trace.conversations.append(item)
            elif item.steps:
                trace.sessions.append(item)
        if len(formats) > 1:
            (one, here), (other, there), *_ = formats.items()
            raise TraceError(f"formats do not mix: {here} has {one}, and {there} has {other}")
        if len(trace.conversations) + len(trace.sessions) == before:
            warn(f"{path} holds no request")
    if not (trace.conversations or trace.sessions):
        raise TraceError(f"there is no request to play. {_FORMATS}")
    trace.conversations.sort(key=lambda conversation: conversation.start)
    if _MOONCAKE in formats:
        starts = [start for start, _ in trace.conversations]
        unit = TIME_UNITS[time_unit] if time_unit else _unit_of(starts, formats[_MOONCAKE])
        trace.conversations = [Conversation(t * unit, turns) for t, turns in trace.conversations]
    elif time_unit:
        raise TraceError("--time-unit is for Mooncake's format alone: the others fix their unit")
    return trace


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in dict.fromkeys(paths):
        if path.is_dir():
            files = (file for file in path.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)
            yield from sorted(files)
        else:
            yield path


def _unit_of(starts: list[float], path: Path) -> float:
    if 1e9 < starts[0] < 1e10:  # Unix time.
        return TIME_UNITS["s"]
    span = (starts[-1] - starts[0]) * TIME_UNITS["ms"]
    unlikely = _UNLIKELY_RATE_WITH_FRACTIONS if any(t % 1 for t in starts) else _UNLIKELY_RATE
    if len(starts) >= _ROWS_TO_TELL and 0 < span * unlikely < len(starts):
        raise TraceError(
            f"{path}: in milliseconds, its {len(starts):,} requests would arrive within "
            f"{span:.3g} s. Say what `timestamp` is in, with --time-unit s or --time-unit ms"
        )
    return TIME_UNITS["ms"]


def _items(
    path: Path, warn: Callable[[str], object], limit: int | None
) -> Iterator[tuple[str, Conversation | Session]]:
    text = _read(path)
    if is_azure(text):
        try:
            yield from ((_AZURE, row) for row in islice(read_azure(text), limit))
        except ValueError as error:
            raise TraceError(f"{path}, {error}") from None
        return
    for number, (place, line) in enumerate(_rows(text)):
        try:
            yield _parse(line)
        except (ValueError, RecursionError) as error:
            if not is_cut_short(line):
                advice = "" if number else f". {_FORMATS}"
                raise TraceError(f"{path}, {place}: {_explain(error)}{advice}") from None
            warn(f"{path}, {place}: skipped a row that was cut short")


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        return decode_text(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TraceError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def _rows(text: str) -> Iterator[tuple[str, str]]:
    """Yield each row's JSON after its place in the file. One array, or one object, will do too."""
    try:
        whole = msgspec.json.decode(text, type=list[msgspec.Raw] | _Header)
    except (ValueError, RecursionError):
        is_indented = text.startswith("{\n ")  # Its lines mean nothing one by one.
        for number, line in enumerate([text] if is_indented else text.split("\n"), 1):
            line = line.strip("\ufeff\0, \t")
            if line and not line.startswith(("#", "//", "```")):
                yield f"line {number}", line
        return
    if isinstance(whole, _Header):
        yield "line 1", text
    else:
        for number, item in enumerate(whole, 1):
            yield f"item {number}", bytes(item).decode()


def _parse(line: str) -> tuple[str, Conversation | Session]:
    header = msgspec.json.decode(line, type=_Header, strict=False)
    if header.lbproxy_trace == LOG_VERSION:
        return _LOG, msgspec.json.decode(line, type=LogRow, strict=False).conversation()
    if header.lbproxy_trace is not None:
        raise ValueError(f"a trace log of version {header.lbproxy_trace} needs a newer lbproxy")
    if header.requests:
        return _WEKA, msgspec.json.decode(line, type=WekaTrace, strict=False).session()
    return _MOONCAKE, msgspec.json.decode(line, type=MooncakeRow, strict=False).conversation()


def _explain(error: Exception) -> str:
    if isinstance(error, msgspec.DecodeError) and not isinstance(error, msgspec.ValidationError):
        return f"expected one JSON object on each line ({error})"
    return str(error).replace("`$.", "`")

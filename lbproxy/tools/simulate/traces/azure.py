"""Azure's LLM inference traces: a CSV of times and lengths, with nothing about prefixes."""

import csv
import io
import re
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec

from lbproxy.scheduler.prompt import Prompt
from lbproxy.tools.simulate.workload import Conversation, Turn, extend

_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_HEADER = re.compile(r"(?im)^(?!\s*[{\[#]).*\bContext[ _]?Tokens\b.*$")


class _Unshared(msgspec.Struct, gc=False):
    """One row. Its prompt is made only when it is played: a week has tens of millions."""

    name: tuple[float, int]
    prompt_tokens: int
    output_tokens: int

    def __iter__(self) -> Iterator[Turn]:
        prompt = extend(Prompt(stream=True), self.name, max(1, self.prompt_tokens))
        yield Turn(prompt, self.output_tokens)


def is_azure(text: str) -> bool:
    return _HEADER.search(text, 0, 4096) is not None


def read_azure(text: str) -> Iterator[Conversation]:
    """Raises ValueError with the line and its fault."""
    header = _HEADER.search(text)
    assert header is not None
    lines_above = text.count("\n", 0, header.start())
    delimiter = max(",;\t|", key=header[0].count)
    rows = csv.reader(io.StringIO(text[header.start() :]), delimiter=delimiter)
    try:
        names = [re.sub(r"[^a-z]", "", name.lower()) for name in next(rows)]
        if not set(_COLUMNS) <= set(names):
            raise ValueError("expected the columns TIMESTAMP, ContextTokens and GeneratedTokens")
        for row in rows:
            if any(cells := [cell.strip() for cell in row]) and not cells[0].startswith("#"):
                by_name = dict(zip(names, cells, strict=False))
                time, *sizes = (by_name.get(column, "") for column in _COLUMNS)
                start = _seconds(time)
                yield Conversation(start, _Unshared((start, rows.line_num), *map(_count, sizes)))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {lines_above + rows.line_num}: {error}") from None


def _seconds(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text[:40]!r} is not a time such as 2024-05-10 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,7}(\.0)?", text):
        raise ValueError(f"{text[:40]!r} is not a whole number of tokens, under ten million")
    return int(text.removesuffix(".0"))

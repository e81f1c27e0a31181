"""Formats the metrics that have a series for each tenant or backend, a slice at a time.

prometheus-client builds objects for every sample and formats a page in one call. For 5,000 tenants
of 10 models that takes seconds and hundreds of MiB, so these families are written as plain lines.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from lbproxy.observe.slices import in_slices

Row = TypeVar("Row")

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Column(NamedTuple, Generic[Row]):
    """One series for each row of a table. Columns of one name make one metric family."""

    name: str
    meaning: str
    value: Callable[[Row], float | None]
    """None leaves the row's series out."""
    more_labels: str = ""
    """Such as `,kind="prompt"`."""


def label(name: str, value: str) -> str:
    return f'{name}="{value.translate(_ESCAPES)}"'


async def format_table(
    columns: Sequence[Column[Row]], rows: Iterable[Row], labels_of: Callable[[Row], str]
) -> list[bytes]:
    """Return pieces of the page. Each row is read at one moment, so its figures agree."""
    families = {column.name: [_header(column)] for column in columns}
    async for some in in_slices(rows):
        labelled = [(labels_of(row), row) for row in some]
        for name, _, value_of, more_labels in columns:
            lines = [
                f"lbproxy_{name}{{{labels}{more_labels}}} {float(value)}\n"
                for labels, row in labelled
                if (value := value_of(row)) is not None
            ]
            families[name].append("".join(lines).encode())
    return [piece for pieces in families.values() for piece in pieces if piece]


def _header(column: Column[Row]) -> bytes:
    name, kind = f"lbproxy_{column.name}", "counter" if column.name.endswith("_total") else "gauge"
    return f"# HELP {name} {column.meaning}\n# TYPE {name} {kind}\n".encode()

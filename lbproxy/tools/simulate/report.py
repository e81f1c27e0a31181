"""Shows the figures of several simulations side by side, as a table or as a chart."""

from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
"""One simulation's figures, with its `label`."""

_MAX_TENANT_ROWS = 5


class ChartError(Exception):
    """A chart cannot be drawn; the message says why."""


class _Column(NamedTuple):
    """One figure of the table, and how it is written."""

    key: str
    title: str
    scale: float
    format: str

    def cell(self, row: Row) -> str:
        return self.format.format(row[self.key] * self.scale) if self.key in row else ""


_COLUMNS = (
    _Column("hit_rate", "hit rate", 100, "{:.1f}%"),
    _Column("ttft_mean", "TTFT mean", 1000, "{:,.0f} ms"),
    _Column("ttft_p50", "TTFT p50", 1000, "{:,.0f} ms"),
    _Column("ttft_p99", "TTFT p99", 1000, "{:,.0f} ms"),
    _Column("itl_mean", "ITL mean", 1000, "{:.1f} ms"),
    _Column("itl_p99", "ITL p99", 1000, "{:.0f} ms"),
    _Column("throughput", "req/s", 1, "{:.1f}"),
    _Column("tokens_per_second", "tokens/s", 1, "{:,.0f}"),
    _Column("top_share", "top share", 100, "{:.1f}%"),
    _Column("peak_inflight", "peak open", 1, "{:,}"),
)
_OF_SWEEPS = (
    _Column("agents", "agents", 1, "{:,}"),
    _Column("working_set", "working set", 1, "{:.2f}"),
    _COLUMNS[0],
    _Column("tokens_per_second", "tokens/s", 1, "{:,.0f}"),
    *(_Column(f"ttft_{n}", f"TTFT {n}", 1, "{:,.1f} s") for n in ("mean", "p50", "p90", "max")),
)
_OF_TYPED = tuple(_Column(f"typed_ttft_{n}", f"typed {n}", 1, "{:,.1f} s") for n in ("p50", "p90"))
_REFUSED = _Column("refused", "refused", 1, "{:,}")
_OF_SPLITS = (
    _Column("latency_mean", "request mean", 1, "{:,.2f} s"),
    _Column("split_share", "split", 100, "{:.0f}%"),
)
_CHARTED = ("hit_rate", "ttft_mean", "ttft_p99", "itl_mean", "top_share", "peak_inflight")


def table(rows: list[Row]) -> str:
    columns: tuple[_Column, ...] = _OF_SWEEPS if "agents" in rows[0] else _COLUMNS
    columns += _OF_TYPED if any("typed_ttft_p50" in row for row in rows) else ()
    columns += (_REFUSED,) if any(row["refused"] for row in rows) else ()
    columns += _OF_SPLITS if any(row.get("prefill_backends") for row in rows) else ()
    lines = [["strategy", *(column.title for column in columns)]]
    for row in rows:
        lines.append([row["label"], *(column.cell(row) for column in columns)])
        if 1 < len(row["tenants"]) <= _MAX_TENANT_ROWS:
            for name, tenant in row["tenants"].items():
                lines.append([f"  {name}", *(column.cell(tenant) for column in columns)])
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for label, *cells in lines
    )


def check_chart(path: Path) -> None:
    """Raise `ChartError` now, rather than after the simulations, if `draw` cannot work."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise ChartError("needs matplotlib: install lbproxy's `chart` extra") from None
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ChartError(f"{path} should end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ChartError(f"there is no folder {path.parent}")


def draw(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.8 + 0.6 * len(rows)), layout="constrained")
    figure.suptitle(title)
    columns = [column for column in _COLUMNS if column.key in _CHARTED]
    for axes, column in zip(figure.subplots(2, 3, sharey=True).flat, columns, strict=True):
        values = [row.get(column.key, 0) for row in rows]
        bars = axes.barh(range(len(rows)), values, color=[f"C{n}" for n in range(len(rows))])
        axes.bar_label(bars, [column.cell(row) for row in rows], padding=3)
        axes.set_title(column.title, loc="left")
        axes.set_yticks(range(len(rows)), [row["label"] for row in rows])
        axes.set(xticks=[], xlim=(0, 1.3 * max(values) or 1), ylim=(len(rows) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)

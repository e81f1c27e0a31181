"""Answers how many agents a fleet carries, from runs with more and more of them."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean

from lbproxy.tools.simulate.report import Row
from lbproxy.tools.simulate.swarm import Session

FILLS = (0.5, 0.75, 1, 1.25, 1.5, 2)
TTFT_TARGET = 5.0
_PLOTS = (
    ("tokens_per_second", "Output tokens a second", 1),
    ("hit_rate", "Hit rate, %", 100),
    ("ttft_mean", "Mean time to first token, s", 1),
)


def counts_around_the_cliff(sessions: Sequence[Session], cache_tokens: int) -> list[int]:
    """Numbers of agents whose prompts fill the caches from half to twice."""
    tokens = fmean(step.prompt_tokens for session in sessions for step in session.steps)
    return sorted({max(1, round(fill * cache_tokens / tokens)) for fill in FILLS})


def verdicts(rows: list[Row], target: float) -> Iterator[str]:
    for label, own in _by_label(rows).items():
        good = [*takewhile(lambda row: _is_good(row, target), own)]
        if not good:
            carried = f"fewer than {own[0]['agents']:,} agents"
        elif len(good) == len(own):
            carried = f"at least {good[-1]['agents']:,} agents"
        else:
            carried = f"{good[-1]['agents']:,} agents, but not {own[len(good)]['agents']:,},"
        speeds = [row.get("tokens_per_second", 0) for row in own]
        kept = speeds[-1] / (max(speeds) or 1)
        beyond = f" With {own[-1]['agents']:,}, it keeps {kept:.0%} of its best throughput."
        yield (
            f"{label}: carries {carried} at a mean TTFT within {target:g} s."
            + beyond * (len(good) < len(own) > 1)
        )


def draw(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle(title)
    for axes, (key, name, scale) in zip(figure.subplots(1, 3), _PLOTS, strict=True):
        for label, own in _by_label(rows).items():
            values = [row.get(key, 0) * scale for row in own]
            axes.plot([row["agents"] for row in own], values, marker="o", label=label)
        axes.set_title(name, loc="left")
        axes.set(xlabel="agents", ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def _is_good(row: Row, target: float) -> bool:
    return bool(row["requests"] and not row["refused"] and row["ttft_mean"] <= target)


def _by_label(rows: list[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["agents"]):
        groups.setdefault(row["label"], []).append(row)
    return groups

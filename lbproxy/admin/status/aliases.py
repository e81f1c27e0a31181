"""Aliases against their shares, over the last minute."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from lbproxy.observe.bills import MINUTE_STEPS

_FIGURES = ("requests", "served", "failed", "streams", "ttft_ms")


class Aliases:
    """Counts each alias's requests by its target, even one that no backend lists."""

    def __init__(self) -> None:
        self.shares: Mapping[str, Mapping[str, float]] = {}
        self._steps: deque[Counter[tuple[str, str | None, str]]] = deque(
            [Counter()], maxlen=MINUTE_STEPS + 1
        )

    def note(self, alias: str, model: str | None, ending: str, ttft: float | None) -> None:
        step = self._steps[-1]
        step[alias, model, "requests"] += 1
        step[alias, model, ending] += 1
        if ttft is not None:
            step[alias, model, "streams"] += 1
            step[alias, model, "ttft_ms"] += round(1000 * ttft)

    def end_step(self) -> None:
        self._steps.append(Counter())

    def summary(self) -> list[dict[str, Any]]:
        minute = sum(self._steps, Counter())
        return [
            {
                "alias": alias,
                "targets": [
                    {"model": model, "share": share}
                    | {figure: minute[alias, model, figure] for figure in _FIGURES}
                    for model, share in shares.items()
                ],
            }
            for alias, shares in self.shares.items()
        ]

"""Where the prefill of the last minutes went, by model and tenant."""

from typing import Any

from lbproxy.misses.advice import advise
from lbproxy.misses.causes import CAUSES
from lbproxy.observe.bills import Bill, Bills

MAX_ROWS = 20


async def prefill_summary(bills: Bills) -> dict[str, Any]:
    """The rows with the most avoidable prefill come first."""
    totals, rows, count = dict.fromkeys(CAUSES, 0), list[Bill](), 0
    async for bill in bills.last_minutes():
        if bill.uncached:
            count += 1
            for cause in CAUSES:
                totals[cause] += getattr(bill, cause)
            rows.append(bill)
            if len(rows) == 5 * MAX_ROWS:  # One sort of them all would stop the streams.
                rows = _worst(rows)
    rows = _worst(rows)
    return {"causes": totals, "rows": [*map(_describe, rows)], "more_rows": count - len(rows)}


def _worst(bills: list[Bill]) -> list[Bill]:
    return sorted(bills, key=lambda bill: (bill.new - bill.uncached, -bill.uncached))[:MAX_ROWS]


def _describe(bill: Bill) -> dict[str, Any]:
    advice = advise(bill)
    return {
        "model": bill.model,
        "tenant": bill.tenant,
        "prompt_tokens": bill.prompt,
        "causes": {cause: getattr(bill, cause) for cause in CAUSES},
        "predicted_tokens": bill.predicted,
        "advice": advice and advice._asdict(),
    }

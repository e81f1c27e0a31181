"""Why a trace's prompts missed the simulated caches, told by the proxy's own code."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lbproxy.misses.advice import advise
from lbproxy.misses.causes import CAUSES, Misses
from lbproxy.misses.totals import Prefill
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.reservation import Reservation
from lbproxy.vllm.outline import TINY_TOKENS

_MAX_FINDINGS = 3  # For each run.


class SimulatedMisses:
    """Each replica explains its own requests, and the sums are the fleet's."""

    def __init__(self) -> None:
        self._of_replica = defaultdict[object, Misses](lambda: Misses(lambda _: 1))
        self._of_tenant: defaultdict[str, Prefill] = defaultdict(Prefill)
        self._has_outlines = False

    def placed(self, replica: object, prompt: Prompt, reservation: Reservation) -> None:
        self._has_outlines |= prompt.outline is not None
        if prompt.blocks and prompt.tokens > TINY_TOKENS:
            self._of_replica[replica].placed(prompt, reservation)

    def finished(self, replica: object, prompt: Prompt, cached: int) -> None:
        prefill, misses = self._of_tenant[prompt.tenant], self._of_replica[replica]
        prefill.requests += 1
        prefill.prompt += prompt.tokens
        prefill.cached += cached
        if miss := misses.finished(prompt, prompt.tokens, cached, is_reported=True):
            prefill.add_miss(miss)

    def figures(self) -> dict[str, Any]:
        tenants = self._of_tenant
        advised = [(name, advice) for name in tenants if (advice := advise(tenants[name]))]
        advised.sort(key=lambda each: -each[1].tokens)
        return {
            "uncached_tokens": {c: sum(getattr(t, c) for t in tenants.values()) for c in CAUSES},
            "tells_changes": self._has_outlines,
            "findings": [
                f"Tenant {name}: " * (len(tenants) > 1) + f"{advice.finding} {advice.cure}"
                for name, advice in advised[:_MAX_FINDINGS]
            ],
        }


def prefill_notes(rows: Iterable[dict[str, Any]]) -> list[str]:
    """For under the table: where each run's prefill went."""
    explained = [row for row in rows if any(row.get("uncached_tokens", {}).values())]
    notes = ["Where prefill goes:"] * bool(explained)
    for row in explained:
        tokens = row["uncached_tokens"]
        shares = (f"{n / sum(tokens.values()):.0%} {cause}" for cause, n in tokens.items() if n)
        notes.append(f"  {row['label']}: {', '.join(shares)}")
        notes += (f"    {finding}" for finding in row["findings"])
    if explained and not explained[0]["tells_changes"]:
        notes.append("This trace has no outlines of its prompts, so changed text counts as new.")
    return notes

"""WEKA's agent traces: one JSON object for each session, with the block ids of every request."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Annotated

import msgspec

from lbproxy.tools.simulate.swarm import Session, Step
from lbproxy.tools.simulate.traces.rows import Count

_Seconds = Annotated[float, msgspec.Meta(gt=-1e12, lt=1e12)]


class _Request(msgspec.Struct):
    """One request of a session."""

    t: _Seconds = 0
    type: str = "s"
    prompt_tokens: Count | None = msgspec.field(name="in", default=None)
    out: Count = 1
    hash_ids: list[int | str] = []
    api_time: _Seconds | None = None
    think_time: _Seconds | None = None
    input_types: list[str] | None = None
    stop: str | None = None
    requests: "list[_Request] | None" = None
    """Those of a sub-agent, for which this entry stands."""


class WekaTrace(msgspec.Struct):
    """One recorded session."""

    requests: list[_Request]
    block_size: Annotated[int, msgspec.Meta(gt=0)] = 64
    tool_tokens: Count | None = None
    system_tokens: Count | None = None

    def session(self) -> Session:
        """Only sizes are kept: the ids of the published traces fill gigabytes."""
        requests, steps = list(_flatten(self.requests)), list[Step]()
        first_with: dict[int | str, int] = {}
        for number, request in enumerate(requests):
            if request.prompt_tokens is None:
                raise ValueError(f"request {number + 1} has no `in`")
            ids, base, blocks, pause = request.hash_ids, None, 0, 0.0
            if number:
                # An id stands for a block with all before it, so the known ones come first.
                known = bisect_left(ids, True, key=lambda each: each not in first_with)
                bases = (number - 1, first_with[ids[known - 1]] if known else 0)
                blocks, base = max((_common(ids, requests[n].hash_ids), n) for n in bases)
                pause = _pause(requests[number - 1], request)
            first_with.update(dict.fromkeys(ids[blocks:], number))
            kept = blocks * self.block_size
            if base is not None and blocks and blocks == len(requests[base].hash_ids):
                kept = steps[base].prompt_tokens  # Its last, partial block has no id.
            sizes = (kept, max(1, request.prompt_tokens), request.out)
            kinds = request.input_types or ()
            is_typed = "text" in kinds and "tool_result" not in kinds
            turn = (request.type != "n", is_typed, request.stop in ("tool_use", None))
            steps.append(Step(base, *sizes, pause, *turn))
        return Session((self.tool_tokens or 0) + (self.system_tokens or 0), steps)


def _flatten(requests: list[_Request]) -> Iterator[_Request]:
    for request in requests:
        if request.type == "subagent":
            yield from _flatten(request.requests or [])
        else:
            yield request


def _common(ids: list[int | str], others: list[int | str]) -> int:
    lengths = range(1, min(len(ids), len(others)) + 1)
    return bisect_left(lengths, True, key=lambda length: ids[:length] != others[:length])


def _pause(before: _Request, request: _Request) -> float:
    if request.think_time is not None:
        return max(0, request.think_time)
    return max(0, request.t - before.t - (before.api_time or 0))

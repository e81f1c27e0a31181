"""The work that a replica has open on one backend, as replicas tell it to each other."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]


class Load(NamedTuple):
    """Open requests, and the prompt tokens that they have yet to prefill."""

    requests: Count = 0
    tokens: Count = 0
    held_tokens: Count = 0
    """The part of `tokens` that backpressure still holds in the proxy."""


def total(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))

"""Chooses the model for an alias. It goes by a hash, so workers and replicas choose alike."""

import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

from lbproxy.vllm.prompt_hash import MAX_PARTS, describe, hash_text

_FIELDS = ("prompt_cache_key", "system", "instructions", "messages", "input", "prompt", "query")


class AliasNames:
    """Finds the alias that a model's name stands for."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = frozenset(names)
        patterns = (name for name in self._exact if name.endswith("*"))
        self._patterns = sorted(patterns, key=len, reverse=True)

    def find(self, model: str) -> str | None:
        """The alias of that name, or else the longest that ends in `*` and matches it."""
        if model in self._exact:
            return model
        return next((each for each in self._patterns if model.startswith(each[:-1])), None)


def pick(shares: Mapping[str, float], alias: str, conversation: int) -> str:
    """Weighted rendezvous hashing: a change of shares moves only the conversations that it must."""

    def score(model: str) -> float:
        draw = hash_text(f"{alias}\n{model}", conversation) >> 12
        return shares[model] / -math.log((draw + 0.5) / 2**52)

    return max(shares, key=score)


def conversation_of(fields: dict[str, Any], session: str | None) -> int:
    """Hash the session, or else what no later turn changes: all up to the first user turn.

    Placement's key would not do. It reads only the start of that turn, which is the same for all
    callers that fill in one template.
    """
    if session:
        return hash_text(session)
    opening = {name: fields.get(name) for name in _FIELDS}
    for name in ("messages", "input"):
        if isinstance(turns := opening[name], list):
            is_user = (isinstance(t, dict) and t.get("role") == "user" for t in turns[:MAX_PARTS])
            opening[name] = turns[: next((n for n, yes in enumerate(is_user, 1) if yes), None)]
    prompt = describe(opening, 0)
    if prompt.affinity is not None:
        return prompt.affinity
    return prompt.blocks[-1] if prompt.blocks else random.getrandbits(64)

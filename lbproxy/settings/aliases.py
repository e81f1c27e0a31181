"""The models file. docs/aliases.md describes the format."""

from collections import defaultdict
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from lbproxy.settings.tables import Document, Name

Shares = dict[str, float]
"""An alias's models, each with its share of conversations. They add up to 1."""


def _as_table(targets: Any) -> Any:
    if isinstance(targets, str):
        return {targets: 1}
    if not isinstance(targets, dict) or not targets:
        raise ValueError('expected "model" or { one = 95, other = 5 }')
    shares = {name: str(share).removesuffix("%") for name, share in targets.items()}
    if not all(share.replace(".", "", 1).strip().isdecimal() for share in shares.values()):
        # TOML reads llama-3.1 as the key 1 in a table llama-3.
        raise ValueError("a share is a number, 0 or more, and a name with a dot needs quotes")
    if not any(map(float, shares.values())):
        raise ValueError("no share is above 0")
    return shares


class _ModelsFile(Document, frozen=True):
    """The file as it is written, where a target may be another alias."""

    aliases: dict[Name, Annotated[dict[Name, float], BeforeValidator(_as_table)]] = Field(
        default={}
    )


def read_aliases(path: Any) -> dict[str, Shares]:
    """Return each alias with its real models. An alias that ends in `*` keeps that name."""
    written = _ModelsFile.read(path).aliases

    @cache
    def resolve(alias: str) -> Shares:
        """A target may be another alias. An alias's own name stands for the model."""
        total, shares = sum(written[alias].values()), defaultdict[str, float](float)
        for target, share in written[alias].items():
            is_alias = target != alias and target in written
            if target.endswith("*") and not is_alias:
                raise ValueError(f"aliases.{alias}: a target cannot end in *")
            for model, part in (resolve(target) if is_alias else {target: 1}).items():
                shares[model] += part * share / total
        return dict(shares)

    try:
        return {alias: resolve(alias) for alias in written}
    except RecursionError:
        raise ValueError("some aliases lead to each other in a circle") from None

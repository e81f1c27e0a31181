"""Makes the list of models that a tenant gets from `/v1/models`."""

from lbproxy.settings import Settings
from lbproxy.vllm.pages import Cards


def cards_for(tenant: str, cards: Cards, settings: Settings) -> Cards:
    """An alias gets the card of its main target, with the shortest context of them all."""
    shown = dict(cards)
    for alias, shares in (settings.models_file or {}).items():
        if alias.endswith("*"):
            continue  # It is no name that a caller could pick from a list.
        shown.pop(alias, None)
        used = [
            cards[m] for m in sorted(shares, key=shares.__getitem__) if shares[m] and m in cards
        ]
        if used:
            lengths = [n for card in used if isinstance(n := card.get("max_model_len"), int)]
            shown[alias] = used[-1] | {"id": alias}
            shown[alias] |= {"max_model_len": min(lengths)} if lengths else {}
    allowed = settings.tenant(tenant).models
    return shown if allowed is None else {name: shown[name] for name in allowed if name in shown}

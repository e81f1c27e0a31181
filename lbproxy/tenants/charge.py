"""Estimates the tokens that a request will take, over all of its sequences."""

from typing import Any

import msgspec

from lbproxy.tenants.input_tokens import count_prompts, input_tokens
from lbproxy.vllm.values import clean_name

ASSUMED_OUTPUT_TOKENS = 256
MAX_OUTPUT_TOKENS = 4096  # Agents ask for 32,000 and use hundreds. The rest is settled at the end.
_MAX_SEQUENCES = 1 << 20

_CHAT_LIMITS = ("max_completion_tokens", "max_tokens")
_OUTPUT_LIMITS = {
    "/v1/chat/completions": _CHAT_LIMITS,
    "/v1/chat/completions/batch": _CHAT_LIMITS,
    "/v1/completions": ("max_tokens",),
    "/v1/messages": ("max_tokens",),
    "/v1/responses": ("max_output_tokens",),
    "/inference/v1/generate": ("max_tokens",),
    "/v1/audio/transcriptions": ("max_completion_tokens",),
    "/v1/audio/translations": ("max_completion_tokens",),
}
"""The routes that generate, each with the fields in which vLLM looks for its limit, in order."""
GENERATING_ROUTES = _OUTPUT_LIMITS.keys()


class Charge(msgspec.Struct, gc=False, array_like=True):
    """What a request is expected to take. Its tenant pays that on entry, and settles at the end."""

    tenant: str
    input: int = 0
    output: int = 0
    """Of all its sequences together."""
    sequences: int = 0
    """The answers that it generates. Pooling and tokenizing have none."""
    max_output: int | None = None
    """The caller's limit for one sequence."""
    background_id: str | None = None
    """The id of a response that the backend goes on with after the connection has closed."""
    hides_output: bool = False
    """It asks that its stream leave out or delay tokens, so the text sent may be far too little."""
    follows: str | None = None
    """The stored response whose tokens come before its input."""

    @property
    def tokens(self) -> int:
        return self.input + self.output


def estimate(tenant: str, route: str, fields: dict[str, Any], body_bytes: int) -> Charge:
    """The charge for a request that gives the engine work. `route` is its label."""
    prompts = count_prompts(fields)
    charge = Charge(tenant, max(1, input_tokens(fields, prompts, body_bytes)))
    if route == "/v1/responses":
        charge.follows = _id(fields.get("previous_response_id"))
        if fields.get("background") is True:
            charge.background_id = _id(fields.get("request_id"))
    options = fields.get("sampling_params") if route == "/inference/v1/generate" else fields
    options = options if isinstance(options, dict) else {}
    # On a route that we do not know, only a limit shows that it generates.
    limits = (_number(options.get(name)) for name in _OUTPUT_LIMITS.get(route, _CHAT_LIMITS))
    limit = next(filter(None, limits), None)
    if route in _OUTPUT_LIMITS or (limit and route != "/v2/embed"):
        each = max(1, _number(options.get("n")), _number(options.get("best_of")))
        assumed = limit or max(ASSUMED_OUTPUT_TOKENS, _number(options.get("min_tokens")))
        charge.sequences, charge.max_output = min(prompts * each, _MAX_SEQUENCES), limit
        charge.hides_output = (
            fields.get("include_reasoning", True) is not True
            or _number(options.get("stream_interval")) > 1
        )
        charge.output = charge.sequences * min(assumed, MAX_OUTPUT_TOKENS)
    return charge


def _id(value: object) -> str | None:
    return clean_name(value) if isinstance(value, str) else None


def _number(value: Any) -> int:
    """vLLM also takes "8" and 8.0 for 8."""
    if value is None:
        return 0
    try:
        return max(0, min(int(float(value)), 2**31))
    except (TypeError, ValueError, OverflowError):
        return 0

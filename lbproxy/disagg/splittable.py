"""Whether a request can be split, and whether it asks for a KV transfer of its own."""

from typing import Any

from lbproxy.vllm.api import Api
from lbproxy.vllm.decode import PartialFields

TRANSFER_FIELD = "kv_transfer_params"
_CARRIERS = frozenset((TRANSFER_FIELD, "vllm_xargs", "sampling_params"))
_UNSPLITTABLE = (
    *("use_beam_search", "prompt_embeds"),  # Several prompts would share one handle.
    *("previous_response_id", "background"),  # The prefill backend has no stored state.
    "echo",  # The decoder computes the prompt's logprobs, and so the whole prompt.
    "truncate_prompt_tokens",  # The cut may depend on the output limit, in which the legs differ.
)


def can_split(api: Api, fields: dict[str, Any]) -> bool:
    """Whether both legs would render one and the same prompt, once."""
    if (
        not api.generates
        or isinstance(fields, PartialFields)
        or any(map(fields.get, _UNSPLITTABLE))
    ):
        return False
    if fields.get("n") not in (None, 1) or fields.get("best_of") not in (None, 1):
        return False
    if fields.get("prompt_logprobs") is not None or fields.get("truncation") == "auto":
        return False
    return api.has_one_prompt(fields)


def names_transfer(
    content_type: str, body: bytes | bytearray, fields: dict[str, Any] | None
) -> bool:
    """Whether the body may have transfer params of the caller's own, wherever vLLM takes them."""
    if fields is None:
        return bool(body) and ("json" in content_type.lower() or b"vllm_xargs" in body)
    if _CARRIERS.isdisjoint(fields):
        return False
    sampling = fields.get("sampling_params")
    extras = (fields.get("vllm_xargs"), isinstance(sampling, dict) and sampling.get("extra_args"))
    nested = any(isinstance(each, dict) and TRANSFER_FIELD in each for each in extras)
    return nested or fields.get(TRANSFER_FIELD) is not None

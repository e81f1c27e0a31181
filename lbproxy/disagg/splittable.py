"""What a body says about the split: whether it can be split, and whether it meddles."""

from typing import Any

from lbproxy.proxy.routes import Api
from lbproxy.vllm.decode import Outline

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
    if api is Api.OTHER or isinstance(fields, Outline) or any(map(fields.get, _UNSPLITTABLE)):
        return False
    if any(fields.get(name) not in (None, 1) for name in ("n", "best_of")):
        return False
    if fields.get("prompt_logprobs") is not None or fields.get("truncation") == "auto":
        return False
    prompt, tools = fields.get("prompt"), fields.get("tools")
    if api is Api.COMPLETIONS and isinstance(prompt, list) and len(prompt) > 1:
        return type(prompt[0]) is int
    if api is Api.RESPONSES and isinstance(tools, list):
        # After running a tool of its own, vLLM generates again with the same handle.
        return all(isinstance(tool, dict) and tool.get("type") == "function" for tool in tools)
    return True


def names_transfer(fields: dict[str, Any]) -> bool:
    """Whether the body has a handle of the caller's own, in any place from which vLLM takes one."""
    if _CARRIERS.isdisjoint(fields):
        return False
    sampling = fields.get("sampling_params")
    extras = (fields.get("vllm_xargs"), isinstance(sampling, dict) and sampling.get("extra_args"))
    nested = any(isinstance(each, dict) and TRANSFER_FIELD in each for each in extras)
    return nested or fields.get(TRANSFER_FIELD) is not None

"""A test backend's behaviour that has a prefix cache."""

from lbproxy.tools.simulate.cache import PrefixCache
from lbproxy.vllm.prompt_hash import describe

PER_ESTIMATE = 1.3  # Real tokens are not our estimates.


class Caching:
    """Answers as vLLM does with `--enable-prompt-tokens-details`, or without."""

    def __init__(self, tokens=10**6, details=True, render=lambda body: body):
        self.cache, self._details, self._render = PrefixCache(tokens), details, render
        self.queried = self.found = 0

    def __call__(self, request):
        prompt = describe(self._render(request.json), 0)
        cached = int(self.cache.pin(prompt, 0) * PER_ESTIMATE) // 16 * 16
        self.cache.unpin(prompt, 0)
        usage = {"prompt_tokens": int(prompt.tokens * PER_ESTIMATE), "completion_tokens": 1}
        usage["prompt_tokens_details"] = {"cached_tokens": cached} if self._details else None
        self.queried, self.found = self.queried + usage["prompt_tokens"], self.found + cached
        request.backend.metrics = (
            f"vllm:prefix_cache_queries_total {self.queried}\n"
            f"vllm:prefix_cache_hits_total {self.found}\n"
        )
        request.reply(body={"usage": usage})

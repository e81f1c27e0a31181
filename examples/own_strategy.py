"""A strategy of your own: the backend with the fewest prompt tokens to get through.

From the folder that holds `examples`:

    lbproxy simulate --workload agents --strategy adaptive examples.own_strategy:SoonestToken
    lbproxy serve --strategy examples.own_strategy:SoonestToken --backends ...
"""

from lbproxy import Backend, Candidates, Choice, Prompt


class SoonestToken:
    def choose(self, prompt: Prompt, candidates: Candidates) -> Choice:
        def tokens_until_answer(backend: Backend) -> tuple[int, int]:
            uncached = prompt.tokens - candidates.cached_tokens(backend)
            return backend.backlog + uncached, backend.load

        # The ring yields only backends within the load bound, and always at least one.
        best = min(candidates.on_ring(prompt.prefix_key or 0), key=tokens_until_answer)
        return Choice(best, "cache" if candidates.cached_tokens(best) else "backlog")

"""A queue order of your own: streamed calls, which someone is watching, go before the rest.

From the folder that holds `examples`:

    lbproxy serve --queue-order examples.own_order:StreamsFirst --max-backend-inflight 64 ...
"""

from lbproxy import Place, Prompt

HEAD_START_SECONDS = 10


class StreamsFirst:
    def place(self, prompt: Prompt, uncached_tokens: int, now: float) -> Place:
        # A head start, not a better priority, so that the other calls cannot starve.
        rank = now - HEAD_START_SECONDS if prompt.stream else now
        return Place(prompt.priority, prompt.tenant, rank)

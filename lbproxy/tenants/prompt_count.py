"""Has a backend count the prompt of an answer that ended before it reported usage.

A chat stream has its usage last. Four bytes to a token would miss the chat template, and would
be far off for numbers and for many languages.
"""

import asyncio
import re

from lbproxy.tenants.input_tokens import text_of_input
from lbproxy.upstream.endpoint import Endpoint
from lbproxy.upstream.pool import Pool
from lbproxy.vllm.decode import PartialFields, decode_object
from lbproxy.vllm.sse import encode_json

_SECONDS = 1.0  # The request's record waits for it.
_MAX_AT_ONCE = 8  # Thousands of callers may leave together.
_MAX_CHARS = 4_000_000  # A million tokens.
_COUNT = re.compile(rb'"count": ?(\d{1,9})')


class PromptCounter:
    """Asks backends' `/tokenize`, a few requests at a time."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._turns = pool, asyncio.Semaphore(_MAX_AT_ONCE)

    async def correction(
        self, body: bytes | bytearray, is_chat: bool, endpoint: Endpoint, credentials: bytes
    ) -> int:
        """What to add to the estimate of the body's input. It is 0 if the backend cannot tell."""
        try:
            async with asyncio.timeout(_SECONDS), self._turns:
                return await self._ask(body, is_chat, endpoint, credentials)
        except OSError:
            return 0

    async def _ask(
        self, body: bytes | bytearray, is_chat: bool, endpoint: Endpoint, credentials: bytes
    ) -> int:
        fields = await decode_object(body)
        if fields is None or isinstance(fields, PartialFields):
            return 0
        if (text := text_of_input(fields)) is None or len(text.text) > _MAX_CHARS:
            return 0
        question, estimate = {"model": fields.get("model")}, text.tokens
        if is_chat or "messages" in fields:
            # Many templates add a system text of their own, unless they are given one.
            messages = [{"role": "system", "content": ""}] * text.has_system
            question["messages"] = [*messages, {"role": "user", "content": text.text}]
            estimate += text.first_messages_tokens
        else:
            question["prompt"] = text.text
        page = await self._pool.fetch(
            endpoint, "/tokenize", credentials, _SECONDS, encode_json(question)
        )
        count = _COUNT.search(page.body) if page.status == 200 else None
        return int(count[1]) - estimate if count else 0

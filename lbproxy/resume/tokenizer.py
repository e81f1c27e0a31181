"""A backend's tokenizer, through its `/tokenize` and `/detokenize`."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.upstream.endpoint import Endpoint
from lbproxy.upstream.pool import Pool

TIMEOUT = 5.0
_CREDENTIALS = re.compile(rb"(?m)^(?:authorization|x-api-key): .*\n")


class Tokenizer:
    """Each method returns None if the backend refuses, and raises OSError if it does not answer."""

    def __init__(self, pool: Pool, endpoint: Endpoint, call: UpstreamRequest) -> None:
        self._pool, self._endpoint, self._model = pool, endpoint, call.needs.prompt.model
        self._lines = b"".join(_CREDENTIALS.findall(call.lines))

    async def encode(self, text: str) -> list[int] | None:
        return await self.render({"prompt": text, "add_special_tokens": False})

    async def render(self, prompt: dict[str, Any]) -> list[int] | None:
        ids = await self._ask("/tokenize", prompt, "tokens")
        return ids if isinstance(ids, list) else None

    async def decode(self, ids: Sequence[int]) -> str | None:
        text = await self._ask("/detokenize", {"tokens": list(ids)}, "prompt")
        return text if isinstance(text, str) else None

    async def _ask(self, path: str, question: dict[str, Any], field: str) -> object:
        body = json.dumps({"model": self._model, **question}).encode()
        page = await self._pool.fetch(self._endpoint, path, self._lines, TIMEOUT, body)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return json.loads(page.body)[field]
        return None

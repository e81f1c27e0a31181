"""The questions that resuming puts to a backend, beside the continuation itself."""

import asyncio
import json
from collections.abc import Sequence

from msgspec.structs import replace

from lbproxy.dispatch.contract import Lease
from lbproxy.dispatch.outcomes import Blame, Outcome
from lbproxy.proxy.attempts import AttemptFailed
from lbproxy.proxy.backends import Backends
from lbproxy.proxy.upstream_request import UpstreamRequest
from lbproxy.vllm.apis import OTHER
from lbproxy.vllm.sse import Json, encode_json

TOKENIZER_SECONDS = 5.0
_MAX_RUNS = 24  # Enough to mend two places in a long answer, in under 50 calls.
_CONTEXT_TOKENS = 8  # Enough to hold any character whole.
_ANOTHER_MAY_SERVE = (Outcome.WRONG_MODEL, Outcome.DENIED, Outcome.TOO_LONG)


class Unproven(Exception):
    """A continuation might not be the rest of this answer. The message says why."""


class LeasedBackend:
    """Asks one backend on behalf of a cut request.

    Each method raises `Unproven` if the backend refuses, and `AttemptFailed` if it is broken.
    """

    def __init__(self, backends: Backends, lease: Lease, request: UpstreamRequest) -> None:
        self._backends, self._lease, self._request = backends, lease, request

    async def encode(self, text: str) -> list[int]:
        answer = await self._ask_tokenizer("/tokenize", prompt=text, add_special_tokens=False)
        return token_ids(answer.get("tokens"))

    async def encode_as_written(self, pieces: list[str]) -> list[int]:
        """Tokenize a text that came in these pieces, nearly all of them one token each.

        A tokenizer may divide the whole otherwise than the model did, which would change the rest
        and the count. So a run of pieces that gives another count is tried again in halves.
        """
        runs, done = [pieces], list[list[int]]()
        while runs:  # From the end, which matters most.
            ids = await self.encode("".join(run := runs.pop()))
            if len(run) in (1, len(ids)) or len(runs) + len(done) >= _MAX_RUNS:
                done.append(ids)
            else:
                runs += run[: len(run) // 2], run[len(run) // 2 :]
        return [each for ids in reversed(done) for each in ids]

    async def decode(self, ids: Sequence[int], after: Sequence[int]) -> str:
        """The text that `ids` add. Some tokenizers drop a leading space unless text precedes it."""
        context = [*after[-_CONTEXT_TOKENS:]]
        before = (await self._ask_tokenizer("/detokenize", tokens=context)).get("prompt")
        both = (await self._ask_tokenizer("/detokenize", tokens=[*context, *ids])).get("prompt")
        if not (isinstance(before, str) and isinstance(both, str) and both.startswith(before)):
            raise Unproven("the backend cannot turn token ids into text")
        return both[len(before) :]

    async def post(self, path: str, body: Json) -> Json:
        status, answer = await self._send(b"POST", path, encode_json(body))
        try:
            if status == 200 and isinstance(decoded := json.loads(answer), dict):
                return decoded
        except ValueError:
            pass
        raise Unproven(f"{path} answered {status}, and not as vLLM does")

    async def status_of(self, path: str) -> int:
        return (await self._send(b"GET", path, b""))[0]

    async def _ask_tokenizer(self, path: str, **question: object) -> Json:
        try:
            async with asyncio.timeout(TOKENIZER_SECONDS):
                return await self.post(
                    path, {"model": self._request.needs.prompt.model, **question}
                )
        except TimeoutError:
            raise AttemptFailed(Outcome.STALLED) from None

    async def _send(self, method: bytes, path: str, data: bytes) -> tuple[int, bytes]:
        cut = self._request
        needs = replace(cut.needs, prompt=replace(cut.needs.prompt, stream=False))
        with cut.body.sibling() as body:
            body.replace(data)
            route = cut.route._replace(api=OTHER)
            request = replace(cut.for_proxy(body, needs), route=route, method=method)
            with self._backends.response(
                self._lease, replace(request, target=path.encode())
            ) as sent:
                await sent.start(self._backends.credentials)
                answer = await sent.read()
        outcome, self._lease.outcome = self._lease.outcome, Outcome.PASSED
        self._lease.calls_tool = None
        is_refusal = outcome.blame is Blame.CALLER and outcome not in _ANOTHER_MAY_SERVE
        if outcome.is_failure and not is_refusal:
            raise AttemptFailed(outcome)
        return sent.status, answer


def token_ids(value: object) -> list[int]:
    if isinstance(value, list) and all(type(each) is int for each in value):
        return value
    raise Unproven("the backend reports no token ids")

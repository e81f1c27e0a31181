"""For `lbproxy check`: splits a short prompt through each backend of a fleet with roles."""

import asyncio
import uuid
from collections.abc import Collection, Mapping
from itertools import cycle, islice
from typing import NamedTuple

import msgspec

from lbproxy.disagg.transfer import params_in, prefill_body, with_params
from lbproxy.fleet.sources.addresses import PREFILL, Target
from lbproxy.upstream.pool import Pool
from lbproxy.vllm.chat import Completions
from lbproxy.vllm.errors import error_message
from lbproxy.vllm.pages import EngineStats, parse_metrics

TIMEOUT = 30.0  # The first transfer between two servers begins with a handshake.
_METRICS_TRIES, _METRICS_PAUSE = 10, 0.2
_AT_ONCE = 16
_CONNECTOR = "It needs --kv-transfer-config with NixlConnector."
_SIDE_CHANNEL = "Can it reach the prefill server's VLLM_NIXL_SIDE_CHANNEL_HOST and port?"


class Proof(NamedTuple):
    """The result for one pair of servers, and its line of output."""

    worked: bool
    text: str


class _Fault(Exception):
    """Why a transfer failed, in words for the operator."""


async def prove_transfers(
    models: Mapping[Target, Collection[str]], pool: Pool, key: bytes
) -> list[Proof]:
    """`models` has the usable backends. Each takes part at least once, not with every other."""
    limit, proofs = asyncio.Semaphore(_AT_ONCE), []
    turns = {target: asyncio.Lock() for target in models}  # Its counters do not tell sources apart.
    pairs: dict[tuple[Target, Target], str | None] = {}
    prefillers = [target for target in models if target.options.role == PREFILL]
    for model in dict.fromkeys(next(iter(models[target]), None) for target in prefillers):
        serving = [t for t in models if model is None or model in models[t]]
        sources = [target for target in serving if target in prefillers]
        decoders = [target for target in serving if target not in prefillers]
        both = zip(cycle(sources), cycle(decoders), strict=False)
        pairs |= dict.fromkeys(islice(both, max(len(sources), len(decoders))), model)
        if not decoders:
            proofs.append(Proof(False, f"{sources[0]}: no usable decoder serves its model."))

    async def prove(source: Target, decoder: Target, model: str | None) -> Proof:
        try:
            async with turns[decoder], limit:
                pulled = await _transfer(source, decoder, model, pool, key)
        except _Fault as fault:
            return Proof(False, f"{source} to {decoder}: {fault}")
        return Proof(True, f"{source} to {decoder}: {pulled:,.0f} bytes were transferred.")

    return [*proofs, *await asyncio.gather(*(prove(*pair, model) for pair, model in pairs.items()))]


async def _transfer(
    source: Target, decoder: Target, model: str | None, pool: Pool, key: bytes
) -> float:
    async def post(target: Target, name: str, body: bytes, hint: str = "") -> bytes:
        try:
            page = await pool.fetch(
                target.endpoint, Completions.path, key, TIMEOUT, body, once=True
            )
        except OSError as error:
            raise _Fault(
                f"the {name} does not answer: {str(error) or 'timed out'}.{hint}"
            ) from None
        if page.status != 200:
            detail = (error_message(page.body) or "no reason given")[:200]
            raise _Fault(
                f"the {name} answers {page.status}: {detail!r}.{hint * (page.status >= 500)}"
            )
        return page.body

    async def stats() -> EngineStats:
        try:
            return parse_metrics(
                (await pool.fetch(decoder.endpoint, "/metrics", key, TIMEOUT)).body
            )
        except OSError:
            return EngineStats()

    # No cache may have it, or there would be nothing to pull.
    fields = {"prompt": f"{uuid.uuid4()} " * 4, "max_tokens": 2}
    fields |= {"model": model} if model else {}
    body, before = msgspec.json.encode(fields), await stats()
    if before.pulled_bytes is None:
        raise _Fault(f"the decoder's metrics lack vllm:nixl_bytes_transferred. {_CONNECTOR}")
    reply = await post(source, "prefill server", prefill_body(body, Completions()))
    if (handle := params_in(reply)) is None:
        raise _Fault(f"the prefill server returns no handle. {_CONNECTOR}")
    await post(decoder, "decoder", with_params(body, handle), f" {_SIDE_CHANNEL}")
    for _ in range(_METRICS_TRIES):
        after = await stats()
        if (after.failed_transfers or 0) > (before.failed_transfers or 0):
            break
        if (pulled := (after.pulled_bytes or 0) - before.pulled_bytes) > 0:
            return pulled
        await asyncio.sleep(_METRICS_PAUSE)
    raise _Fault(f"the decoder answers, but has computed the prompt itself. {_SIDE_CHANNEL}")

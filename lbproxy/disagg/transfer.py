"""NIXL's protocol: the prefill request, the `kv_transfer_params` in its answer, and their one use.

Those name blocks on the prefill backend, and vLLM does not check them. Sent again or late, they
make the decoder read whatever those blocks contain by then, which is somebody else's prompt. So
they are kept in one place, a `Transfer`, and whoever sends them takes them out of there first.
"""

from typing import Any

import msgspec

from lbproxy.disagg.splittable import TRANSFER_FIELD
from lbproxy.dispatch.contract import MAX_TRANSFER_AGE, KvTransferParams
from lbproxy.vllm.api import Api
from lbproxy.vllm.edit import with_fields

_LEFT_OUT = ("stream_options", "max_completion_tokens", "min_tokens")


class _PrefillAnswer(msgspec.Struct):
    """The one field of a prefill's answer that matters."""

    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


class _Required(msgspec.Struct):
    """Params that ask for a transfer and lack one of these kill the decoder, or hang."""

    do_remote_prefill: bool
    remote_block_ids: list[Any]
    remote_engine_id: str
    remote_host: str
    remote_port: int
    transfer_mode: str = "pull"


class Transfer:
    """One request's KV transfer, from a prefill backend to a decoder."""

    def __init__(self) -> None:
        self.params: KvTransferParams | None = None
        """None until a prefill has given them, and again once they have been sent."""
        self.source = ""
        self.was_sent = False
        self.uncached = 0
        """The prompt tokens that the prefill backend lacked, whose hits the decoder reports."""

    def add_to(self, body: bytes | bytearray, now: float) -> bytes | bytearray:
        """The body to send at once: with the params the first time, and without them ever after."""
        params = self.params
        self.was_sent = params is not None and now - params.made_at <= MAX_TRANSFER_AGE
        if params is None or not self.was_sent:
            return body
        self.params = None
        return with_params(body, params.params)


def with_params(body: bytes | bytearray, params: bytes) -> bytes:
    return with_fields(body, {TRANSFER_FIELD: msgspec.Raw(params)})


def prefill_body(body: bytes | bytearray, api: Api) -> bytes:
    """Raises ValueError if the body cannot be edited."""
    asks = {TRANSFER_FIELD: {"do_remote_decode": True, "do_remote_prefill": False}}
    return with_fields(body, {"stream": False, **api.prefill_only, **asks}, _LEFT_OUT)


def params_in(answer: bytes) -> bytes | None:
    try:
        params = msgspec.json.decode(answer, type=_PrefillAnswer).kv_transfer_params
        known = msgspec.json.decode(params, type=_Required)
    except (ValueError, RecursionError):
        return None
    is_sound = known.do_remote_prefill and known.remote_block_ids and known.transfer_mode == "pull"
    return bytes(params) if is_sound else None

"""NIXL's protocol: the prefill leg's body, the handle in its reply, and the one way to send that.

A handle names blocks on a prefill backend. vLLM does not check it: sent again or late, it makes
the decoder read whatever those blocks hold by then, which is somebody else's prompt. So a handle
has one place, its request's `RequestRecord`, and whoever sends it takes it out of there first.
"""

from typing import Any, NamedTuple

import msgspec

from lbproxy.disagg.splittable import TRANSFER_FIELD
from lbproxy.dispatch.contract import MAX_HANDLE_AGE, RequestRecord
from lbproxy.proxy.routes import Api
from lbproxy.vllm.edit import with_fields

_ONE_TOKEN = {"max_tokens": 1}
_LIMITS: dict[Api, dict[str, Any]] = {Api.RESPONSES: {"max_output_tokens": 1, "store": False}}
_LEFT_OUT = ("stream_options", "max_completion_tokens", "min_tokens")


class _Reply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw(b"null")


class _Terms(msgspec.Struct):
    """A handle that asks for a transfer and lacks one of these kills the decoder, or hangs."""

    do_remote_prefill: bool
    remote_block_ids: list[Any]
    remote_engine_id: str
    remote_host: str
    remote_port: int
    transfer_mode: str = "pull"


class Transfer(NamedTuple):
    """Stands in a `UpstreamRequest` for the handle, of which it holds no copy."""

    record: RequestRecord
    source: str

    def spend(self, body: bytes | bytearray, now: float) -> bytes | bytearray:
        """The body to send at once: with the handle the first time, and without it ever after."""
        record, handle = self.record, self.record.handle
        if handle is None or now - handle.made_at > MAX_HANDLE_AGE:
            return body
        record.handle, record.prefill_backend = None, self.source
        return with_handle(body, handle.params)


def prefill_body(body: bytes | bytearray, api: Api) -> bytes:
    """Raises ValueError if the body cannot be edited."""
    asks = {TRANSFER_FIELD: {"do_remote_decode": True, "do_remote_prefill": False}}
    return with_fields(body, {"stream": False, **_LIMITS.get(api, _ONE_TOKEN), **asks}, _LEFT_OUT)


def handle_in(reply: bytes) -> bytes | None:
    try:
        params = msgspec.json.decode(reply, type=_Reply).kv_transfer_params
        terms = msgspec.json.decode(params, type=_Terms)
    except (ValueError, RecursionError):
        return None
    is_sound = terms.do_remote_prefill and terms.remote_block_ids and terms.transfer_mode == "pull"
    return bytes(params) if is_sound else None


def with_handle(body: bytes | bytearray, params: bytes) -> bytes:
    return with_fields(body, {TRANSFER_FIELD: msgspec.Raw(params)})

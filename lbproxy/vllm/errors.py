"""What a backend's error means for the attempt, by its status or its error event."""

import re
from typing import Any

import msgspec

from lbproxy.dispatch.outcomes import Outcome

_BY_STATUS = (
    dict.fromkeys(range(400, 500), Outcome.REFUSED)
    | {404: Outcome.NOT_FOUND}
    | dict.fromkeys((401, 403), Outcome.DENIED)
    | dict.fromkeys((429, 503), Outcome.BUSY)
    | dict.fromkeys((500, 502, 504), Outcome.ERROR)
)
_BY_TYPE = {  # Anthropic's errors have no code.
    "overloaded_error": Outcome.BUSY,
    "rate_limit_error": Outcome.BUSY,
    "invalid_request_error": Outcome.REFUSED,
}
_TOO_LONG = re.compile(rb"maximum context length|max_model_len|maximum model length")


class _ErrorBody(msgspec.Struct):
    """An error, which most routes nest and the Responses API does not."""

    error: Any = None
    message: Any = None


def outcome_of_status(status: int, body: bytes) -> Outcome:
    """For a status of 300 or above."""
    if status == 404 and b"model" in body.lower():
        return Outcome.WRONG_MODEL
    if status == 400 and _TOO_LONG.search(body):
        return Outcome.TOO_LONG
    return _BY_STATUS.get(status, Outcome.PASSED)


def outcome_of_error_event(error: object) -> Outcome:
    """A caller's mistake can arrive this way too, inside a 200."""
    fields = error if isinstance(error, dict) else {}
    if isinstance(code := fields.get("code"), int):
        return _BY_STATUS.get(code, Outcome.UNCLEAR)
    return _BY_TYPE.get(str(fields.get("type")), Outcome.UNCLEAR)


def error_message(body: bytes) -> str | None:
    try:
        decoded = msgspec.json.decode(body, type=_ErrorBody)
    except (ValueError, RecursionError):
        return None
    error = decoded.error or decoded.message
    message = error.get("message") if isinstance(error, dict) else error
    return message if isinstance(message, str) else None

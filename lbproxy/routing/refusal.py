"""Why the proxy answers a request itself."""


class Refusal(Exception):
    """An error for the client. The message names no internal address."""

    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.headers = headers or {}
        self.status, self.code, self.message = status, code, message


def no_backend() -> Refusal:
    return Refusal(503, "no_backend", "No backend is available for this request. Try again soon.")


def queue_full() -> Refusal:
    return Refusal(429, "queue_full", "Too many requests are waiting. Try again soon.")


def queue_timeout() -> Refusal:
    return Refusal(503, "queue_timeout", "The request waited too long for a free backend.")

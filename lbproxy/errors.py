"""Why the proxy answers a request itself."""


class ProxyError(Exception):
    """An error for the client. The message names no internal address."""

    def __init__(
        self, status: int, code: str, message: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.headers = headers or {}
        self.status, self.code, self.message = status, code, message


def no_backend() -> ProxyError:
    return ProxyError(
        503, "no_backend", "No backend is available for this request. Try again soon."
    )


def queue_full() -> ProxyError:
    return ProxyError(429, "queue_full", "Too many requests are waiting. Try again soon.")


def queue_timeout() -> ProxyError:
    return ProxyError(503, "queue_timeout", "The request waited too long for a free backend.")

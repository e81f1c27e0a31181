"""The latest things that happened, for the dashboard: the log's lines, and clients' errors."""

import logging
from dataclasses import dataclass
from time import time

MAX_EVENTS = 50
_MAX_CHARS = 1000
_LOGGER = logging.getLogger("lbproxy")


@dataclass(slots=True)
class Event:
    """One message, with when it last came and how often."""

    time: float
    level: str
    message: str
    count: int


class Events(logging.Handler):
    """Collects log messages. A repeat is only counted, so a flood cannot push the rest out."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._events: dict[str, Event] = {}

    def start(self) -> None:
        _LOGGER.addHandler(self)

    def close(self) -> None:
        _LOGGER.removeHandler(self)
        super().close()

    def emit(self, record: logging.LogRecord) -> None:
        self.add(record.levelname.lower(), record.getMessage())

    def add(self, level: str, message: str) -> None:
        message = message[:_MAX_CHARS].encode(errors="replace").decode()
        earlier = self._events.pop(message, None)
        self._events[message] = Event(time(), level, message, earlier.count + 1 if earlier else 1)
        if len(self._events) > MAX_EVENTS:
            del self._events[next(iter(self._events))]

    def latest(self) -> list[Event]:
        return list(self._events.values())[::-1]

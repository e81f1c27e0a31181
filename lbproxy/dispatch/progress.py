"""What is known of requests before they end. A record comes minutes later, if a stream is long."""

from collections import Counter
from dataclasses import dataclass, field

from lbproxy.dispatch.outcomes import Outcome


@dataclass(slots=True)
class Progress:
    """Counts since its reader last emptied it. Backends go by their names."""

    requests: int = 0
    """Clients' requests, each once, however many attempts it takes."""
    first_tokens: dict[str, tuple[int, float]] = field(default_factory=dict)
    """The streams that began, and the seconds that they took to."""
    failures: Counter[tuple[str, Outcome]] = field(default_factory=Counter)

    def first_token(self, backend: str, seconds: float) -> None:
        streams, total = self.first_tokens.get(backend, (0, 0.0))
        self.first_tokens[backend] = streams + 1, total + seconds

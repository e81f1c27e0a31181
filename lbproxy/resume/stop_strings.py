"""Looks for stop strings in a continuation's text, in vLLM's place.

vLLM searches only what it has itself generated, so it would miss one that lies across the cut.
"""

from collections.abc import Sequence


class StopStrings:
    """Like vLLM, it keeps back as much text as could be the start of the longest stop string."""

    def __init__(self, stops: Sequence[str], sent: str, includes_stop: bool) -> None:
        """`sent` is the text that the client has."""
        self.found: str | None = None
        self._stops, self._includes_stop = stops, includes_stop
        self._overlap = max(map(len, stops), default=1) - 1
        self._window = sent[max(0, len(sent) - self._overlap) :]
        self._sent = len(self._window)  # How much of the window the client has.

    def feed(self, text: str, is_last: bool) -> str:
        """Return the text that may be sent now. If a stop is `found`, the answer ends with it."""
        window, sent = self._window + text, self._sent
        ends = [(window.find(stop) + len(stop), stop) for stop in self._stops if stop in window]
        if ends:
            end, self.found = min(ends, key=lambda each: each[0])
            return window[sent : end if self._includes_stop else end - len(self.found)]
        kept = max(0, len(window) - self._overlap)
        # A stop that is part of the output needs no keeping back.
        end = len(window) if is_last or self._includes_stop else max(sent, kept)
        self._window, self._sent = window[kept:], end - kept
        return window[sent:end]

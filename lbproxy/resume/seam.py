"""Joins a continuation's text to the text before the cut."""

from collections.abc import Sequence


class Seam:
    """`repeated` is text that the client has, and that the model may write again.

    The rest is for stop strings. vLLM withholds an answer's last characters in case one begins
    there, and it searches only what it has itself generated. So we send the `withheld` text, and
    find a stop that lies across the joint. `sent` is the text before that.
    """

    def __init__(
        self,
        repeated: str = "",
        *,
        sent: str = "",
        withheld: str = "",
        stops: Sequence[str] = (),
        shows_stop: bool = False,
    ) -> None:
        self.stop: str | None = None
        """The stop that was found. The answer ends with the text last returned."""
        self._repeated, self._stops, self._shows_stop = repeated, stops, shows_stop
        sent = sent[-max(map(len, stops)) :] if stops else ""
        self._window, self._sent = sent + withheld, len(sent)
        self._joint = len(self._window)

    def join(self, text: str, is_last: bool = False) -> str:
        while self._repeated and text:
            if text[0] == self._repeated[0]:
                text, self._repeated = text[1:], self._repeated[1:]
            else:
                self._repeated = ""
        return self._search(text, is_last) if self._joint else text

    def _search(self, text: str, is_last: bool) -> str:
        self._window = window = self._window + text
        starts = [
            (at, stop)
            for stop in self._stops
            for at in range(max(0, self._joint - len(stop) + 1), self._joint)
            if stop.startswith(window[at : at + len(stop)])
        ]
        if ends := [(at + len(stop), stop) for at, stop in starts if window.startswith(stop, at)]:
            end, self.stop = min(ends)
            window = window[: end if self._shows_stop else end - len(self.stop)]
        elif starts and not is_last:
            return ""
        self._joint = 0
        return window[self._sent :]

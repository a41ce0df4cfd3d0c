"""Tokens to text, one at a time, watching for stop strings."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from engine.inputs.text_stream import TextStream


class StopStrings:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stop: Iterable[str], include_stop: bool = False) -> None:
        self._stops = sorted(stop)
        self._include_stop = include_stop
        self._held = ""
        self._seen = 0  # Characters, from the start of `_held`, in which no match ends.
        self.stopped_by: str | None = None

    def feed(self, text: str, ahead: str = "", *, last: bool = False, may_stop: bool = True) -> str:
        """The text that can be sent. Feed no more once `stopped_by` is set, or after `last`.

        `ahead` follows `text` if the reply ends here, and otherwise comes again in a later call.
        """
        text = self._held + text
        whole = text + ahead
        if may_stop and (match := self._first_match(whole)):
            end, start = match
            self.stopped_by = whole[start:end]
            return whole[: end if self._include_stop else start]
        certain = len(text) if last else self._possible_start(text)
        self._held, self._seen = text[certain:], len(whole) - certain
        return text[:certain]

    def _first_match(self, text: str) -> tuple[int, int] | None:
        # The match that ends first, then the longest: the same however the text is cut in tokens.
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, self._seen + 1 - len(stop)))) >= 0
        ]
        return min(matches) if matches else None

    def _possible_start(self, text: str) -> int:
        stops = self._stops
        for start in range(len(text)):
            tail = text[start:]
            after = bisect_right(stops, tail)  # Whatever extends `tail` sorts right after it.
            if after < len(stops) and stops[after].startswith(tail):
                return start
        return len(text)


class Detokenizer:
    """One choice's text."""

    def __init__(
        self, stream: TextStream, stop: Sequence[str] = (), include_stop: bool = False
    ) -> None:
        self._stream = stream
        self._stops = StopStrings(stop, include_stop) if stop else None

    @property
    def stopped_by(self) -> str | None:
        return self._stops.stopped_by if self._stops else None

    def feed(self, token: int | None, *, last: bool = False, may_stop: bool = True) -> str:
        """The text that can now be sent. `token` is None for one that must not show."""
        text, holding = ("", True) if token is None else self._stream.step(token)
        if last:
            text, holding = text + self._stream.rest(), False
        if self._stops is None:
            return text
        ahead = self._stream.rest().rstrip("\ufffd") if holding else ""
        return self._stops.feed(text, ahead, last=last, may_stop=may_stop)

"""Tokens to text, one at a time, watching for stop strings."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence, Set
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PATIENCE = 64  # Tokens held before the stream is asked less often: each try decodes them all.


class TextStream:
    """The text that `tokenizers` decodes from a list of tokens, as each part becomes certain."""

    def __init__(self, backend: Tokenizer, context: Sequence[int], byte_ids: Set[int]) -> None:
        """`context` comes before the tokens, and its own text is left out."""
        from tokenizers.decoders import DecodeStream

        self._backend = backend
        self._byte_ids = byte_ids
        self._stream = DecodeStream(list(context), skip_special_tokens=False)
        self._before = list(context)  # The tokens of the last text that was given.
        self._held: list[int] = []
        self._fed = 0  # Of those held, how many the stream has had.
        self._tried = 0

    def step(self, token: int) -> tuple[str, bool]:
        """The text that is now certain, and whether `rest` is worth a look."""
        if self._backend.id_to_token(token) is None:  # Padding of the model's vocabulary.
            return "", False
        held = self._held
        held.append(token)
        if len(held) > _PATIENCE and len(held) < self._tried * 9 // 8:
            return "", False
        self._tried = len(held)
        # SentencePiece's bytes are decoded a run at a time, and one bad byte spoils its run.
        if token in self._byte_ids:
            return "", True
        try:
            text: str | None = self._stream.step(self._backend, held[self._fed :])
        except Exception:  # The decoder rewrote text that has been sent, which must stand.
            text, self._stream = self.rest(), type(self._stream)(held, skip_special_tokens=False)
        if text is None:
            self._fed = len(held)
            return "", True
        self._before, self._held, self._fed, self._tried = held, [], 0, 0
        return text, False

    def rest(self) -> str:
        """What the tokens that are held would add if no more came."""
        if not self._held:
            return ""
        given = self._backend.decode(self._before, skip_special_tokens=False)
        whole = self._backend.decode(self._before + self._held, skip_special_tokens=False)
        return str(whole[len(given) :])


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

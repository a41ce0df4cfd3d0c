"""Log-probabilities as /v1/completions gives them."""

import codecs
from collections.abc import Sequence, Set

from engine.server.protocol.json_text import Json
from engine.server.protocol.logprobs import Scores, finite, likeliest, token_text


class CompletionLogprobs:
    """The logprobs of one choice of /v1/completions. `text_offset` indexes the choice's text."""

    def __init__(self, hidden: Set[int]) -> None:
        self._hidden = hidden  # Generated tokens that do not show in the text.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._start_anew()

    def _start_anew(self) -> None:
        self._offsets: list[int] = []
        self._tokens: list[str] = []
        self._values: list[float | None] = []
        self._tops: list[dict[str, float] | None] = []

    def add_prompt(
        self, text: str, ids: Sequence[int], first: bytes | None, scores: Sequence[Scores | None]
    ) -> None:
        """`first` is the bytes of the first token, which has no score to carry them."""
        for token, position in zip(ids, scores, strict=True):
            raw = position[token].bytes if position else first
            self._add(token, raw, position)
            piece = self._decoder.decode(raw or b"")
            # A tokenizer may add a BOS token, or a space, that the text does not have.
            for shown in (piece, piece.removeprefix(" ")):
                if text.startswith(shown, self._offset):
                    self._offset += len(shown)
                    break
        self._decoder.reset()
        self._offset = len(text)

    def add(self, ids: Sequence[int], scores: Sequence[Scores]) -> None:
        for token, position in zip(ids, scores, strict=True):
            raw = position[token].bytes
            self._add(token, raw, position)
            if token not in self._hidden:
                self._offset += len(self._decoder.decode(raw or b""))

    def take(self) -> Json:
        """What has been added since the last call."""
        taken = {
            "tokens": self._tokens,
            "token_logprobs": self._values,
            "top_logprobs": self._tops,
            "text_offset": self._offsets,
        }
        self._start_anew()
        return taken

    def _add(self, token: int, raw: bytes | None, scores: Scores | None) -> None:
        self._offsets.append(self._offset)
        self._tokens.append(token_text(token, raw))
        self._values.append(finite(scores[token]) if scores else None)
        top: dict[str, float] = {}
        for other, score in likeliest(scores or {}):
            top.setdefault(token_text(other, score.bytes), finite(score))
        self._tops.append(top or None)

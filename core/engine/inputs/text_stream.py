"""Decoding tokens one at a time."""

from __future__ import annotations

from collections.abc import Sequence, Set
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

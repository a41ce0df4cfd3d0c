"""A model's tokenizer, through the `tokenizers` library alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from engine.frontend.errors import RequestError, check_unicode

if TYPE_CHECKING:
    from engine.models.checkpoints.checkpoint import Checkpoint

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Two of the code points that Unicode keeps for a program's own use. Put inside a special token's
# text, they keep it from being recognised, and are dropped before the text is split into words.
_QUOTE = "\ufdd0\ufdd1"


class ModelTokenizer:
    """Safe to use from several threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import tokenizers

        self._backend = checkpoint.tokenizer()
        self._backend.no_truncation()
        self._backend.no_padding()

        settings = checkpoint.read_json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:  # The older layout.
            settings |= checkpoint.read_json("special_tokens_map.json")
        self.named_tokens = _named_tokens(settings)
        """`bos_token`, `eos_token` and the like, as text."""
        added_tokens = self._backend.get_added_tokens_decoder()
        self._added = {token: added.content for token, added in added_tokens.items()}
        self.special_ids = frozenset(
            token
            for token, added in added_tokens.items()
            if added.special or added.content in self.named_tokens.values()
        )
        """The tokens that `skip_special_tokens` leaves out."""
        eos = self.named_tokens.get("eos_token")
        self.eos_id = None if eos is None else self.token_id(eos)

        specials = sorted(self._added[token] for token in self.special_ids)
        starts = (f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in specials)
        self._special_start = re.compile("|".join(starts) or "(?!)")
        unquote = tokenizers.pre_tokenizers.Split(_QUOTE, "removed")
        steps = [step for step in (unquote, self._backend.pre_tokenizer) if step is not None]
        self._backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)

        decoder = repr(self._backend.decoder)
        self._byte_of = _byte_level_alphabet() if "ByteLevel" in decoder else None
        self._byte_fallback = "ByteFallback" in decoder
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The text's tokens. If it begins with the BOS token, no second one is added."""
        check_unicode(text, "prompt")
        # The batch call is the one that lets go of the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        bos = self.named_tokens.get("bos_token")
        doubled = bos and text.startswith(bos) and ids[:2] == [self.token_id(bos)] * 2
        return ids[1:] if doubled and encoding.special_tokens_mask[0] else ids

    def encode_batch(
        self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool = True
    ) -> list[Any]:
        """The library's encodings of texts or pairs, which must be valid Unicode."""
        return list(
            self._backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens)
        )

    def clip(self, text: str, limit: int) -> str:
        """The text, or if it has far more than `limit` tokens, a start of it that has more too."""
        size = max(8 * limit, 4096)
        # The rest of a text could merge the last few tokens of its start, but not hundreds.
        while size < len(text) and len(self.encode(text[:size])) <= limit + 256:
            size *= 2
        return text[:size]

    def quote(self, text: str) -> str:
        """Mark the special tokens written in a text, so that `encode` takes them as plain text."""
        return self._special_start.sub(rf"\g<0>{_QUOTE}", text)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids)
        if not all(0 <= token < 2**31 for token in ids):
            raise RequestError("Token ids run from 0 to the size of the vocabulary.", "tokens")
        if skip_special_tokens:
            ids = [token for token in ids if token not in self.special_ids]
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def token_id(self, token: str) -> int | None:
        """The id of an entry of the vocabulary, such as "<|im_end|>"."""
        found: int | None = self._backend.token_to_id(token)
        return found

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text that has begun. It may be only part of a character."""
        try:
            return self._bytes[token_id]
        except KeyError:
            return self._bytes.setdefault(token_id, self._spell(token_id))

    def _spell(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id]).encode()
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:  # A model's vocabulary may be padded past its tokenizer's.
            return b""
        if self._byte_of is not None:
            return b"".join(self._byte_of.get(char) or char.encode() for char in piece)
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token specially, so put another in front.
        decoder = self._backend.decoder
        return str(decoder.decode(["a", piece])[1:] if decoder else f" {piece}").encode()


def unquoted(text: str) -> str:
    """Undo `ModelTokenizer.quote`."""
    return text.replace(_QUOTE, "")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = {}
    for name, value in (settings | (extra if isinstance(extra, dict) else {})).items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            named[name] = text
    return named


def _byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the rest from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in visible]
    codes = [*zip(visible, visible, strict=True), *enumerate(others, start=0x100)]
    return {chr(code): bytes([byte]) for code, byte in codes}

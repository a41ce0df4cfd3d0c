"""A model's tokenizer, through the `tokenizers` library alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from engine.inputs.errors import RequestError, check_unicode
from engine.inputs.text_stream import TextStream
from engine.models.checkpoint.added_tokens import named_tokens, tokenizer_settings
from engine.models.checkpoint.byte_level import byte_level_alphabet
from engine.models.registry import model_spec

if TYPE_CHECKING:
    from engine.models.checkpoint.checkpoint import Checkpoint

QUOTE = "\ufdd0\ufdd1"
"""Two of the code points that Unicode keeps for a program's own use. Put inside an added token's
text, they keep it from being recognised, and are dropped before the text becomes tokens."""


class ModelTokenizer:
    """Safe to use from several threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._backend = checkpoint.tokenizer()
        self._backend.no_truncation()
        self._backend.no_padding()
        self._drop_quotes()

        self.named_tokens = named_tokens(tokenizer_settings(checkpoint.read_json))
        """`bos_token`, `eos_token` and the like, as text."""
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {id: token.content for id, token in added.items()}
        self.special_ids = frozenset(
            id
            for id, token in added.items()
            if token.special or token.content in self.named_tokens.values()
        )
        """The tokens that `skip_special_tokens` leaves out."""
        normalizer, sample = self._backend.normalizer, "A \uff5ce\u0301\u00e9"
        changes_text = normalizer is not None and normalizer.normalize_str(sample) != sample
        self.normalized_ids = frozenset(
            id for id, token in added.items() if token.normalized and changes_text
        )
        """The added tokens that text other than their own can stand for."""
        eos = self.named_tokens.get("eos_token")
        self.eos_id = None if eos is None else self.token_id(eos)

        spelt = {byte: f"<0x{byte:02X}>" for byte in range(256)}
        self._bytes = {
            token: bytes([byte])
            for byte, piece in spelt.items()
            if (token := self.token_id(piece)) is not None and self.decode([token]) != piece
        }
        self._byte_ids = frozenset(self._bytes)
        self._byte_of = byte_level_alphabet()
        # Decoders treat a text's first token specially, so one that goes on follows a word.
        pieces = ((id, self._backend.id_to_token(id)) for id in range(4096))
        word = next((id for id, text in pieces if text and text.encode().isalnum()), None)
        self._word = [] if word is None else [word]
        self._word_size = len(self.decode(self._word))

    def _drop_quotes(self) -> None:
        from tokenizers.pre_tokenizers import Sequence, Split

        own, unquote = self._backend.pre_tokenizer, Split(QUOTE, "removed")
        steps = [unquote] if own is None else [unquote, own]
        # A step may put a space before each piece, so ours comes last if the mark gets that far.
        if own is not None and any(QUOTE in piece for piece, _ in own.pre_tokenize_str(QUOTE)):
            steps.reverse()
        self._backend.pre_tokenizer = Sequence(steps)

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

    def normalize(self, text: str) -> str:
        """The text in which `normalized_ids` are looked for. This holds the GIL."""
        check_unicode(text, "messages")
        return str(self._backend.normalizer.normalize_str(text))

    def spans(self, text: str) -> Iterable[tuple[int, tuple[int, int]]]:
        """Each token of a text, with where it starts and ends."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        return zip(encoding.ids, encoding.offsets, strict=True)

    def around_text(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before a text, and those after it."""
        [encoding] = self.encode_batch(["a"])
        own = [index for index, owner in enumerate(encoding.sequence_ids) if owner is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])

    def clip(self, text: str, limit: int) -> str:
        """The text, or if it has far more than `limit` tokens, a start of it that has more too."""
        size = max(8 * limit, 4096)
        # The rest of a text could merge the last few tokens of its start, but not hundreds.
        while size < len(text) and len(self.encode(text[:size])) <= limit + 256:
            size *= 2
        return text[:size]

    def start_of(self, text: str, tokens: int) -> str:
        """The text of its first tokens, less a character that they hold only a part of."""
        spans = [span for _, span in self.spans(self.clip(text, tokens))]
        return text if len(spans) <= tokens else text[: min(spans[tokens - 1][1], spans[tokens][0])]

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids)
        if not all(0 <= token < 2**31 for token in ids):
            raise RequestError("Token ids run from 0 to the size of the vocabulary.", "tokens")
        if skip_special_tokens:
            ids = [token for token in ids if token not in self.special_ids]
        # The batch call is the one that lets go of the GIL.
        return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])

    def stream(self, *, continues: bool) -> TextStream:
        """A decoder for a text of its own, or for one that goes on from another."""
        return TextStream(self._backend, self._word if continues else (), self._byte_ids)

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
        whole: str = self._backend.decode([*self._word, token_id], skip_special_tokens=False)
        text = whole[self._word_size :]
        if "\ufffd" in text:  # Decoding has lost part of a character, unless the token has this.
            piece = str(self._backend.id_to_token(token_id))
            if all(char in self._byte_of for char in piece):
                return bytes(map(self._byte_of.__getitem__, piece))
        return text.encode()


def eos_ids(
    generation: Mapping[str, Any], checkpoint: Checkpoint, tokenizer: ModelTokenizer | None
) -> frozenset[int]:
    if (listed := generation.get("eos_token_id")) is None:
        listed = checkpoint.hf_config.get("eos_token_id")
    ids = list(listed) if isinstance(listed, list) else [listed]
    if tokenizer is not None:
        ids.append(tokenizer.eos_id)
    return frozenset(
        i for i in ids if isinstance(i, int) and 0 <= i < model_spec(checkpoint).vocab_size
    )


def unquoted(text: str) -> str:
    return text.replace(QUOTE, "")

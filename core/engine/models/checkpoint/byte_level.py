"""Building a byte-level BPE tokenizer, for the files that do not hold a tokenizer.json."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Merges = list[tuple[str, str]]


def byte_level_bpe(
    vocabulary: dict[str, int], merges: Merges, patterns: Iterable[str], whole_words: bool
) -> Tokenizer:
    """The last two arguments are as in `Splitting`."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=whole_words))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def every_merge(best_first: Iterable[str], vocabulary: Container[str]) -> Merges:
    """All the ways to make each of these tokens from two others."""
    return [
        (text[:cut], text[cut:])
        for text in best_first
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]


def byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the rest from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in visible]
    codes = [*zip(visible, visible, strict=True), *enumerate(others, start=0x100)]
    return {chr(code): byte for code, byte in codes}

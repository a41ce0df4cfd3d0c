"""A small tokenizer of each kind that models have, with added tokens."""

from pathlib import Path

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.checkpoint import Checkpoint
from tests.support.tiny_tokenizer import tokenizer_json

# Gemma's indentation, a marker, and some that a byte-level decoder reads as bytes.
ADDED = ("▁▁", "<think>", "Ġx", "é!")


def _finished(backend, added):
    backend.add_tokens([AddedToken(text, normalized=False) for text in added])
    return backend


def _byte_level(added=ADDED):
    return _finished(Tokenizer.from_str(tokenizer_json()), added)


def _pieces():
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "▁a", "ab", "\ufffd"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return backend


def _sentencepiece(added=ADDED, prefix=True):
    """Laid out as Llama 2's is, or without the prefix as Gemma's."""
    backend = _pieces()
    marks = [normalizers.Prepend("▁")] if prefix else []
    backend.normalizer = normalizers.Sequence([*marks, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * prefix)
    return _finished(backend, added)


def _metaspace(added=ADDED):
    backend = _pieces()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return _finished(backend, added)


def _word_piece(added=ADDED):
    pieces = ["[UNK]", "a", "b", "##a", "##b", ".", ",", "'", "n't", "do", "not", "##.", "é"]
    backend = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
    backend.add_special_tokens(["[UNK]"])
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return _finished(backend, added)


KINDS = {
    "byte-level": _byte_level,
    "sentencepiece": _sentencepiece,
    "gemma": lambda added=ADDED: _sentencepiece(added, prefix=False),
    "metaspace": _metaspace,
    "wordpiece": _word_piece,
}


def loaded(backend, folder):
    """The engine's tokenizer for one of the library's."""
    backend.save(str(Path(folder) / "tokenizer.json"))
    return ModelTokenizer(Checkpoint(Path(folder)))

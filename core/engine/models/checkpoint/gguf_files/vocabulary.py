"""The tokenizer that a GGUF file's metadata describes."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Unigram, WordPiece
from tokenizers.processors import BertProcessing, TemplateProcessing

from engine.models.checkpoint.added_tokens import INFILL_TOKENS
from engine.models.checkpoint.byte_level import byte_level_bpe, every_merge
from engine.models.checkpoint.splitting import SPLITTINGS
from engine.plugin import EngineError

Tokens = list[tuple[str, int]]
"""Each one's text and `TokenType`."""

_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# The keys of the fill-in-the-middle tokens, and their roles. Older files have the first three.
_INFILL = {
    **{role: role for role in ("prefix", "suffix", "middle")},
    "fim_pre": "prefix",
    "fim_suf": "suffix",
    "fim_mid": "middle",
    "fim_pad": "padding",
    "fim_rep": "repository",
    "fim_sep": "file",
    "eot": "end",
}


def tokenizer_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The named tokens and the chat templates, as tokenizer_config.json has them."""
    settings: dict[str, Any] = {
        name: text for name, key in _NAMED.items() if (text := _token(metadata, key)) is not None
    }
    infill = {role: text for key, role in _INFILL.items() if (text := _token(metadata, key))}
    if "prefix" in infill:
        settings[INFILL_TOKENS] = infill
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = [
        {"name": name, "template": metadata[k]} for name, k in keys.items() if k in metadata
    ]
    return settings | {"chat_template": templates}


def _token(metadata: Mapping[str, Any], key: str) -> Any:
    tokens, id = (metadata.get(f"tokenizer.ggml.{end}") for end in ("tokens", f"{key}_token_id"))
    known = isinstance(id, int) and isinstance(tokens, list) and 0 <= id < len(tokens)
    return tokens[id] if known else None  # type: ignore[index]


def build_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind, named = own.get("model"), tokenizer_config(metadata)
    if kind not in ("gpt2", "llama", "gemma4", "bert", "t5"):
        raise _unsupported(f"a tokenizer of the kind {kind!r}")
    splitting = "gemma4" if kind == "gemma4" else own.get("pre") or "default"
    texts = own.get("tokens", ())
    tokens = list(zip(texts, own.get("token_type") or [TokenType.NORMAL] * len(texts), strict=True))
    if kind == "bert":
        tokens = [(_word_piece_text(text, type), type) for text, type in tokens]
    # Unused tokens, such as [PAD151665], only fill the embedding. They must not spell anything.
    unused, unknown = TokenType.UNUSED.value, named.get("unk_token")
    vocabulary = {text: i for i, (text, type) in enumerate(tokens) if type != unused}
    if kind == "bert":
        return _with_added(_word_piece(own, vocabulary), metadata, tokens)
    if kind == "llama":
        merges, prefix = _scored_merges(own, tokens, vocabulary), own.get("add_space_prefix", True)
        tokenizer = _sentence_piece(vocabulary, merges, unknown, prefix)
    elif kind == "t5":
        tokenizer = _unigram(own)
    elif splitting == "gemma4":
        tokenizer = _sentence_piece(vocabulary, _merges(own), unknown, prefix=False)
    else:
        tokenizer = _byte_level(own, vocabulary, splitting)
    bos_by_default = kind == "llama" or splitting == "gemma4" or SPLITTINGS[splitting].bos
    _with_added(tokenizer, metadata, tokens)
    ends = {
        "bos_token": own.get("add_bos_token", bos_by_default),
        "eos_token": own.get("add_eos_token", kind == "t5"),
    }
    bos, eos = ([name] if wanted and name in named else [] for name, wanted in ends.items())
    if bos or eos:
        pieces = [
            {"id": name, "ids": [vocabulary[named[name]]], "tokens": [named[name]]}
            for name in bos + eos
        ]
        single = [*bos, "$A", *eos]
        # Between an encoder's two texts, RoBERTa has two end tokens, and ModernBERT has one.
        again = eos * (metadata.get("general.architecture") == "bert")
        pair = [*single, *again, "$B", *eos] if bos and eos else None
        tokenizer.post_processor = TemplateProcessing(single, pair, special_tokens=pieces)
    return tokenizer


def _with_added(tokenizer: Tokenizer, metadata: Mapping[str, Any], tokens: Tokens) -> Tokenizer:
    added = {TokenType.CONTROL.value, TokenType.UNKNOWN.value, TokenType.USER_DEFINED.value}
    # Some files list the fill-in-the-middle tokens as ordinary ones.
    infill = set(tokenizer_config(metadata).get(INFILL_TOKENS, {}).values())
    # Phi-3's markers swallow the white space after them, which its files do not record.
    kind = metadata.get("general.architecture"), metadata.get("tokenizer.ggml.model")
    strips, plain = kind == ("phi3", "llama"), ("<unk>", "<s>", "<|endoftext|>")
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=type != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and text not in plain,
            )
            for text, type in tokens
            if type in added or (text in infill and type == TokenType.NORMAL)
        ]
    )
    return tokenizer


def _byte_level(own: Mapping[str, Any], vocabulary: dict[str, int], name: str) -> Tokenizer:
    if (splitting := SPLITTINGS.get(name)) is None:
        raise _unsupported(f"the pre-tokenizer {name!r}")
    tokenizer = byte_level_bpe(vocabulary, _merges(own), splitting.patterns, splitting.whole_words)
    if own.get("normalizer.nfc", splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentence_piece(
    vocabulary: dict[str, int], merges: list[Any], unknown: str | None, prefix: bool
) -> Tokenizer:
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, marks = Tokenizer(model), [normalizers.Prepend("▁")] if prefix else []
    tokenizer.normalizer = normalizers.Sequence([*marks, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefix), 0)])
    return tokenizer


def _scored_merges(own: Mapping[str, Any], tokens: Tokens, vocabulary: dict[str, int]) -> list[Any]:
    """SentencePiece's BPE joins the two neighbours that make the piece with the best score."""
    pieces, normal = zip(tokens, own["scores"], strict=True), TokenType.NORMAL.value
    scores = {text: score for (text, kind), score in pieces if kind == normal}
    # A file made from a tokenizer.json has one score for all, and may list the merges instead.
    listed = _merges(own) if "merges" in own and len(set(scores.values())) == 1 else None
    return listed or every_merge(sorted(scores, key=lambda text: -scores[text]), vocabulary)


def _merges(own: Mapping[str, Any]) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in own["merges"]]


def _unigram(own: Mapping[str, Any]) -> Tokenizer:
    pieces = list(zip(own["tokens"], own["scores"], strict=True))
    tokenizer, steps = Tokenizer(Unigram(pieces, own.get("unknown_token_id", 2))), list[Any]()
    if table := own.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(byte & 255 for byte in table)))
    if own.get("remove_extra_whitespaces"):
        steps += [normalizers.Replace(Regex(" +"), " "), normalizers.Strip()]
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if own.get("add_space_prefix") else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def _word_piece_text(text: str, type: int) -> str:
    """The file marks the pieces that begin a word, where WordPiece marks the others."""
    if text.startswith("▁"):
        return text[1:]
    return f"##{text}" if type == TokenType.NORMAL and not re.fullmatch(r"\[.+\]", text) else text


def _word_piece(own: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    tokenizer = Tokenizer(WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=own.get("normalizer.lowercase", True),
        strip_accents=own.get("normalizer.strip_accents"),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    separator, first = ((text, vocabulary[text]) for text in ("[SEP]", "[CLS]"))
    tokenizer.post_processor = BertProcessing(separator, first)
    return tokenizer


def _unsupported(what: str) -> EngineError:
    return EngineError(
        f"The GGUF file has {what}, which engine does not support. Use the model's safetensors "
        "weights, or use --skip-tokenizer-init and send token ids."
    )

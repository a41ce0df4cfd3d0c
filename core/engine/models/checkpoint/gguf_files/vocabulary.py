"""The tokenizer that a GGUF file's metadata describes."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from engine.models.checkpoint.added_tokens import INFILL_TOKENS
from engine.plugin import EngineError

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = (
    rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+ENDING"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*ENDING|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN_2 = ("qwen2", "deepseek-r1-qwen")
_GPT_2 = ("gpt-2", "smollm")
_PATTERNS = {
    **dict.fromkeys(_LLAMA_3, _WORDS.replace("DIGITS", r"\p{N}{1,3}")),
    **dict.fromkeys(_QWEN_2, _WORDS.replace("DIGITS", r"\p{N}")),
    "tekken": _CASED_WORDS.replace("ENDING", "").replace("DIGITS", r"\p{N}"),
    "gpt-4o": _CASED_WORDS.replace("ENDING", f"{_CONTRACTION}?").replace("DIGITS", r"\p{N}{1,3}"),
}
_WITH_BOS = (*_LLAMA_3, "tekken")
_TIKTOKEN = (*_WITH_BOS, "gpt-4o")  # They take a word whole if they have it.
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
    if kind not in ("gpt2", "llama"):
        raise _unsupported(f"a tokenizer of the kind {kind!r}")
    texts = own.get("tokens", ())
    tokens = list(zip(texts, own.get("token_type") or [TokenType.NORMAL] * len(texts), strict=True))
    # Unused tokens, such as [PAD151665], only fill the embedding. They must not spell anything.
    vocabulary = {text: i for i, (text, type) in enumerate(tokens) if type != TokenType.UNUSED}
    if kind == "gpt2":
        tokenizer = _byte_level(own, vocabulary)
    else:
        tokenizer = _sentence_piece(own, tokens, vocabulary, named.get("unk_token"))
    added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    infill = set(named.get(INFILL_TOKENS, {}).values())  # Some files list them as ordinary tokens.
    tokenizer.add_tokens(
        [
            AddedToken(text, special=type != TokenType.USER_DEFINED, normalized=False)
            for text, type in tokens
            if type in added or (text in infill and type == TokenType.NORMAL)
        ]
    )
    by_default = kind == "llama" or own.get("pre") in _WITH_BOS
    ends = {
        "bos_token": own.get("add_bos_token", by_default),
        "eos_token": own.get("add_eos_token"),
    }
    bos, eos = ([name] if wanted and name in named else [] for name, wanted in ends.items())
    if bos or eos:
        pieces = [
            {"id": name, "ids": [vocabulary[named[name]]], "tokens": [named[name]]}
            for name in bos + eos
        ]
        tokenizer.post_processor = TemplateProcessing([*bos, "$A", *eos], special_tokens=pieces)
    return tokenizer


def _byte_level(own: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    if (splitting := own.get("pre")) not in (*_PATTERNS, *_GPT_2):
        raise _unsupported(f"the pre-tokenizer {splitting!r}")
    tokenizer = Tokenizer(BPE(vocabulary, _merges(own), ignore_merges=splitting in _TIKTOKEN))
    steps: list[Any] = []
    if splitting == "smollm":
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif splitting in _PATTERNS:
        steps.append(pre_tokenizers.Split(Regex(_PATTERNS[splitting]), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splitting in _GPT_2))
    if splitting in _QWEN_2:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(
    own: Mapping[str, Any],
    tokens: list[tuple[str, int]],
    vocabulary: dict[str, int],
    unknown: str | None,
) -> Tokenizer:
    """SentencePiece's BPE joins the two neighbours that make the piece with the best score."""
    pieces = zip(tokens, own["scores"], strict=True)
    scores = {text: score for (text, kind), score in pieces if kind == TokenType.NORMAL}
    # A file made from a tokenizer.json has one score for all, and may list the merges instead.
    listed = _merges(own) if "merges" in own and len(set(scores.values())) == 1 else None
    merges = listed or [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, prefix = Tokenizer(model), own.get("add_space_prefix", True)
    marks = [normalizers.Prepend("▁")] if prefix else []
    tokenizer.normalizer = normalizers.Sequence([*marks, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefix), 0)])
    return tokenizer


def _merges(own: Mapping[str, Any]) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in own["merges"]]


def _unsupported(what: str) -> EngineError:
    return EngineError(
        f"The GGUF file has {what}, which engine does not support. Use the model's safetensors "
        "weights, or use --skip-tokenizer-init and send token ids."
    )

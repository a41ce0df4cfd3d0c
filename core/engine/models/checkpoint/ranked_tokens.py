"""Tokenizers that are stored as ranked byte strings: Kimi's tiktoken.model, Mistral's tekken.json.

Each function gives the tokenizer.json that the file's text stands for.
"""

import json
import re
from base64 import b64decode
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer
from tokenizers.processors import TemplateProcessing

from engine.models.checkpoint.byte_level import byte_level_alphabet, byte_level_bpe, every_merge
from engine.models.checkpoint.splitting import SPLITTINGS

_LINE = re.compile(r"\s*(\S+)\s+(\d+)\s*")
_KIMI_SPECIALS = 256
# Those of a tekken.json that lists none, which is one of version 7 or earlier.
_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def tiktoken(text: str, settings: Mapping[str, Any]) -> str:
    """`settings` are tokenizer_config.json's."""
    # The pattern that splits a text is in the model's own code, so it is known only by its class.
    if (name := settings.get("tokenizer_class")) != "TikTokenTokenizer":
        raise ValueError(
            f"tokenizer_config.json has the tokenizer_class {name!r}, and engine knows only how "
            "Kimi's TikTokenTokenizer splits text; any other needs a tokenizer.json"
        )
    ranked = []
    for number, line in enumerate(text.splitlines(), 1):
        if found := _LINE.fullmatch(line):
            ranked.append((int(found[2]), found[1]))
        elif line.strip():
            raise ValueError(f"line {number} is not a token in base64 and its rank")
    tokens = _in_order(ranked)
    listed = {int(id): each for id, each in settings.get("added_tokens_decoder", {}).items()}
    if listed and not len(tokens) <= min(listed) <= max(listed) < 2 * len(tokens) + _KIMI_SPECIALS:
        raise ValueError(f"added_tokens_decoder does not follow its {len(tokens):,} tokens")
    specials = {
        id: listed[id]["content"] if id in listed else f"<|reserved_token_{id}|>"
        for id in range(len(tokens), max([len(tokens) + _KIMI_SPECIALS - 1, *listed]) + 1)
    }
    return str(_tokenizer(tokens, 0, specials, SPLITTINGS["kimi-k2"].patterns).to_str())


def tekken(text: str, _: Mapping[str, Any]) -> str:
    """The special tokens come first, and the file may hold more tokens than the model has."""
    file = json.loads(text)
    config = file["config"]
    reserved, size = config["default_num_special_tokens"], config["default_vocab_size"]
    tokens = _in_order([(each["rank"], each["token_bytes"]) for each in file["vocab"]])
    if not 3 <= reserved <= len(tokens) + 1000 or not 0 < size - reserved <= len(tokens):
        raise ValueError(f"its {len(tokens):,} tokens do not fit the sizes in its config")
    named = {each["rank"]: each["token_str"] for each in file.get("special_tokens") or ()}
    named = named or dict(enumerate(_TEKKEN_SPECIALS))
    specials = {id: named.get(id, f"<SPECIAL_{id}>") for id in range(reserved)}
    made = _tokenizer(tokens[: size - reserved], reserved, specials, [config["pattern"]])
    bos = "<s>", made.token_to_id("<s>")
    made.post_processor = TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", special_tokens=[bos])
    return str(made.to_str())


def _in_order(ranked: list[tuple[int, str]]) -> list[bytes]:
    ranked = sorted(ranked)
    if any(rank != place for place, (rank, _) in enumerate(ranked)):
        raise ValueError("its ranks do not count up from 0")
    return [b64decode(token, validate=True) for _, token in ranked]


def _tokenizer(
    tokens: Sequence[bytes], first_id: int, specials: Mapping[int, str], patterns: Sequence[str]
) -> Tokenizer:
    """Of a word's neighbouring pieces, the two that make the token of the lowest rank are joined
    first. A word that is a token is taken as it is."""
    alphabet = byte_level_alphabet()
    spelling = {byte: char for char, byte in alphabet.items()}
    texts = (token.decode("latin-1").translate(spelling) for token in tokens)
    ordinary = {text: id for id, text in enumerate(texts, first_id)}
    vocabulary = ordinary | {text: id for id, text in specials.items()}
    if len(vocabulary) < len(tokens) + len(specials) or not alphabet.keys() <= ordinary.keys():
        raise ValueError("it has a token twice, or none for some byte")
    made = byte_level_bpe(vocabulary, every_merge(ordinary, ordinary), patterns, whole_words=True)
    made.add_tokens([AddedToken(text, special=True) for text in specials.values()])
    return made

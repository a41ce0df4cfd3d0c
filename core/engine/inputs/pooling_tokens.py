"""Tokenising many texts, or pairs of them, at once, and cutting those that are too long."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from engine.inputs.errors import RequestError
from engine.inputs.tokenizer import ModelTokenizer

Text = str | tuple[str, str]


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int] | None
    """For a pair: which of its texts each token counts to."""


def tokenize_texts(
    tokenizer: ModelTokenizer, texts: Collection[Text], special: bool, limit: int, truncate: bool
) -> list[Tokens]:
    """What is not truncated may be longer than `limit`, though perhaps not as long as it is."""
    clip = partial(tokenizer.clip, limit=limit)
    starts = [clip(t) if isinstance(t, str) else (clip(t[0]), clip(t[1])) for t in texts]
    results = []
    for text, encoding in zip(texts, tokenizer.encode_batch(starts, special), strict=True):
        tokens = Tokens(encoding.ids, None if isinstance(text, str) else encoding.type_ids)
        results.append(_cut(tokens, encoding, limit) if truncate else tokens)
    return results


def shares(lengths: list[int], limit: int, added: int) -> list[int]:
    """How many tokens each text of a pair may keep, beside so many `added` ones. The longer loses
    first, as in the `tokenizers` library."""
    if (room := limit - added) < 1:
        raise RequestError(
            f"`truncate_prompt_tokens` must leave room for a text beside its {added} "
            "special tokens.",
            "truncate_prompt_tokens",
        )
    shorter = int(lengths[1] < lengths[0])
    kept = min(lengths[shorter], room // 2)
    return [room - kept, kept] if shorter else [kept, room - kept]


def _cut(tokens: Tokens, encoding: Any, limit: int) -> Tokens:
    if len(tokens.ids) <= limit:
        return tokens
    owners = encoding.sequence_ids  # None for a special token that was added.
    left = shares([owners.count(0), owners.count(1)], limit, owners.count(None))
    kept = []
    for index, owner in enumerate(owners):
        if owner is not None:
            left[owner] -= 1
        if owner is None or left[owner] >= 0:
            kept.append(index)
    types = tokens.types and [tokens.types[index] for index in kept]
    return Tokens([tokens.ids[index] for index in kept], types)

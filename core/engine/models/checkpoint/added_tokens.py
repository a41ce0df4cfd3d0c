"""The tokens that a checkpoint lists beside its tokenizer.json, added as transformers adds them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer

ReadJson = Callable[[str], dict[str, Any]]

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Tokens that are new to the vocabulary get their ids in this order.
_STANDARD = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]

INFILL_TOKENS = "infill_tokens"
"""Under this key, a GGUF file's tokenizer_config.json has its fill-in-the-middle tokens."""


def tokenizer_settings(read_json: ReadJson) -> dict[str, Any]:
    settings = read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # The older layout.
        settings |= read_json("special_tokens_map.json")
    return settings


def named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, as text."""
    return {name: _text(entry) for name, entry in _named(settings).items()}


def add_listed_tokens(tokenizer: Tokenizer, read_json: ReadJson) -> None:
    settings = tokenizer_settings(read_json)
    extra = settings.get("extra_special_tokens")
    if not extra or not isinstance(extra, list):
        extra = settings.get("additional_special_tokens") or []
    specials = {_text(entry): entry for entry in [*_named(settings).values(), *extra]}
    present = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}

    if "added_tokens_decoder" in settings:
        by_id = {int(id): _token(entry) for id, entry in settings["added_tokens_decoder"].items()}
    else:
        by_id = {
            id: _token(text, special=text in specials)
            for text, id in read_json("added_tokens.json").items()
            if text not in present
        }
    listed = {by_id[id].content: by_id[id] for id in sorted(by_id)}
    for text, entry in specials.items():
        if text not in present and text not in listed:
            listed[text] = _token(entry, special=True)
    tokenizer.add_tokens(
        [token for text, token in listed.items() if repr(token) != repr(present.get(text))]
    )


def _named(settings: Mapping[str, Any]) -> dict[str, Any]:
    extra = settings.get("extra_special_tokens")
    entries = {**dict.fromkeys(_STANDARD), **settings, **(extra if isinstance(extra, dict) else {})}
    return {
        name: entry
        for name, entry in entries.items()
        if name.endswith("_token") and isinstance(_text(entry), str)
    }


def _text(entry: Any) -> Any:
    return entry.get("content") if isinstance(entry, dict) else entry


def _token(entry: Any, **overrides: bool) -> AddedToken:
    from tokenizers import AddedToken

    flags = {key: entry[key] for key in _FLAGS if key in entry} if isinstance(entry, dict) else {}
    return AddedToken(_text(entry), **flags | overrides)

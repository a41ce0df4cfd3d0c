"""The forms that a prompt may have."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from engine.inputs.errors import RequestError, check_unicode

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text; token ids; or a mapping with "prompt" or "prompt_token_ids", and optionally "cache_salt",
"add_special_tokens" and "multi_modal_data"."""


class TextPrompt(TypedDict):
    """A `Prompt` that is text. Calling it makes a plain dictionary."""

    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]
    add_special_tokens: NotRequired[bool]


class TokensPrompt(TypedDict):
    """A `Prompt` that is token ids. Calling it makes a plain dictionary."""

    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


_PROMPT_KEYS = {
    "prompt",
    "prompt_token_ids",
    "cache_salt",
    "add_special_tokens",
    "multi_modal_data",
}
_FROM_CHAT = {"new_turn"}  # The reply is a text of its own, not the rest of the prompt's.


def as_batch(prompts: Any) -> list[Prompt]:
    """One prompt or several, as a list."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    is_one_prompt = items and not isinstance(items[0], Iterable)
    return [items] if is_one_prompt else items


def prompt_parts(prompt: object) -> dict[str, Any]:
    """Any form of `Prompt` as the mapping."""
    if not isinstance(prompt, Mapping):
        prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    parts = {key: value for key, value in prompt.items() if value is not None}
    if unknown := [key for key in parts if key not in _PROMPT_KEYS and key not in _FROM_CHAT]:
        raise RequestError(
            f"A prompt has no key {reprlib.repr(unknown[0])}. Its keys are "
            f"{', '.join(sorted(_PROMPT_KEYS))}; for messages, use `chat`.",
            "prompt",
        )
    text, ids = parts.get("prompt"), parts.get("prompt_token_ids")
    listed = hasattr(ids, "__len__") and not isinstance(ids, str | bytes | Mapping)
    if not isinstance(text, str | None) or (text is None if ids is None else not listed):
        raise RequestError("A prompt must be a string or a list of token ids.", "prompt")
    if not isinstance(parts.get("add_special_tokens", True), bool):
        raise RequestError("`add_special_tokens` must be True or False.", "add_special_tokens")
    return parts


def cache_salt(parts: Mapping[str, Any]) -> str:
    salt = parts.get("cache_salt", "")
    if not isinstance(salt, str):
        raise RequestError("`cache_salt` must be a string.", "cache_salt")
    check_unicode(salt, "cache_salt")
    return salt

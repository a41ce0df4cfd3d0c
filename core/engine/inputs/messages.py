"""A conversation as clients send it, and as a chat template takes it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from engine.inputs.errors import RequestError

Message = Mapping[str, Any]
Chat = list[dict[str, Any]]
"""Checked messages. A content is a string, or a list of parts if it has images."""

# The types of OpenAI's, vLLM's and transformers' parts. Each is also the key of its image.
_IMAGE_PARTS = ("image_url", "image_pil", "image")


def plain_messages(messages: object) -> Chat:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("`messages` must be a list of at least one message.", "messages")
    chat = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"Message {index} must be a mapping with a `role`.", "messages")
        plain = {key: value for key, value in message.items() if value is not None}
        if isinstance(content := plain.get("content"), list):
            plain["content"] = _joined((_plain_part(part, index) for part in content), "\n")
        calls = plain.get("tool_calls", ())
        if not isinstance(calls, list | tuple) or not all(map(_is_call, calls)):
            raise RequestError(
                f"The `tool_calls` of message {index} must be a list of mappings.", "messages"
            )
        chat.append(plain)
    return chat


def images_in(messages: Sequence[Message]) -> list[Any]:
    """The images of messages that have been checked, as `multi_modal_data` takes them."""
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part.get(part["type"]) for part in parts if part.get("type") in _IMAGE_PARTS]


def parts_of(content: Any) -> list[dict[str, str]]:
    return content if isinstance(content, list) else [{"type": "text", "text": str(content)}]


def joined_content(*contents: Any, between: str = "\n") -> str | list[dict[str, str]]:
    return _joined((part for content in contents if content for part in parts_of(content)), between)


class StandIns:
    """Words that take the place of a conversation's texts, to see where a template puts them."""

    _WORD = re.compile(r"standin(\d+)x", re.IGNORECASE)

    def __init__(self, chat: Chat) -> None:
        self._owners: list[int] = []
        self.chat = [self._message(index, message) for index, message in enumerate(chat)]

    def missing_from(self, text: str) -> set[int]:
        """The messages that have a word which is not in `text`."""
        found = set(self._WORD.findall(text))
        return {owner for number, owner in enumerate(self._owners) if str(number) not in found}

    def _word(self, owner: int) -> str:
        self._owners.append(owner)
        return f"standin{len(self._owners) - 1}x"

    def _message(self, index: int, message: dict[str, Any]) -> dict[str, Any]:
        copy = self._text(index, message, "content")
        if isinstance(parts := copy.get("content"), list):
            copy["content"] = [self._text(index, part, "text") for part in parts]
        if calls := copy.get("tool_calls"):
            copy["tool_calls"] = [self._call(call, self._word(index)) for call in calls]
        return copy

    def _text(self, index: int, holder: dict[str, Any], key: str) -> dict[str, Any]:
        has_text = isinstance(text := holder.get(key), str) and text and not text.isspace()
        return holder | ({key: self._word(index)} if has_text else {})

    def _call(self, call: Mapping[str, Any], word: str) -> dict[str, Any]:
        if "function" in call:
            return {**call, "function": self._function(call["function"], word)}
        return self._function(call, word)

    def _function(self, call: Mapping[str, Any], word: str) -> dict[str, Any]:
        """Some templates leave the name to the call's id, and some skip arguments that are text."""
        arguments = word if isinstance(call.get("arguments"), str) else {"what": word}
        return {**call, "name": word, "arguments": arguments}


def _is_call(call: object) -> bool:
    return isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping)


def _plain_part(part: object, index: int) -> dict[str, str]:
    if isinstance(part, Mapping):
        if part.get("type") in _IMAGE_PARTS:
            return {"type": "image"}
        if isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
    raise RequestError(f"Message {index} has a part that is not text or an image.", "messages")


def _joined(parts: Iterable[dict[str, str]], between: str) -> str | list[dict[str, str]]:
    """Neighbouring texts become one, as a template might run them together."""
    joined: list[dict[str, str]] = []
    for kind, run in groupby(parts, itemgetter("type")):
        if kind == "text":
            joined.append({"type": kind, "text": between.join(part["text"] for part in run)})
        else:
            joined += run
    if all(part["type"] == "text" for part in joined):
        return joined[0]["text"] if joined else ""
    return joined

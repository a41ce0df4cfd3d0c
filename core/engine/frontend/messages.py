"""A conversation as clients send it, and as a chat template takes it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from engine.frontend.errors import RequestError

Message = Mapping[str, Any]

# The types of OpenAI's, vLLM's and transformers' parts. Each is also the key of its image.
_IMAGE_PARTS = ("image_url", "image_pil", "image")


def plain_messages(messages: object, as_parts: bool) -> list[dict[str, Any]]:
    """A checked copy. Each content is a list of parts if `as_parts`, and else a string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("`messages` must be a list of at least one message.", "messages")
    chat = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"Message {index} must be a mapping with a `role`.", "messages")
        plain = {key: value for key, value in message.items() if value is not None}
        if isinstance(content := plain.get("content"), list):
            parts = _joined(_plain_part(part, index) for part in content)
            plain["content"] = parts if as_parts else "\n".join(p.get("text", "") for p in parts)
        elif as_parts and isinstance(content, str):
            plain["content"] = [{"type": "text", "text": content}]
        chat.append(plain)
    return chat


def images_in(messages: Sequence[Message]) -> list[Any]:
    """The images of messages that have been rendered, as `multi_modal_data` takes them."""
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part.get(part["type"]) for part in parts if part.get("type") in _IMAGE_PARTS]


def _plain_part(part: object, index: int) -> dict[str, str]:
    if isinstance(part, Mapping):
        if part.get("type") in _IMAGE_PARTS:
            return {"type": "image"}
        if isinstance(part.get("text"), str):
            return {"type": "text", "text": part["text"]}
    raise RequestError(f"Message {index} has a part that is not text or an image.", "messages")


def _joined(parts: Iterable[dict[str, str]]) -> list[dict[str, str]]:
    """Neighbouring texts become lines of one. A template might run them together, and the halves of
    a special token would then escape `quote`."""
    joined: list[dict[str, str]] = []
    for kind, run in groupby(parts, itemgetter("type")):
        if kind == "text":
            joined.append({"type": kind, "text": "\n".join(part["text"] for part in run)})
        else:
            joined += run
    return joined

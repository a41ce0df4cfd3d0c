"""Writing a reply in pieces. One call would hold the GIL throughout, even on another thread."""

import asyncio
from collections.abc import Iterator
from typing import Any

from engine.server.protocol.base import Json, write_json

_ITEMS_A_CALL = 1024
_BYTES_A_TURN = 1 << 18


async def write_reply(reply: Json) -> bytes:
    """As `write_json`, but other requests get turns while a long reply is written."""
    text, next_turn = bytearray(), _BYTES_A_TURN
    for piece in _pieces(reply, 0):
        text += piece
        if len(text) >= next_turn:
            next_turn = len(text) + _BYTES_A_TURN
            await asyncio.sleep(0)
    return bytes(text)


def _pieces(value: Any, depth: int) -> Iterator[bytes]:
    if not isinstance(value, dict | list) or not value:
        yield write_json(value)
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", write_json(key))
            yield from _pieces(item, depth + 1)
        yield b"}"
    # Each of these may be long: a reply's choices, its embeddings, or an output's one part.
    elif isinstance(value[0], dict | list) and (depth == 1 or len(value) == 1):
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from _pieces(item, depth + 1)
        yield b"]"
    else:
        for start in range(0, len(value), _ITEMS_A_CALL):
            items = write_json(value[start : start + _ITEMS_A_CALL])[1:-1]
            yield (b"," if start else b"[") + items
        yield b"]"

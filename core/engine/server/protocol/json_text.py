"""Reading and writing JSON without stalling other requests.

The library holds the GIL from start to end, so a thread does not keep it from stalling the server.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json

from engine.server.errors import ApiError
from engine.server.protocol.limits import MAX_STRUCTURE

Json = dict[str, Any]

_ITEMS_A_CALL = 1024
_BYTES_A_TURN = 1 << 18


def read_json(data: bytes) -> Any:
    """Parse strict JSON: no NaN, no lone surrogate, at most 200 levels deep."""
    if len(data) > MAX_STRUCTURE and (count := count_structure(data)) > MAX_STRUCTURE:
        raise ApiError(
            f"The request has {count:,} arrays, objects and keys, and the limit is "
            f"{MAX_STRUCTURE:,}. Split it."
        )
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The request is not valid JSON: {error}.", code="invalid_json") from None


def count_structure(data: bytes) -> int:
    """How many arrays, objects and keys the text has. The time to parse it goes with these far
    more than with its bytes."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = text[~np.logical_xor.accumulate(text == ord('"'))]
    return sum(int(np.count_nonzero(outside_strings == mark)) for mark in b"[{:")


def write_json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")  # JSON has neither.


def data_event(data: Json) -> bytes:
    """A server-sent event."""
    return b"data: %b\n\n" % write_json(data)


def named_event(data: Json) -> bytes:
    """A server-sent event that is named for its `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), data_event(data))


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

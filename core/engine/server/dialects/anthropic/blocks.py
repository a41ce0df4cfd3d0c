"""The content blocks of Anthropic's message, and the events that build them."""

import hashlib
from contextlib import suppress

from pydantic_core import from_json

from engine.outputs.message_reader import ReplyEvent
from engine.server.protocol.json_text import Json

# For each type of block: that of its deltas, and their field.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class BlockWriter:
    """One block is open at a time. `blocks` has those that are finished."""

    def __init__(self) -> None:
        self.blocks: list[Json] = []
        self._open: Json = {}
        self._written: list[str] = []

    def add(self, event: ReplyEvent) -> list[Json]:
        events = []
        if event.reasoning:
            if self._open.get("type") != "thinking":
                events += self._start({"type": "thinking", "thinking": "", "signature": ""})
            events.append(self._write(event.reasoning))
        if event.content:
            if self._open.get("type") != "text":
                events += self._start({"type": "text", "text": ""})
            events.append(self._write(event.content))
        for call in event.calls:
            if call.name is not None:
                block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
                events += self._start(block)
            if call.arguments:
                events.append(self._write(call.arguments))
        return events

    def finish(self) -> list[Json]:
        """End the open block, if there is one."""
        if not self._open:
            return []
        kind, text, events = self._open["type"], "".join(self._written), []
        whole: Json = {"input": _arguments(text)} if kind == "tool_use" else {kind: text}
        if kind == "thinking":  # Clients expect one. Nothing checks it when it comes back.
            whole["signature"] = signature = hashlib.sha256(text.encode()).hexdigest()
            events.append(
                self._event("delta", delta={"type": "signature_delta", "signature": signature})
            )
        events.append(self._event("stop"))
        self.blocks.append(self._open | whole)
        self._open, self._written = {}, []
        return events

    def _start(self, block: Json) -> list[Json]:
        events = self.finish()
        self._open = block
        return [*events, self._event("start", content_block=block)]

    def _write(self, text: str) -> Json:
        self._written.append(text)
        kind, field = _DELTAS[self._open["type"]]
        return self._event("delta", delta={"type": kind, field: text})

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self.blocks), **fields}


def _arguments(text: str) -> Json:
    """Of a call that was cut off, those that are whole, as Anthropic's client reads a stream."""
    with suppress(ValueError):
        if isinstance(arguments := from_json(text, allow_partial=True), dict):
            return arguments
    return {}

"""The output items of a response, and the events that announce them."""

import secrets

from engine.server.message_reader import Piece
from engine.server.protocol.base import Json
from engine.server.tools.formats import ToolFormat, new_call_id

Event = tuple[str, Json]  # Its type after "response.", and its fields.

_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


class OutputItems:
    """One item is open at a time. `items` are those that are done."""

    def __init__(self, format: ToolFormat) -> None:
        self.items: list[Json] = []
        self._format = format
        self._open: Json = {}
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._events: list[Event] = []

    def add(self, piece: Piece) -> list[Event]:
        self._logprobs += piece.logprobs or []
        if piece.reasoning:
            if self._open.get("type") != "reasoning":
                self._start("rs", type="reasoning", summary=[], content=[])
            self._extend(piece.reasoning)
        if piece.content:
            if self._open.get("type") != "message":
                self._start_message()
            self._extend(piece.content)
        for call in piece.calls:
            if call.name is not None:
                id = new_call_id(self._format)
                self._start("fc", type="function_call", call_id=id, name=call.name, arguments="")
            self._extend(call.arguments)
        return self._take_events()

    def finish(self, status: str) -> list[Event]:
        if not self._open:
            self._start_message()
        self._close(status)
        return self._take_events()

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _start_message(self) -> None:
        self._start("msg", type="message", role="assistant", content=[])

    def _start(self, id_prefix: str, **fields: object) -> None:
        if self._open:
            self._close("completed")
        self._open = {"id": f"{id_prefix}_{secrets.token_hex(16)}", **fields}
        item = self._open | {"status": "in_progress"}
        self._events.append(("output_item.added", {"output_index": len(self.items), "item": item}))
        if "content" in self._open:
            self._announce("content_part.added", part=self._part("", []))

    def _extend(self, delta: str) -> None:
        self._text.append(delta)
        fields: Json = {"delta": delta}
        if self._open["type"] == "message":
            fields["logprobs"] = self._logprobs[self._logprobs_sent :]
            self._logprobs_sent = len(self._logprobs)
        self._announce(f"{_TEXT_EVENTS[self._open['type']]}.delta", **fields)

    def _close(self, status: str) -> None:
        item, text = self._open | {"status": status}, "".join(self._text)
        done = f"{_TEXT_EVENTS[item['type']]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._announce(done, name=item["name"], arguments=text)
        else:
            part = self._part(text, self._logprobs)
            item["content"] = [part]
            self._announce(done, **{key: part[key] for key in ("text", "logprobs") if key in part})
            self._announce("content_part.done", part=part)
        self._events.append(("output_item.done", {"output_index": len(self.items), "item": item}))
        self.items.append(item)
        self._open, self._text = {}, []

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _announce(self, name: str, /, **fields: object) -> None:
        place: Json = {"item_id": self._open["id"], "output_index": len(self.items)}
        if "content" in self._open:
            place["content_index"] = 0
        self._events.append((name, place | fields))

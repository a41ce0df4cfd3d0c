"""The output items of a response, and the events that announce them."""

from collections.abc import Mapping

from engine.outputs.message_reader import ReplyEvent
from engine.server.dialects.responses.history import new_item_id, pack_reasoning
from engine.server.dialects.responses.tools import CalledTool, CustomInput
from engine.server.protocol.json_text import Json
from engine.server.protocol.logprobs import chat_logprobs

Event = tuple[str, Json]  # Its type after "response.", and its fields.

_TEXT_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class OutputItems:
    """One item is open at a time. `items` are those that are done."""

    def __init__(
        self, targets: Mapping[str, CalledTool], top_logprobs: int, *, packs_reasoning: bool
    ) -> None:
        self.items: list[Json] = []
        self._top_logprobs = top_logprobs
        self._targets = targets
        self._packs_reasoning = packs_reasoning
        self._open: Json = {}
        self._custom: CustomInput | None = None  # While a custom tool's call is open.
        self._text: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0
        self._events: list[Event] = []

    def add(self, event: ReplyEvent) -> list[Event]:
        self._logprobs += chat_logprobs(event.logprobs, self._top_logprobs)
        if event.reasoning:
            if self._open.get("type") != "reasoning":
                self._start("reasoning", summary=[], content=[])
            self._extend(event.reasoning)
        if event.content:
            if self._open.get("type") != "message":
                self._start_message()
            self._extend(event.content)
        for call in event.calls:
            if call.name is not None:
                self._start_call(call.id, call.name)
            if delta := self._custom.feed(call.arguments) if self._custom else call.arguments:
                self._extend(delta)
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
        self._start("message", role="assistant", content=[])

    def _start_call(self, id: str, name: str) -> None:
        target = self._targets.get(name) or CalledTool(name, None, is_custom=False)
        fields = {"call_id": id, "name": target.name}
        if target.namespace:
            fields["namespace"] = target.namespace
        if target.is_custom:
            self._start("custom_tool_call", **fields, input="")
            self._custom = CustomInput()
        else:
            self._start("function_call", **fields, arguments="")

    def _start(self, type: str, /, **fields: object) -> None:
        if self._open:
            self._close("completed")
        self._open = {"id": new_item_id(type), "type": type, **fields}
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
        if self._custom and (rest := self._custom.finish()):
            self._extend(rest)
        item, text = self._open | {"status": status}, "".join(self._text)
        done = f"{_TEXT_EVENTS[item['type']]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._announce(done, name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            item["input"] = text
            self._announce(done, input=text)
        else:
            if item["type"] == "reasoning" and self._packs_reasoning:
                item["encrypted_content"] = pack_reasoning(text)
            part = self._part(text, self._logprobs)
            item["content"] = [part]
            self._announce(done, **{key: part[key] for key in ("text", "logprobs") if key in part})
            self._announce("content_part.done", part=part)
        self._events.append(("output_item.done", {"output_index": len(self.items), "item": item}))
        self.items.append(item)
        self._open, self._text, self._custom = {}, [], None

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _announce(self, name: str, /, **fields: object) -> None:
        place: Json = {"item_id": self._open["id"], "output_index": len(self.items)}
        if "content" in self._open:
            place["content_index"] = 0
        self._events.append((name, place | fields))

"""Short conversations with made-up words, to see what a chat template writes around each."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any

from engine.grammar.patterns import ID, NAME, TAG, atoms
from engine.inputs.chat_template import ChatTemplate
from engine.inputs.errors import RequestError
from engine.inputs.message_rewrites import arguments_as_text, blank_reasoning
from engine.inputs.messages import Chat

ASKED, THOUGHT, SAID, WORD, FIGURE = "Qzasked", "Qzthought", "Qzsaid", "Qzword", 7319
FUNCTION, FIRST, SECOND = "qzfunction", "qza", "qzb"
# An argument of each type but strings, which FIRST and SECOND are.
SAMPLES: dict[str, Any] = {
    "number": FIGURE,
    "boolean": True,
    "null": None,
    "array": [FIGURE],
    "object": {SECOND: [WORD, True]},
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")

_IDS = ("qzcallidA", "qzcallidB")
_INSIDE = {
    "array": {"items": {"type": "number"}},
    "object": {"additionalProperties": {"type": "string"}},
}
_PROPERTIES = {
    key: {"type": kind, "description": "It", **_INSIDE.get(kind, {})}
    for key, kind in (
        (FIRST, "string"),
        (SECOND, "string"),
        *((f"qz{kind}", kind) for kind in SAMPLES if kind != "null"),
    )
}
PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOL = {
    "type": "function",
    "function": {"name": FUNCTION, "description": "Do it", "parameters": PARAMETERS},
}
_QUESTION = {"role": "user", "content": ASKED}


def shared_start(*texts: str) -> str:
    return "".join(_shared([atoms(text) for text in texts]))


def shared_end(*texts: str) -> str:
    return "".join(_shared([atoms(text)[::-1] for text in texts])[::-1])


def _shared(rows: list[list[str]]) -> list[str]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in columns]


class Probes:
    """Gives an assistant's turn from where the model would begin to write it, or "" if the
    template refuses it. `stops` are the tokens that end a reply."""

    def __init__(self, template: ChatTemplate, stops: Collection[str]) -> None:
        self._template = template
        self._stops = stops
        self._as_parts = False
        self._rewrites: list[Callable[[Chat], Chat]] = []
        self._effort: dict[str, str] = {}
        self._as_parts = template.takes_parts and not self._render([], prompt=True)
        self._effort = {"reasoning_effort": "high"}
        if not self._render([], prompt=True):
            self._effort = {}
        if not self._render([self.message(SAID)]):
            self._rewrites.append(blank_reasoning)
        if not self._render([self.message(calls=[{FIRST: WORD}])]):
            self._rewrites.append(arguments_as_text)
        prompts = [self._render([], prompt=True, thinking=each) for each in (True, False)]
        said = self.message(SAID)
        turns = [self._render(chat) for chat in ([said], [said, _QUESTION | {"content": "More"}])]
        header = shared_start(*filter(None, [prompts[0], *turns]))
        self._header = shared_start(header, prompts[1]) or header
        self.opened = prompts[0][len(self._header) :]
        """What the prompt has of the turn, if reasoning is on."""
        self.prompt_end = "".join(atoms(prompts[0].rstrip())[-1:])
        # A prompt may have instructions of its own before the tag that opens the turn.
        if (
            TAG.fullmatch(self.prompt_end)
            and not self.opened.lstrip().startswith(self.prompt_end)
            and all(turn.startswith(self._header + self.prompt_end) for turn in turns)
        ):
            self._header, self.opened = self._header + self.prompt_end, ""

    @staticmethod
    def message(
        content: str = "",
        calls: Sequence[dict[str, Any]] = (),
        ids: Sequence[str] = _IDS,
        reasoning_key: str | None = None,
    ) -> dict[str, Any]:
        functions = [{"name": FUNCTION, "arguments": arguments} for arguments in calls]
        made = [
            {"id": id, "type": "function", "function": function}
            for id, function in zip(ids, functions, strict=False)
        ]
        message: dict[str, Any] = {"role": "assistant", "content": content}
        message |= {reasoning_key: THOUGHT} if reasoning_key else {}
        return message | {"tool_calls": made} if calls else message

    def turn(
        self,
        content: str = "",
        calls: Sequence[dict[str, Any]] = (),
        ids: Sequence[str] = _IDS,
        reasoning_key: str | None = None,
    ) -> str:
        text = self._render([self.message(content, calls, ids, reasoning_key)])
        return text[len(shared_start(text, self._header)) :]

    def takes_effort(self, effort: str) -> bool:
        if "reasoning_effort" not in self._template.variables:
            return True
        return bool(self._render([], prompt=True, reasoning_effort=effort))

    def before_stop(self, text: str) -> str:
        return text[: min((text.find(stop) for stop in self._stops if stop in text), default=None)]

    @staticmethod
    def with_slots(text: str) -> str:
        for id in _IDS:
            text = text.replace(id, ID)
        return text.replace(FUNCTION, NAME)

    def _render(
        self, turns: Chat, *, prompt: bool = False, thinking: bool = True, **more: str
    ) -> str:
        chat = [_QUESTION, *turns]
        switches = {"enable_thinking": thinking, "thinking": thinking}
        for rewrite in self._rewrites:
            chat = rewrite(chat)
        try:
            text = self._template.render(
                chat,
                tools=[_TOOL] if self._template.supports_tools else None,
                add_generation_prompt=prompt,
                chat_template_kwargs={**switches, **(self._effort if thinking else {}), **more},
                as_parts=self._as_parts,
            )
        except RequestError:
            return ""
        return text.partition(ASKED)[2]

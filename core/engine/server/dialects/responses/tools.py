"""A response's tools as the plain functions that a chat template knows, and their calls back."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from engine.inputs.conversation import ToolChoice, ToolSpec
from engine.server.dialects.responses.tools_body import (
    AnyTool,
    CustomTool,
    FunctionChoice,
    FunctionTool,
    HostedTool,
    NamespaceTool,
)
from engine.server.errors import ApiError
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_TOOLS
from engine.server.protocol.tools import ToolMode

_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Of a JSON string, up to its end or to an escape that is not whole. A surrogate pair is one escape.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)


def flat_name(namespace: str | None, name: str) -> str:
    """The name that the model sees. Underscores are safe in every format of calls."""
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class CalledTool:
    """The tool that a function stands for."""

    name: str
    namespace: str | None
    is_custom: bool


class Toolset:
    def __init__(self, tools: Sequence[AnyTool]) -> None:
        self.functions: list[ToolSpec] = []
        self.targets: dict[str, CalledTool] = {}  # By flat name.
        for tool in tools:
            if isinstance(tool, HostedTool):
                tool.ignored_names.note("hosted tool", tool.type)
            elif isinstance(tool, NamespaceTool):
                about = tool.description and f"About all {tool.name} tools: {tool.description}"
                for number, member in enumerate(tool.tools):
                    self._add(member, tool.name, None if number else about)
            else:
                self._add(tool)

    def _add(
        self, tool: FunctionTool | CustomTool, namespace: str | None = None, note: str | None = None
    ) -> None:
        if len(self.functions) == MAX_TOOLS:
            message = f"With those in namespaces, there are over {MAX_TOOLS} tools. Send fewer."
            raise ApiError(message, "tools")
        name, is_custom = flat_name(namespace, tool.name), isinstance(tool, CustomTool)
        function = ToolSpec(
            name=name,
            description="\n\n".join(filter(None, (tool.description, note))),
            parameters=_input_schema(tool) if isinstance(tool, CustomTool) else tool.parameters,
            strict=isinstance(tool, FunctionTool) and bool(tool.strict),
        )
        self.functions.append(function)
        self.targets[name] = CalledTool(tool.name, namespace, is_custom)

    def choice(self, choice: FunctionChoice | ToolMode, parallel: bool) -> ToolChoice:
        if isinstance(choice, str):
            return ToolChoice(choice, parallel=parallel)
        if choice.name is not None:
            return ToolChoice("required", [self._named(choice.name)], parallel=False)
        names = dict.fromkeys(
            name for tool in choice.tools or () for name in self._allowed_by(tool)
        )
        return ToolChoice(choice.mode or "auto", list(map(self._named, names)), parallel)

    def _allowed_by(self, tool: AnyTool) -> list[str]:
        if not isinstance(tool, NamespaceTool):
            return [] if isinstance(tool, HostedTool) else [tool.name]
        listed = [flat_name(tool.name, member.name) for member in tool.tools]
        whole = [name for name, target in self.targets.items() if target.namespace == tool.name]
        return listed or whole or [tool.name]

    def _named(self, name: str) -> str:
        """A choice has no namespace, so its name may be that of one namespace's tool."""
        if name not in self.targets:
            found = [flat for flat, target in self.targets.items() if target.name == name]
            if len(found) != 1:
                why = "several namespaces have" if found else "is not in `tools`"
                raise ApiError(f"`tool_choice` names {name[:200]!r}, which {why}.", "tool_choice")
            [name] = found
        return name


def _input_schema(tool: CustomTool) -> Json:
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    if (format := tool.format) and format.syntax == "regex":
        text["pattern"] = f"^(?:{format.definition})$"
    elif format and format.syntax == "lark":
        text["description"] += f" It must match this Lark grammar:\n{format.definition}"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


class CustomInput:
    """Reads a custom tool's text out of `{"input": "..."}` as that arrives."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._inside:
            if not (start := _INPUT_START.match(self._unread)):
                return ""
            self._inside, self._unread = True, self._unread[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole  # It matches the empty text too.
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text

    def finish(self) -> str:
        """What the model wrote that could not be read, as it stands."""
        closed = self._inside and self._unread.startswith('"')
        return "" if closed else self._unread

"""A chat, in no API's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class ImagePart:
    url: str
    detail: str | None = None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Any
    """Parsed, or the text itself if that is not JSON."""


@dataclass
class ChatMessage:
    role: str
    """system, developer, user, assistant or tool."""
    content: str | Sequence[str | ImagePart] = ""
    """Texts that are next to each other get a line each. Only a user's may have images."""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    """The call that a tool's message answers."""


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    """Refuse a schema that cannot be enforced in full."""


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None
    """The tools that may be called. None: all. The prompt lists the others too."""
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[ChatMessage]
    tools: Sequence[ToolSpec] = ()
    tool_choice: ToolChoice = ToolChoice()
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """The last message is the start of the reply. It overrules `add_generation_prompt`."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def callable_tools(self) -> list[str]:
        if self.tool_choice.mode == "none":
            return []
        names = self.tool_choice.names
        return [tool.name for tool in self.tools] if names is None else list(dict.fromkeys(names))

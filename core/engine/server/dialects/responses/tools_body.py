"""The tools of /v1/responses."""

from typing import Annotated, Literal

from pydantic import Discriminator, Tag, model_validator

from engine.server.protocol.base import Items, Object, Refused, at_most
from engine.server.protocol.limits import MAX_TOOLS
from engine.server.protocol.tools import Function, FunctionName

_CALLERS = {
    "allowed_callers": Refused(
        "only the model calls tools",
        ["direct"],
        ["direct", "programmatic"],
        ["programmatic", "direct"],
    )
}


class FunctionTool(Function):
    refused = _CALLERS
    type: Literal["function"]


class InputFormat(Object):
    fields_of_type = {"grammar": ("syntax", "definition")}
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Object):
    """A tool whose input is one text."""

    refused = _CALLERS
    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: InputFormat | None = None


class HostedTool(Object):
    """A tool that is built into OpenAI's service, such as web_search. It is left out."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _keep_only_the_type(cls, data: object) -> object:
        return {"type": data.get("type")} if isinstance(data, dict) else data


def _member_tag(tool: object) -> str:
    is_custom = isinstance(tool, CustomTool) or (
        isinstance(tool, dict) and tool.get("type") == "custom"
    )
    return "<custom>" if is_custom else "<function>"


Member = Annotated[
    Annotated[FunctionTool, Tag("<function>")] | Annotated[CustomTool, Tag("<custom>")],
    Discriminator(_member_tag),
]


class NamespaceTool(Object):
    type: Literal["namespace"]
    name: FunctionName
    description: str | None = None
    tools: Annotated[Items[Member], at_most(MAX_TOOLS)] = []


def _tool_tag(tool: object) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return f"<{kind}>" if kind in ("function", "custom", "namespace") else "<hosted>"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("<function>")]
    | Annotated[CustomTool, Tag("<custom>")]
    | Annotated[NamespaceTool, Tag("<namespace>")]
    | Annotated[HostedTool, Tag("<hosted>")],
    Discriminator(_tool_tag),
]


class FunctionChoice(Object):
    fields_of_type = {
        "function": ("name",),
        "custom": ("name",),
        "allowed_tools": ("mode", "tools"),
    }
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[Items[AnyTool] | None, at_most(MAX_TOOLS)] = None

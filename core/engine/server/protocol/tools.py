"""The fields of tools and their calls that several dialects have."""

from typing import Annotated, Any, Literal

from pydantic import Field

from engine.inputs.conversation import ToolSpec
from engine.server.errors import ApiError
from engine.server.protocol.base import Object
from engine.server.protocol.json_text import Json, read_json

FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
ToolMode = Literal["none", "auto", "required"]


class Function(Object):
    mistaken_for = dict.fromkeys(("input_schema", "inputSchema", "properties"), "parameters")
    name: FunctionName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self.parameters, bool(self.strict))


def read_arguments(arguments: str | Json) -> Any:
    """A text that is not JSON stays text: a call that was cut off must not end the chat."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return read_json(arguments.encode().strip() or b"{}")
    except ApiError:
        return arguments

"""The bodies of Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from engine.server.protocol.base import Body, Items, Object, Refused, at_most, fault, missing
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_FIELDS, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from engine.server.protocol.prompts import CachedRequest
from engine.server.protocol.sampling import Effort, TokenCount
from engine.server.protocol.tools import FunctionName

# The tools that Anthropic's own servers run. Their types end in a date.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset")
_SAID = ("text", "image", "document", "search_result")
_BLOCKS_OF_ROLE = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": (*_SAID, "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}


class AnthropicTool(Object):
    kind: str = Field("custom", alias="type")
    name: FunctionName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool = False

    @property
    def hosted(self) -> bool:
        return self.kind.startswith(_HOSTED)

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.hosted:
            return self
        if self.kind != "custom":
            message = "only Claude knows this tool. Leave `type` out, and give an `input_schema`."
            raise fault("type", message, "unsupported_value")
        for field in ("name", "input_schema"):
            if getattr(self, field) is None:
                raise missing(field)
        return self


class ChangedTool(Object):
    fields_of_type = {"tool_reference": ("name",), "tool_definition": ("definition",)}
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: AnthropicTool | None = None


class BlockSource(Object):
    fields_of_type = {
        "base64": ("data",),
        "text": ("data",),
        "url": ("url",),
        "content": ("content",),
    }
    type: Literal["base64", "text", "url", "content"]
    media_type: str | None = None
    data: str = ""
    url: str = ""
    content: Annotated["str | Items[ContentBlock]", at_most(MAX_PARTS)] = ""


class ContentBlock(Object):
    """One of a message's content blocks. `type` says which fields it has."""

    fields_of_type = {
        "text": ("text",),
        "image": ("source",),
        "document": ("source",),
        "search_result": ("source",),
        "thinking": ("thinking",),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
        "tool_reference": ("tool_name",),
        "tool_addition": ("tool",),
        "tool_removal": ("tool",),
    }
    type: Literal[
        "text",
        "image",
        "document",
        "search_result",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
        "tool_addition",
        "tool_removal",
    ]
    text: str = ""
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    content: Annotated["str | Items[ContentBlock]", at_most(MAX_PARTS)] = ""
    thinking: str = ""
    signature: str | None = None  # It is not checked.
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    is_error: bool = False
    tool_name: str = ""
    tool: ChangedTool | None = None

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        kind = self.source.type if isinstance(self.source, BlockSource) else None
        if self.type == "image" and kind not in ("base64", "url"):
            raise fault("source", "an image's has the `type` base64 or url.")
        if self.type == "document" and kind not in ("text", "content"):
            raise fault("source", "the model cannot read PDFs. Send the text.", "unsupported_value")
        if self.type == "search_result" and kind:
            raise fault("source", "a search result's is a string.")
        if self.type == "document" and isinstance(self.source, BlockSource):
            _check_types(self.source.content, ("text", "image"), "source", "a document")
        if self.type == "search_result":
            _check_types(self.content, ("text",), "content", "a search result")
        _check_types(self.content, (*_SAID, "tool_reference"), "content", "a tool's result")
        return self


def _check_types(
    content: str | list[ContentBlock], types: tuple[str, ...], field: str, of: str
) -> None:
    for block in () if isinstance(content, str) else content:
        if block.type not in types:
            raise fault(field, f"{of} cannot hold {block.type!r}. Use {' or '.join(types)}.")


class AnthropicMessage(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[str | Items[ContentBlock], at_most(MAX_PARTS)]

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        of = f"a message of the role {self.role!r}"
        _check_types(self.content, _BLOCKS_OF_ROLE[self.role], "content", of)
        return self


class AnthropicToolChoice(Object):
    fields_of_type = {"tool": ("name",)}
    type: Literal["auto", "any", "tool", "none"]
    name: FunctionName | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Object):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Object):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Object):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(Body):
    """The fields that decide the prompt."""

    refused = {
        "container": Refused("this server runs no code"),
        "mcp_servers": Refused("call them from the client, and list their tools in `tools`", []),
        "thread": Refused("send the whole conversation"),
    }
    messages: Annotated[Items[AnthropicMessage], Field(min_length=1), at_most(MAX_MESSAGES)]
    system: Annotated[str | Items[ContentBlock], at_most(MAX_PARTS)] = ""
    tools: Annotated[Items[AnthropicTool], at_most(MAX_TOOLS)] = []
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    chat_template_kwargs: Annotated[Json, at_most(MAX_FIELDS)] = {}  # As in a chat.

    @model_validator(mode="after")
    def _system_is_text(self) -> Self:
        _check_types(self.system, ("text",), "system", "the system prompt")
        return self


class MessagesRequest(CountTokensRequest, CachedRequest):
    max_tokens: TokenCount
    stream: bool = False
    stop_sequences: Items[str] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: TokenCount | None = None
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.
    metadata: Json | None = None  # A label: it does not change the reply.

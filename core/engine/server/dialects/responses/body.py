"""The body of /v1/responses."""

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from engine.server.dialects.responses.tools_body import AnyTool, FunctionChoice
from engine.server.protocol.base import Items, Object, Refused, at_most, fault, missing
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_FIELDS, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from engine.server.protocol.prompts import Detail
from engine.server.protocol.sampling import Effort, JsonSchema, TokenLimit, TurnRequest
from engine.server.protocol.tools import ToolMode


class Part(Object):
    refused = {"file_id": Refused("this server stores no files, so send `image_url`")}
    fields_of_type = {
        "input_image": ("image_url",),
        **dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), ("text",)),
    }
    type: Literal["input_text", "input_image", "output_text", "reasoning_text", "summary_text"]
    text: str | None = None
    image_url: str | None = None
    detail: Detail | None = None
    # Of an earlier reply that is sent back as it came.
    annotations: object = None
    logprobs: object = None
    parsed: object = None


Content = Annotated[str | Items[Part], at_most(MAX_PARTS)]


class _Item(Object):
    id: str | None = None
    status: str | None = None


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: str | None = None


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: Content = []
    content: Content = []
    encrypted_content: str | None = None


class _ToolItem(_Item):
    refused = {"caller": Refused("only the model calls tools", {"type": "direct"})}
    namespace: str | None = None


class CallItem(_ToolItem):
    call_id: str
    name: str


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str
    parsed_arguments: object = None


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class ResultItem(_ToolItem):
    call_id: str = ""  # A named tool may speak without having been called.
    name: str | None = None
    output: Content

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not ("call_id" in self.model_fields_set or self.name):
            raise missing("call_id")
        return self


class FunctionOutputItem(ResultItem):
    type: Literal["function_call_output"]


class CustomOutputItem(ResultItem):
    type: Literal["custom_tool_call_output"]


class ItemReference(Object):
    type: Literal["item_reference"] = "item_reference"
    id: str


def _item_tag(item: object) -> str:
    if not isinstance(item, dict):
        return "<message>"
    only_id = [key for key, value in item.items() if value is not None] == ["id"]
    return "<item_reference>" if only_id else f"<{item.get('type') or 'message'}>"


InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[FunctionCallItem, Tag("<function_call>")]
    | Annotated[FunctionOutputItem, Tag("<function_call_output>")]
    | Annotated[CustomCallItem, Tag("<custom_tool_call>")]
    | Annotated[CustomOutputItem, Tag("<custom_tool_call_output>")]
    | Annotated[ItemReference, Tag("<item_reference>")],
    Discriminator(
        _item_tag,
        custom_error_type="unsupported_item",
        custom_error_message="its `type` must be message, reasoning, function_call, "
        "function_call_output, custom_tool_call, custom_tool_call_output or item_reference.",
    ),
]


class StoredItems(Object):
    input: Items[InputItem]


class TextFormat(JsonSchema):
    fields_of_type = {"json_schema": ("schema",)}
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Object):
    format: TextFormat | None = None


class ReasoningOptions(Object):
    refused = {
        "context": Refused("the chat template decides what reasoning is kept", "auto"),
        "mode": Refused("there is one mode", "standard"),
    }
    effort: Effort | None = None


class ResponsesRequest(TurnRequest):
    refused = {
        "background": Refused("wait for the reply, or stream it", False),
        "conversation": Refused("use `previous_response_id`"),
        "max_completion_tokens": Refused("use `max_output_tokens`"),
        "max_tokens": Refused("use `max_output_tokens`"),
        "prompt": Refused("this server has no prompt templates, so use `instructions`"),
        "response_format": Refused("use `text.format`"),
    }
    input: Annotated[str | Items[InputItem], at_most(MAX_MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenLimit = None
    # The other values ask for parts of hosted tools' items, or for what is always there.
    include: Items[
        Literal["message.output_text.logprobs", "reasoning.encrypted_content"] | str
    ] = []
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    reasoning_effort: Effort | None = None  # As in a chat.
    tools: Annotated[Items[AnyTool], at_most(MAX_TOOLS)] = []
    tool_choice: FunctionChoice | ToolMode = "auto"
    chat_template_kwargs: Annotated[Json, at_most(MAX_FIELDS)] = {}

    @model_validator(mode="before")
    @classmethod
    def _may_add_nothing(cls, data: object) -> object:
        if (
            isinstance(data, dict)
            and data.get("previous_response_id")
            and data.get("input") is None
        ):
            return data | {"input": []}
        return data

    @model_validator(mode="after")
    def _has_a_conversation(self) -> Self:
        if self.input == [] and not self.previous_response_id:
            raise fault("input", "it needs at least 1 item, unless there is a previous response.")
        return self

    @model_validator(mode="after")
    def _has_no_running_usage(self) -> Self:
        if self.stream_options.continuous_usage_stats:
            raise fault(
                "stream_options.continuous_usage_stats",
                "not supported: only a response's last event has its usage.",
                "unsupported_parameter",
            )
        return self

"""The body of /v1/responses."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults, and the class variables are only read)

from typing import Annotated, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from engine.server.protocol.base import Items, Json, Object, Refused, at_most, fault
from engine.server.protocol.chat import Detail, Function, ToolMode
from engine.server.protocol.generation import Effort, JsonSchema, TokenCount, TurnRequest
from engine.server.protocol.limits import MAX_FIELDS, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS

_STATELESS = Refused("this server stores nothing, so send the whole conversation in `input`")
_DIRECT_CALLS = {
    "async": Refused("calls are made one turn at a time", False),
    "caller": Refused("only the model calls tools", {"type": "direct"}),
    "namespace": Refused("give each function a name of its own"),
}


class Part(Object):
    refused = {
        "file_id": Refused("this server stores no files, so send `image_url`"),
        "prompt_cache_breakpoint": Refused("prefixes are always cached"),
    }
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
    refused = {"encrypted_content": Refused("send the reasoning as `content`")}
    type: Literal["reasoning"]
    summary: Content = []
    content: Content = []


class FunctionCallItem(_Item):
    refused = _DIRECT_CALLS
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: object = None


class FunctionOutputItem(_Item):
    refused = _DIRECT_CALLS
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: Content


def _item_tag(item: object) -> str:
    return f"<{item.get('type') or 'message'}>" if isinstance(item, dict) else "<message>"


InputItem = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[FunctionCallItem, Tag("<function_call>")]
    | Annotated[FunctionOutputItem, Tag("<function_call_output>")],
    Discriminator(
        _item_tag,
        custom_error_type="unsupported_item",
        custom_error_message="its `type` must be message, reasoning, function_call or "
        "function_call_output.",
    ),
]


class FunctionTool(Function):
    refused = {
        "allowed_callers": Refused("only the model calls tools", ["direct"]),
        "async": _DIRECT_CALLS["async"],
        "defer_loading": Refused("every tool is shown to the model", False),
        "output_schema": Refused("describe the result in `description`"),
    }
    type: Literal["function"]


class FunctionChoice(Object):
    fields_of_type = {"function": ("name",), "allowed_tools": ("mode", "tools")}
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[Items[FunctionTool] | None, at_most(MAX_TOOLS)] = None


class TextFormat(JsonSchema):
    fields_of_type = {"json_schema": ("schema",)}
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Object):
    refused = {"verbosity": Refused("ask for the length that you want in the prompt", "medium")}
    format: TextFormat | None = None


class ReasoningOptions(Object):
    refused = {
        "context": Refused("the chat template decides what reasoning is kept", "auto"),
        "experimental": Refused("this server stores nothing"),
        "generate_summary": Refused("reasoning is returned whole", "auto"),
        "mode": Refused("there is one mode", "standard"),
        "summary": Refused("reasoning is returned whole", "auto"),
    }
    effort: Effort | None = None


class ResponsesRequest(TurnRequest):
    refused = {
        **TurnRequest.refused,
        "access_programs": Refused("this server has no access programs"),
        "background": Refused("this server stores nothing, so wait for the reply", False),
        "background_options": Refused("this server stores nothing, so wait for the reply"),
        "context_management": Refused("shorten `input` yourself", []),
        "conversation": _STATELESS,
        "image": Refused("send images in `input`"),
        "max_tool_calls": Refused("it limits built-in tools, and this server has none"),
        "previous_response_id": _STATELESS,
        "prompt": _STATELESS,
        "storage_routing": _STATELESS,
        "truncation": Refused("shorten `input` yourself", "disabled"),
    }
    input: Annotated[str | Annotated[Items[InputItem], Field(min_length=1)], at_most(MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    # Reasoning always comes in a form that can be sent back, which is what the second asks for.
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    tools: Annotated[Items[FunctionTool], at_most(MAX_TOOLS)] = []
    tool_choice: FunctionChoice | ToolMode = "auto"
    chat_template_kwargs: Annotated[Json, at_most(MAX_FIELDS)] = {}

    @model_validator(mode="after")
    def _has_no_running_usage(self) -> Self:
        if self.stream_options.continuous_usage_stats:
            raise fault(
                "stream_options.continuous_usage_stats",
                "not supported: only a response's last event has its usage.",
                "unsupported_parameter",
            )
        return self

"""The body of /v1/chat/completions."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from engine.server.protocol.base import Body, Items, Object, Refused, at_most, fault, missing
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_FIELDS, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from engine.server.protocol.prompts import Detail
from engine.server.protocol.sampling import ChoicesRequest, Effort, TokenLimit, TurnRequest
from engine.server.protocol.tools import Function, ToolMode


class ImageUrl(Object):
    url: str
    detail: Detail | None = None


class ContentPart(Object):
    fields_of_type = {"text": ("text",), "refusal": ("refusal",), "image_url": ("image_url",)}
    type: Literal["text", "refusal", "image_url"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Object):
    name: str
    arguments: str | Json
    parsed_arguments: object = None  # The `openai` client's own copy of `arguments`.


class OpenAICall(Object):
    type: Literal["function"] = "function"
    id: str
    function: CalledFunction
    index: int | None = None  # Left over in a message that was gathered from a stream.


class OpenAIMessage(Object):
    refused = {
        "audio": Refused("the model cannot hear"),
        "function_call": Refused("use `tool_calls`"),
        "images": Refused("send them in `content`, as parts of the `type` image_url", []),
    }
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | Items[ContentPart] | None, at_most(MAX_PARTS)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[Items[OpenAICall], at_most(MAX_PARTS)] = []
    tool_call_id: str | None = None
    parsed: object = None  # The `openai` client's own copy of `content`.

    @property
    def has_images(self) -> bool:
        return isinstance(self.content, list) and any(p.type == "image_url" for p in self.content)

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise missing("content")
        if self.role != "assistant" and self.tool_calls:
            raise fault("tool_calls", "only an assistant message has them.")
        if self.role != "user" and self.has_images:
            raise fault("content", "only a user's message may hold images.")
        if self.role == "tool" and self.tool_call_id is None:
            raise missing("tool_call_id")
        return self


class OpenAITool(Object):
    type: Literal["function"]
    function: Function


class AllowedTools(Object):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[OpenAITool], at_most(MAX_TOOLS)]


class OpenAIToolChoice(Object):
    fields_of_type = {"function": ("function",), "allowed_tools": ("allowed_tools",)}
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatFields(Body):
    """The fields that decide a chat's prompt."""

    refused = {
        "add_special_tokens": Refused("the chat template writes them", False),
        "system": Refused("send it as a message of the role `system`", "", []),
    }
    messages: Annotated[Items[OpenAIMessage], Field(min_length=1), at_most(MAX_MESSAGES)]
    tools: Annotated[Items[OpenAITool], at_most(MAX_TOOLS)] = []
    tool_choice: OpenAIToolChoice | ToolMode = "auto"
    reasoning_effort: Effort | None = None

    # vLLM's.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[Json, at_most(MAX_FIELDS)] = {}


class ChatRequest(ChatFields, TurnRequest, ChoicesRequest):
    refused = {
        "audio": Refused("the model writes text only"),
        "chat_template": Refused("start the server with --chat-template"),
        "documents": Refused("put them in `chat_template_kwargs`", []),
        "echo": Refused("use /v1/completions", False),
        "function_call": Refused("use `tool_choice`"),
        "functions": Refused("use `tools`"),
        "mm_processor_kwargs": Refused("resize images before you send them", {}),
        "modalities": Refused("the model writes text only", ["text"]),
        "prompt_logprobs": Refused("use /v1/completions, with `echo` and `logprobs`"),
    }
    mistaken_for = {"stop_sequences": "stop"}
    max_completion_tokens: TokenLimit = None
    logprobs: bool = False

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise fault("top_logprobs", "set `logprobs` to true as well.")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise fault("max_tokens", "it differs from `max_completion_tokens`. Give one of them.")
        return self

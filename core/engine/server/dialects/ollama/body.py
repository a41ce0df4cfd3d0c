"""The bodies of Ollama's routes, under /api."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.server.protocol.base import Body, Items, Object, Refused, at_most, fault
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_INPUTS, MAX_MESSAGES, MAX_PARTS, MAX_TOOLS
from engine.server.protocol.prompts import CachedRequest
from engine.server.protocol.sampling import Alternatives, Effort, Penalty, Stops
from engine.server.protocol.tools import Function

Images = Annotated[Items[str], at_most(MAX_PARTS - 1)]  # In base64. The text is a part too.
Number = Annotated[int, Field(ge=-(2**31), lt=2**31)]


class OllamaOptions(Object):
    """Those that say how to load a model, such as `num_ctx`, are ignored."""

    refused = {"typical_p": Refused("use `top_p`, `top_k` or `min_p`", 1)}
    num_predict: Number = -1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Number | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    stop: Stops = []
    repeat_penalty: Annotated[float, Field(ge=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None


class OllamaFunctionCall(Object):
    name: str
    arguments: Json | str = {}


class OllamaCall(Object):
    id: str | None = None
    function: OllamaFunctionCall


class OllamaMessage(Object):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    thinking: str | None = None
    images: Images = []
    tool_calls: Annotated[Items[OllamaCall], at_most(MAX_PARTS)] = []
    tool_name: str | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise fault("tool_calls", "only an assistant message has them.")
        if self.images and self.role not in ("user", "tool"):
            raise fault("images", "only a user's message or a tool's may hold them.")
        return self


class OllamaTool(Object):
    type: Literal["function"] = "function"
    function: Function


class OllamaRequest(CachedRequest):
    keep_alive: Any = None  # It is read only by a server that loads models on demand.


class OllamaTurn(OllamaRequest):
    stream: bool = True
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    format: Json | Literal["", "json"] = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="after")
    def _logprobs_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise fault("top_logprobs", "set `logprobs` to true as well.")
        return self


class OllamaChatRequest(OllamaTurn):
    messages: Annotated[Items[OllamaMessage], at_most(MAX_MESSAGES)] = []
    tools: Annotated[Items[OllamaTool], at_most(MAX_TOOLS)] = []


class OllamaGenerateRequest(OllamaTurn):
    refused = {
        "context": Refused("send the conversation to /api/chat", []),
        "template": Refused("write the whole prompt, and set `raw`", ""),
    }
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Images = []
    raw: bool = False

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.suffix)

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if not self.is_chat and self.images:
            raise fault("images", "they need the chat template. Leave `raw` and `suffix` out.")
        if self.raw and self.system:
            raise fault("system", "it needs the chat template. Leave `raw` out.")
        return self


class OllamaEmbedRequest(OllamaRequest):
    input: Annotated[str | Items[str], at_most(MAX_INPUTS)] = ""
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0, lt=2**31)] = 0  # 0: all of them.


class OllamaEmbeddingsRequest(OllamaRequest):
    prompt: str = ""


class OllamaShowRequest(Body):
    name: str | None = None  # The older spelling of `model`.

    @model_validator(mode="after")
    def _take_name(self) -> Self:
        self.model = self.model or self.name
        return self

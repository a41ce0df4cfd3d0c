"""The fields that the three generating endpoints share."""

# ruff: noqa: RUF012 (pydantic copies mutable defaults, and the class variables are only read)

from typing import Annotated, Literal

from pydantic import Field, Strict

from engine.frontend.grammar.lark import MAX_GRAMMAR_CHARS, MAX_REGEX_CHARS
from engine.frontend.params import MAX_STOP_TOKEN_IDS
from engine.server.protocol.base import Items, Json, Object, Refused, at_most
from engine.server.protocol.limits import MAX_FIELDS, MAX_LOGIT_BIAS, MAX_LOGPROBS, MAX_N
from engine.server.protocol.prompts import CachedRequest, TokenId

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Object):
    refused = {"include_obfuscation": Refused("chunks are not padded", False)}
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Object):
    name: str = "response"
    description: str | None = None
    schema_: Json = Field({}, alias="schema")
    strict: bool | None = None


class ResponseFormat(Object):
    fields_of_type = {"json_schema": ("json_schema",)}
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Object):
    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: Annotated[str, Field(max_length=MAX_REGEX_CHARS)] | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: Annotated[str, Field(max_length=MAX_GRAMMAR_CHARS)] | None = None


class GenerationRequest(CachedRequest):
    """None leaves a sampling field to the model's generation_config.json."""

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Items[str] | str = []
    # JSON's keys are strings.
    logit_bias: Annotated[
        dict[Annotated[TokenId, Strict(False)], Bias], at_most(MAX_LOGIT_BIAS)
    ] = {}
    user: str | None = None  # A label: it does not change the reply.

    # vLLM's.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    min_tokens: TokenCount | None = None
    stop_token_ids: Annotated[Items[TokenId], at_most(MAX_STOP_TOKEN_IDS)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None


class ChoicesRequest(GenerationRequest):
    """A request whose reply is a list of choices."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False


class TurnRequest(GenerationRequest):
    """A request for the assistant's next turn: a chat's, or a response's."""

    refused = {
        "moderation": Refused("this server has no moderation model"),
        "prompt_cache_options": Refused("prefixes are always cached", {}, {"mode": "implicit"}),
        "prompt_cache_retention": Refused("the cache is kept in memory", "in_memory"),
        "service_tier": Refused("there is one tier", "auto", "default"),
        "store": Refused("this server stores nothing, so send the whole conversation", False),
    }
    top_logprobs: Alternatives = 0
    parallel_tool_calls: bool = True

    # Labels: they do not change the reply.
    metadata: Annotated[dict[str, str], at_most(MAX_FIELDS)] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

"""OpenAI's sampling fields with vLLM's and llama-server's additions, for several dialects."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, Strict, model_validator

from engine.api import SamplingParams, StructuredOutputsParams
from engine.api.generation import Gap, GenerationRequest
from engine.grammar.forms import LenientJson
from engine.grammar.lark import MAX_GRAMMAR_CHARS, MAX_REGEX_CHARS
from engine.inputs.conversation import Conversation
from engine.inputs.params import MAX_BAD_WORDS, MAX_STOP_TOKEN_IDS
from engine.server.errors import ApiError
from engine.server.protocol.base import Items, Object, Refused, at_most, fault
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import (
    MAX_ALLOWED_TOKEN_IDS,
    MAX_FIELDS,
    MAX_LOGIT_BIAS,
    MAX_LOGPROBS,
    MAX_N,
)
from engine.server.protocol.prompts import CachedRequest, TokenId

TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
# -1 is llama-server's way to ask for no limit.
TokenLimit = Annotated[
    Annotated[int, Field(ge=-1, lt=2**31)] | None,
    AfterValidator(lambda count: None if count == -1 else count),
]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stops = Annotated[
    Items[str] | str,
    AfterValidator(lambda stop: list(filter(None, [stop] if isinstance(stop, str) else stop))),
]
# The fields that `SamplingParams` has too.
_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "min_tokens"),
    *("allowed_token_ids", "bad_words", "skip_special_tokens"),
)


def json_form(schema: Json | None, *, strict: bool = False) -> StructuredOutputsParams:
    """Without a schema, any object."""
    if not schema:
        return StructuredOutputsParams(json_object=True)
    return StructuredOutputsParams(json=schema) if strict else LenientJson(json=schema)


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Object):
    mistaken_for = dict.fromkeys(
        ("type", "properties", "items", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"),
        "schema",
    )
    name: str = "response"
    description: str | None = None
    schema_: Json = Field({}, alias="schema")
    strict: bool | None = None

    def form(self) -> StructuredOutputsParams:
        return json_form(self.schema_, strict=bool(self.strict))


class ResponseFormat(Object):
    refused = {"schema": Refused("give one schema, as an object, with a `type` for JSON", {})}
    fields_of_type = {"json_schema": ("json_schema",)}
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_llama_servers_schema(cls, data: object) -> object:
        if (
            isinstance(data, dict)
            and data.get("type") in ("json_object", "json_schema")
            and isinstance(schema := data.get("schema"), dict)
            and data.get("json_schema") is None
        ):
            return data | {"type": "json_schema", "json_schema": {"schema": schema}, "schema": None}
        return data

    def form(self) -> StructuredOutputsParams | None:
        if self.type == "text":
            return None
        return self.json_schema.form() if self.json_schema else json_form(None)


class StructuredOutputs(Object):
    refused = {
        "disable_additional_properties": Refused("set `additionalProperties` in the schema", False),
        "disable_any_whitespace": Refused("white space in JSON follows one rule", False),
        "structural_tag": Refused("use `tools` or `grammar`"),
        "whitespace_pattern": Refused("white space in JSON follows one rule"),
    }
    json_: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: Annotated[str, Field(max_length=MAX_REGEX_CHARS)] | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: Annotated[str, Field(max_length=MAX_GRAMMAR_CHARS)] | None = None

    def form(self) -> StructuredOutputsParams:
        return StructuredOutputsParams(
            json=self.json_,
            json_object=self.json_object,
            regex=self.regex,
            choice=self.choice,
            grammar=self.grammar,
        )


def _no_such_sampler(*off: object) -> Refused:
    return Refused("use `temperature`, `top_p`, `top_k`, `min_p` and the penalties", *off)


class SampledRequest(CachedRequest):
    """None leaves a sampling field to the model's generation_config.json."""

    refused = {
        # vLLM's.
        **{
            f"guided_{form}": Refused(f'use "structured_outputs": {{"{form}": ...}}')
            for form in ("json", "regex", "choice", "grammar")
        },
        "logits_processors": Refused("no code comes from a request", []),
        "prompt_embeds": Refused("send text or token ids"),
        "return_tokens_as_token_ids": Refused("use `return_token_ids`", False),
        "truncate_prompt_tokens": Refused("shorten the prompt yourself"),
        "use_beam_search": Refused("ask for `n` choices with `logprobs`, and pick one", False),
        # llama-server's.
        "dry_multiplier": _no_such_sampler(0),
        "dynatemp_range": _no_such_sampler(0),
        "grammar": Refused('use "structured_outputs": {"grammar": ...}', ""),
        "json_schema": Refused('use "structured_outputs": {"json": ...}'),
        "lora": Refused("name the adapter in `model`", []),
        "mirostat": _no_such_sampler(0),
        "top_n_sigma": _no_such_sampler(-1, 0),
        "typical_p": _no_such_sampler(1),
        "xtc_probability": _no_such_sampler(0),
    }
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops = []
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
    allowed_token_ids: Annotated[Items[TokenId], at_most(MAX_ALLOWED_TOKEN_IDS)] | None = None
    bad_words: Annotated[Items[str], at_most(MAX_BAD_WORDS)] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None

    # llama-server's.
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None
    cache_prompt: bool = True

    def generation(
        self,
        prompt: Conversation | Gap | list[str | list[int]],
        form: StructuredOutputsParams | None,
        *,
        add_special_tokens: bool = True,
        **more: Any,
    ) -> GenerationRequest:
        """`form` is what the dialect's own field asks for, and `more` goes to `SamplingParams`."""
        if self.structured_outputs:
            if form:
                message = "Give a response format or `structured_outputs`, not both."
                raise ApiError(message, "structured_outputs")
            form = self.structured_outputs.form()
        given = {name: x for name in _SAME_NAME if (x := getattr(self, name)) not in (None, {})}
        params = SamplingParams(**given, **more, structured_outputs=form)
        return GenerationRequest(prompt, params, self.stream, self.cache_salt, add_special_tokens)

    def form_renames(self, field: str = "response_format") -> dict[str, str]:
        """Blames the dialect's own field for a form that does not compile, if it gave the form."""
        return {} if self.structured_outputs else {"structured_outputs": field}

    @model_validator(mode="after")
    def _apply_llama_servers_fields(self) -> Self:
        self._take_synonym("repetition_penalty", "repeat_penalty")
        if not self.cache_prompt:  # No other request has this salt.
            self.cache_salt = secrets.token_hex(16)
        return self

    def _take_synonym(self, name: str, synonym: str) -> None:
        if synonym not in self.model_fields_set:
            return
        value = getattr(self, synonym)
        if name not in self.model_fields_set or getattr(self, name) is None:
            setattr(self, name, value)
        elif value not in (None, getattr(self, name)):
            raise fault(name, f"it differs from `{synonym}`. Give one of them.")


class ChoicesRequest(SampledRequest):
    """A request whose reply is a list of choices."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    max_tokens: TokenLimit = None
    n_predict: TokenLimit = None  # llama-server's.

    def form(self) -> StructuredOutputsParams | None:
        return self.response_format.form() if self.response_format else None

    @model_validator(mode="after")
    def _apply_n_predict(self) -> Self:
        self._take_synonym("max_tokens", "n_predict")
        return self


class TurnRequest(SampledRequest):
    """A request for the assistant's next turn: a chat's, or a response's."""

    refused = {"moderation": Refused("this server has no moderation model")}
    top_logprobs: Alternatives = 0
    parallel_tool_calls: bool = True

    # Labels: they do not change the reply.
    metadata: Annotated[dict[str, str], at_most(MAX_FIELDS)] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

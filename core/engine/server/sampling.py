"""From a request's fields to the engine's `SamplingParams`."""

from typing import Any

from engine.api import LenientJson, RequestOutputKind, SamplingParams, StructuredOutputsParams
from engine.server.errors import ApiError
from engine.server.protocol.sampling import ChoicesRequest

_SAME_NAME = (
    "n",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "stop_token_ids",
    "allowed_token_ids",
    "bad_words",
    "include_stop_str_in_output",
    "ignore_eos",
    "min_tokens",
    "skip_special_tokens",
)


def sampling_params(request: ChoicesRequest, **more: Any) -> SamplingParams:
    given = {name: value for name in _SAME_NAME if (value := getattr(request, name)) is not None}
    return SamplingParams(
        **given | more,
        logit_bias=request.logit_bias or None,
        output_kind=RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY,
    )


def answer_form(request: ChoicesRequest) -> StructuredOutputsParams | None:
    """The form that `response_format` or `structured_outputs` asks for."""
    format, given = request.response_format, request.structured_outputs
    if format and format.type != "text":
        if given:
            raise ApiError(
                "Give a response format or `structured_outputs`, not both.", "structured_outputs"
            )
        if format.json_schema and format.json_schema.schema_:
            kind = StructuredOutputsParams if format.json_schema.strict else LenientJson
            return kind(json=format.json_schema.schema_)
        return StructuredOutputsParams(json_object=True)
    if given is None:
        return None
    return StructuredOutputsParams(
        json=given.json_,
        json_object=given.json_object,
        regex=given.regex,
        choice=given.choice,
        grammar=given.grammar,
    )


def form_field(request: ChoicesRequest) -> str:
    """The field to blame for a grammar that does not compile."""
    if request.structured_outputs:
        return "structured_outputs"
    format = request.response_format
    return "response_format" if format and format.type != "text" else "tools"

"""The request models, held against the `openai` package's types."""

import pytest
from openai.types import (
    EmbeddingCreateParams,
    chat,
    completion_create_params,
    responses,
    shared_params,
)
from openai.types.chat import chat_completion_message_function_tool_call_param as calls
from openai.types.responses import response_create_params, response_input_item_param

from engine.server.dialects.openai import chat_body as our_chat
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completion_body import CompletionRequest
from engine.server.dialects.openai.embeddings import EmbeddingRequest
from engine.server.dialects.responses import body as our_responses
from engine.server.dialects.responses import tools_body
from engine.server.dialects.responses.body import ResponsesRequest
from engine.server.errors import ApiError
from engine.server.protocol import limits, sampling
from engine.server.protocol.json_text import read_json
from engine.server.protocol.tools import Function
from tests.support.chat import WEATHER, user

PAIRS = [
    (completion_create_params.CompletionCreateParamsStreaming, CompletionRequest),
    (chat.completion_create_params.CompletionCreateParamsStreaming, ChatRequest),
    (response_create_params.ResponseCreateParamsStreaming, ResponsesRequest),
    (chat.ChatCompletionAssistantMessageParam, our_chat.OpenAIMessage),
    (chat.ChatCompletionDeveloperMessageParam, our_chat.OpenAIMessage),
    (chat.ChatCompletionToolMessageParam, our_chat.OpenAIMessage),
    (chat.ChatCompletionUserMessageParam, our_chat.OpenAIMessage),
    (chat.ChatCompletionContentPartTextParam, our_chat.ContentPart),
    (chat.ChatCompletionContentPartImageParam, our_chat.ContentPart),
    (chat.chat_completion_content_part_image_param.ImageURL, our_chat.ImageUrl),
    (responses.ResponseInputImageParam, our_responses.Part),
    (EmbeddingCreateParams, EmbeddingRequest),
    (chat.ChatCompletionFunctionToolParam, our_chat.OpenAITool),
    (chat.ChatCompletionStreamOptionsParam, sampling.StreamOptions),
    (calls.ChatCompletionMessageFunctionToolCallParam, our_chat.OpenAICall),
    (shared_params.FunctionDefinition, Function),
    (shared_params.response_format_json_schema.JSONSchema, sampling.JsonSchema),
    (shared_params.Reasoning, our_responses.ReasoningOptions),
    (responses.EasyInputMessageParam, our_responses.MessageItem),
    (responses.FunctionToolParam, tools_body.FunctionTool),
    (responses.CustomToolParam, tools_body.CustomTool),
    (responses.NamespaceToolParam, tools_body.NamespaceTool),
    (responses.ResponseCustomToolCallParam, our_responses.CustomCallItem),
    (responses.ResponseCustomToolCallOutputParam, our_responses.CustomOutputItem),
    (response_input_item_param.ItemReference, our_responses.ItemReference),
    (responses.ResponseFormatTextJSONSchemaConfigParam, our_responses.TextFormat),
    (responses.ResponseFunctionToolCallParam, our_responses.FunctionCallItem),
    (responses.ResponseInputTextParam, our_responses.Part),
    (responses.ResponseOutputMessageParam, our_responses.MessageItem),
    (responses.ResponseOutputTextParam, our_responses.Part),
    (responses.ResponseReasoningItemParam, our_responses.ReasoningItem),
    (responses.ResponseTextConfigParam, our_responses.TextOptions),
    (response_input_item_param.FunctionCallOutput, our_responses.FunctionOutputItem),
]
# Ignored on purpose. A new field of OpenAI's has to be put on one side.
WITHOUT_EFFECT = {
    *("prediction", "service_tier", "store", "include_obfuscation", "web_search_options"),
    *("prompt_cache_breakpoint", "prompt_cache_options", "prompt_cache_retention"),
    *("access_programs", "background_options", "storage_routing", "experimental", "async"),
    *("summary", "generate_summary", "defer_loading", "max_tool_calls"),
    # Hints, which clients send unasked.
    *("verbosity", "output_schema", "image"),
    # A prompt that does not fit is refused.
    *("truncation", "context_management"),
}
LEAST = {
    CompletionRequest: {"prompt": "a"},
    ChatRequest: {"messages": user("a")},
    ResponsesRequest: {"input": "a"},
}


def refusal(model, **fields):
    with pytest.raises(ApiError) as caught:
        model.parse(LEAST[model] | fields)
    return caught.value


@pytest.mark.parametrize(("theirs", "ours"), PAIRS, ids=lambda kind: kind.__name__)
def test_every_openai_field_is_implemented_refused_or_without_effect(theirs, ours):
    known = {field.alias or name for name, field in ours.model_fields.items()}
    assert not known & set(ours.refused)
    assert set(theirs.__annotations__) - known - set(ours.refused) <= WITHOUT_EFFECT


@pytest.mark.parametrize("model", LEAST)
def test_refused_fields_are_named_unless_they_ask_for_nothing(model):
    for name, refused in model.refused.items():
        error = refusal(model, **{name: "something"})
        assert (error.param, error.code) == (name, "unsupported_parameter")
        for value in (None, *refused.harmless):
            assert model.parse(LEAST[model] | {name: value}) == model.parse(LEAST[model])


LONG = "a" * 300_000
STORED = {"type": "input_image", "file_id": "file-1"}
RESULT = {"type": "function_call_output", "output": "a"}
NESTED = {"type": "namespace", "name": "a", "tools": [{"type": "namespace", "name": "b"}]}
STRAY = {"type": "text", "text": "a", "image_url": {"url": "data:,"}}
AUDIO = {"input_audio": {"data": "", "format": "wav"}, "type": "input_audio"}


@pytest.mark.parametrize(
    ("model", "fields", "param", "words"),
    [
        (CompletionRequest, {"prompt": None, "PROMT": "a"}, "PROMT", "Did you mean 'prompt'?"),
        (CompletionRequest, {"prompt": None, "messages": []}, "messages", "/v1/chat/completions"),
        (CompletionRequest, {"max_tokens": -2}, "max_tokens", "greater than or equal to -1"),
        (CompletionRequest, {"max_tokens": 1, "n_predict": 2}, "max_tokens", "`n_predict`"),
        (CompletionRequest, {"repeat_penalty": 0}, "repeat_penalty", "greater than 0"),
        (CompletionRequest, {"mirostat": 2}, "mirostat", "not supported"),
        (ChatRequest, {"guided_json": {}}, "guided_json", '"structured_outputs": {"json"'),
        (CompletionRequest, {"prompt": None}, "prompt", "required"),
        (CompletionRequest, {"prompt": [1, -1]}, "prompt[1]", "greater than or equal to 0"),
        (CompletionRequest, {"prompt": [[1], [2, 2**40]]}, "prompt[1][1]", "less than"),
        (CompletionRequest, {"prompt": ["a"] * 17, "n": 128}, "prompt", "limit is 2,048"),
        (CompletionRequest, {"temperature": float("inf")}, "temperature", "finite"),
        (CompletionRequest, {"max_tokens": 10**400}, "max_tokens", "less than"),
        (CompletionRequest, {"logprobs": False}, "logprobs", "integer"),
        (CompletionRequest, {"temperature": "0.5"}, "temperature", "number"),
        (CompletionRequest, {"stream": "no"}, "stream", "boolean"),
        (CompletionRequest, {"max_tokens": 1.5}, "max_tokens", "integer"),
        (CompletionRequest, {"n": limits.MAX_N + 1}, "n", "128"),
        (CompletionRequest, {"logit_bias": {"a": 1}}, "logit_bias.a", "integer"),
        (CompletionRequest, {"logit_bias": {"1": 101}}, "logit_bias.1", "100"),
        (ChatRequest, {"messages": []}, "messages", "at least 1"),
        (ChatRequest, {"messages": ["a"]}, "messages[0]", "should be an object"),
        (ChatRequest, {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        (ChatRequest, {"messages": user([AUDIO])}, "messages[0].content[0].type", "input_audio"),
        (ChatRequest, {"top_logprobs": 2}, "top_logprobs", "`logprobs`"),
        (ChatRequest, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differs"),
        (ChatRequest, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type", "'custom'"),
        (ChatRequest, {"tools": [WEATHER] * 513}, "tools", "limit is 512"),
        (ChatRequest, {"tool_choice": "any"}, "tool_choice", "'required'"),
        (ChatRequest, {"tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        (ChatRequest, {"messages": user([STRAY])}, "messages[0].content[0].image_url", "not go"),
        (
            ChatRequest,
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema",
            "required",
        ),
        (ChatRequest, {"stop_token_ids": [1] * 5000}, "stop_token_ids", "limit is 1,024"),
        (ChatRequest, {"structured_outputs": {"regex": LONG}}, "structured_outputs.regex", "4096"),
        (
            ChatRequest,
            {"structured_outputs": {"grammar": LONG}},
            "structured_outputs.grammar",
            "262144",
        ),
        (
            ResponsesRequest,
            {"stream_options": {"continuous_usage_stats": True}},
            "stream_options.continuous_usage_stats",
            "not supported",
        ),
        (ResponsesRequest, {"input": [{"type": "mcp_call"}]}, "input[0]", "must be message"),
        (ResponsesRequest, {"input": [{"role": "user"}]}, "input[0].content", "required"),
        (ResponsesRequest, {"input": user([STORED])}, "input[0].content[0].file_id", "no files"),
        (ResponsesRequest, {"input": []}, "input", "at least 1"),
        (ResponsesRequest, {"input": [{"type": "item_reference"}]}, "input[0].id", "required"),
        (ResponsesRequest, {"input": [RESULT]}, "input[0].call_id", "required"),
        (ResponsesRequest, {"tools": [{"name": "a"}]}, "tools[0].type", "required"),
        (ResponsesRequest, {"tools": [{"type": ["a"]}]}, "tools[0].type", "string"),
        (ResponsesRequest, {"tools": [WEATHER]}, "tools[0].name", "required"),
        (ResponsesRequest, {"tools": [NESTED]}, "tools[0].tools[0].type", "'namespace'"),
        (ResponsesRequest, {"tool_choice": {"type": "mcp"}}, "tool_choice.type", "'mcp'"),
    ],
)
def test_a_fault_is_named_by_its_path(model, fields, param, words):
    error = refusal(model, **fields)
    assert (error.status, error.param) == (400, param)
    assert words in error.message


@pytest.mark.parametrize(
    "body",
    [b"", b'{"a": NaN}', b'{"a": "\\ud800"}', b'{"a": "\xff"}', b"[" * 202 + b"]" * 202],
    ids=["empty", "nan", "surrogate", "not utf-8", "deep"],
)
def test_what_is_not_strict_json_is_refused(body):
    with pytest.raises(ApiError, match="not valid JSON"):
        read_json(body)


def test_a_whole_number_may_be_written_either_way():
    request = CompletionRequest.parse({"prompt": "a", "max_tokens": 5.0, "temperature": 1})
    assert repr((request.max_tokens, request.temperature)) == "(5, 1.0)"


def test_a_body_with_a_bom_and_crlf_reads_as_the_clean_one():
    assert read_json(b'\xef\xbb\xbf\r\n{\r\n"a": 1}\r\n') == {"a": 1}


def test_a_million_bad_items_make_one_error():
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        CompletionRequest.model_validate({"prompt": [None] * 1_000_000})
    assert caught.value.error_count() == 4  # One for each form that a prompt can have.

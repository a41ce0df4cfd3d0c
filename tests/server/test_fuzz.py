"""Generated requests: from the server's own OpenAPI description, and chats that get further."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import openai
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests.support.chat import CLOCK, TEMPLATES, THINKER, WEATHER, chat_both_ways, function, user
from tests.support.pooling import save_tiny, write_modules
from tests.support.server import serve, wait_for

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "40"))
CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"


def test_the_examples_in_the_description_are_valid_and_work(in_process, coder, tmp_path):
    embedder = write_modules(save_tiny(tmp_path / "a", "BertModel"), Pooling={"a": 1})
    scorer = save_tiny(tmp_path / "b", "BertForSequenceClassification", num_labels=1)
    generating = ["/v1/completions", "/v1/chat/completions", "/v1/responses"]
    generating += ["/v1/messages", "/v1/messages/count_tokens", "/api/chat", "/api/generate"]
    routes = {
        coder: [*generating, "/infill", "/tokenize", "/detokenize", "/api/show"],
        embedder: ["/v1/embeddings", "/api/embed", "/api/embeddings"],
        scorer: ["/classify", "/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"],
    }
    for folder, paths in routes.items():
        with in_process(folder, max_model_len=48) as (client, _):
            description = client._client.get("/openapi.json").json()
            posts = {path for path, each in description["paths"].items() if "post" in each}
            assert posts == {path for own in routes.values() for path in own}
            for path in paths:
                operation = description["paths"][path]["post"]
                body = operation["requestBody"]["content"]["application/json"]
                schema = body["schema"] | {"components": description["components"]}
                jsonschema.validate(body["example"], schema)
                assert client._client.post(path, json=body["example"]).status_code == 200


@pytest.mark.slow
def test_no_generated_request_breaks_or_hangs_the_server(tiny_chat_llama, tmp_path):
    with serve(tiny_chat_llama, "--max-model-len", 64, "--kv-cache-memory-bytes", "16M") as server:
        run = subprocess.run(
            [
                *(Path(sys.executable).with_name("schemathesis"), "run"),
                *(f"{server.url}/openapi.json", "--checks", CHECKS, "--seed", "1"),
                *("--phases", "examples,fuzzing"),
                *("--max-examples", str(EXAMPLES)),
                *("--request-timeout", "60", "--suppress-health-check", "all"),
            ],
            cwd=tmp_path,
            env=os.environ | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        print(run.stdout[-3000:])
        assert run.returncode == 0, run.stdout[-6000:] + server.log[-3000:]
        wait_for(server.is_idle)
        metrics = server.metrics()
        print({name: count for name, count in metrics.items() if "http_requests" in name})
        assert metrics["engine_generation_tokens_total"] > 100  # It got past validation.
        assert 'File "' not in server.log


KEYWORDS = [
    "type",
    "properties",
    "items",
    "required",
    "enum",
    "anyOf",
    "$ref",
    "pattern",
    "minimum",
    "maxLength",
]
schemas = st.recursive(
    st.sampled_from(["object", "string", "#", "(a*)*b", 0, -1, 1e308, 2**70, True, None]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3)
    ),
    max_leaves=5,
)
ONE_CALL = {
    "messages": user("Hi"),
    "tools": [WEATHER],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "logit_bias": {6: 100},  # </think>
    "max_tokens": 200,
}
chats = st.fixed_dictionaries(
    {
        "messages": st.text(max_size=8).map(user),
        "seed": st.integers(0, 2**63),
        "temperature": st.sampled_from([1, 2, 1e-30]),
        "max_tokens": st.sampled_from([60, 25, 1, 0]),
        # The markers' tokens, and the end of the turn.
        "logit_bias": st.fixed_dictionaries(dict.fromkeys(range(2, 10), st.sampled_from([12, 9]))),
        "tools": st.sampled_from([[WEATHER, CLOCK], [WEATHER], []])
        | schemas.map(lambda schema: [function("odd", a=schema)]),
    },
    optional={
        "tool_choice": st.sampled_from(["required", "auto", "none"]),
        "parallel_tool_calls": st.booleans(),
        "n": st.just(2),
        "logprobs": st.just(True),
        "stop": st.lists(st.sampled_from(["e ", "Rom", "</t", "\n<", "\ufffd"]), max_size=2),
        "response_format": schemas.map(
            lambda schema: {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": {"items": schema, "type": "array"}},
            }
        ),
    },
)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["thinker", "llama3", "mistral"])
def test_any_chat_is_refused_or_the_same_streamed_and_whole(in_process, marked_llama, family):
    finishes = set()

    @settings(
        max_examples=EXAMPLES // 2, phases=[Phase.explicit, Phase.generate]
    )  # Shrinking takes minutes.
    @given(chats)
    @example(ONE_CALL)
    @example(ONE_CALL | {"max_tokens": 9})
    @example(ONE_CALL | {"tool_choice": "none", "logit_bias": {2: 100}})
    def check(request):
        try:
            reply = chat_both_ways(client, **request)
        except openai.BadRequestError as error:
            assert error.param in ("tools", "tool_choice", "response_format")  # noqa: PT017
            return
        tools = {tool["function"]["name"]: tool["function"] for tool in request["tools"]}
        for choice in reply.choices:
            finishes.add(choice.finish_reason)
            for call in choice.message.tool_calls if choice.finish_reason == "tool_calls" else ():
                arguments = json.loads(call.function.arguments)
                if call.function.name != "odd":
                    jsonschema.validate(arguments, tools[call.function.name]["parameters"])

    with in_process(marked_llama, TEMPLATES.get(family, THINKER)) as (client, _):
        check()
    assert finishes == {"stop", "length", "tool_calls"}

"""Each family's tool format, and reasoning, from request to reply on a tiny model."""

import json

import openai
import pytest

from tests.support.chat import CLOCK, TEMPLATES, THINKER, WEATHER, chat_both_ways, user
from tests.support.template_kinds import KINDS, with_efforts


def prompt_of(client, llm, **request):
    reply = client.post("http://testserver/tokenize", body=request, cast_to=object)
    return llm.get_tokenizer().decode(reply["tokens"])


@pytest.mark.parametrize(
    ("family", "marker"),
    [
        ("hermes", "<tool_call>"),
        ("llama3", "<|python_tag|>"),
        ("mistral", "[TOOL_CALLS]"),
        ("mistral_args", "[TOOL_CALLS]"),
    ],
)
def test_a_model_calls_in_its_own_format_and_gets_the_results(
    in_process, marked_llama, family, marker
):
    with in_process(marked_llama, TEMPLATES[family]) as (client, llm):
        eager = {llm.get_tokenizer().convert_tokens_to_ids(marker): 100}
        request = {"messages": user("Hi"), "tools": [WEATHER], "logit_bias": eager}
        [choice] = chat_both_ways(client, **request, parallel_tool_calls=False).choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        [call] = choice.message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) in [{"city": "Paris"}, {"city": "Rome"}]

        other = {"id": "call_from_elsewhere", "function": {"name": "get_time", "arguments": "{}"}}
        history = [
            *user("Hi"),
            {"role": "assistant", "tool_calls": [call.to_dict(), other]},
            {"role": "tool", "tool_call_id": call.id, "content": "sunny"},
            {"role": "tool", "tool_call_id": other["id"], "content": "noon"},
        ]
        prompt = prompt_of(client, llm, messages=history, tools=[WEATHER, CLOCK])
        tools, turns = prompt.split("\n", 1)
        assert json.loads(tools.removeprefix("Tools: ")) == [WEATHER, CLOCK]
        assert json.dumps(json.loads(call.function.arguments)) in turns
        assert turns.index("get_weather") < turns.index("sunny") < turns.index("noon")
        assert turns.index("get_time") < turns.index("noon")


def test_reasoning_is_split_counted_and_sent_back(in_process, marked_llama):
    with in_process(marked_llama, THINKER) as (client, llm):
        # The penalty wears " so" down until the reasoning ends.
        so, end = llm.get_tokenizer().convert_tokens_to_ids(["Ġso", "</think>"])
        steer = {"logit_bias": {so: 100, end: 85}, "frequency_penalty": 2}
        form = {"structured_outputs": {"choice": ["yes", "no"]}}
        reply = chat_both_ways(client, messages=user("Hi"), extra_body=steer | form)
        message = reply.choices[0].message
        words = message.reasoning_content.split()
        assert set(words) == {"so"}
        assert message.content in ("yes", "no")
        assert reply.usage.completion_tokens_details.reasoning_tokens == len(words) + 1

        with client.responses.stream(
            model="m", input="Hi", temperature=0, max_output_tokens=60, extra_body=steer | form
        ) as stream:
            deltas = [e.delta for e in stream if e.type == "response.reasoning_text.delta"]
            response = stream.get_final_response()
        assert response.output[0].content[0].text == "".join(deltas) == message.reasoning_content
        assert response.output_text == message.content
        assert response.usage.output_tokens_details.reasoning_tokens == len(words) + 1

        history = [*user("Hi"), message.to_dict(), *user("Why?")]
        assert f"(after {message.reasoning_content})" in prompt_of(client, llm, messages=history)
        again = client.responses.create(
            model="m", input=[*user("Hi"), *response.output, *user("Why?")], max_output_tokens=1
        )
        expected = prompt_of(client, llm, messages=history)
        assert again.usage.input_tokens == len(llm.get_tokenizer().encode(expected))

        plain = chat_both_ways(client, messages=user("Hi"), reasoning_effort="none", max_tokens=3)
        assert plain.choices[0].message.content
        assert not hasattr(plain.choices[0].message, "reasoning_content")


def test_a_reasoning_parser_of_vllms_needs_no_sign_in_the_template(in_process, tiny_chat_llama):
    template = "{{ messages[0].content }}<think>"
    with in_process(tiny_chat_llama, template, {"reasoning_parser": "qwen3"}) as (client, _):
        reply = client.chat.completions.create(model="m", messages=user("Hi"), max_tokens=3)
    assert reply.choices[0].message.reasoning
    assert not reply.choices[0].message.content


def test_reasoning_effort_is_ignored_by_a_model_with_no_setting_for_it(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama, server={"tool_call_parser": "qwen3_coder"}) as (client, _):
        request = {"model": "m", "messages": user("Hi"), "max_tokens": 3, "temperature": 0}
        plain = client.chat.completions.create(**request)
        eager = client.chat.completions.create(**request, reasoning_effort="high")
    assert eager.choices == plain.choices


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xml", "channels"])
def test_a_demanded_call_comes_in_the_templates_format(in_process, marked_llama, kind):
    with in_process(marked_llama, KINDS[kind]) as (client, _):
        named = {"type": "function", "function": {"name": "get_time"}}
        request = {"tools": [WEATHER, CLOCK], "tool_choice": named, "reasoning_effort": "none"}
        [choice] = chat_both_ways(client, messages=user("Hi"), **request, max_tokens=200).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [call] = choice.message.tool_calls
    assert json.loads(call.function.arguments) in [{"hours": 12}, {"hours": 24}]


def test_a_template_saved_on_windows_gives_the_clean_prompt(in_process, tiny_chat_llama):
    prompts = []
    for template in (THINKER, "\ufeff" + THINKER.replace("\n", "\r\n") + "\r\n\r\n"):
        with in_process(tiny_chat_llama, template) as (client, llm):
            prompts.append(prompt_of(client, llm, messages=user("Hi")))
    assert prompts[0] == prompts[1]


def test_a_template_that_refuses_a_chat_fails_that_request(in_process, tiny_chat_llama):
    template = "{{ messages and raise_exception('Roles must alternate') }}"
    with in_process(tiny_chat_llama, template) as (client, _):
        with pytest.raises(openai.BadRequestError, match="Roles must alternate"):
            client.chat.completions.create(model="m", messages=user("Hi"))
        assert client.completions.create(model="m", prompt="Hi", max_tokens=1).choices


def test_the_server_gives_the_template_that_effort(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama, with_efforts("low", "high")) as (client, _):
        request = {"model": "m", "messages": user("Hi"), "max_tokens": 1}
        reply = client.chat.completions.create(**request, reasoning_effort="medium")
    assert reply.usage.completion_tokens == 1

"""Requests, templates and stream handling that the server's tests share."""

from openai.lib.streaming.chat import ChatCompletionStreamState


def function(name, description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def user(text):
    return [{"role": "user", "content": text}]


QWEN_INFILL = [f"<|fim_{role}|>" for role in ("prefix", "suffix", "middle", "pad")]
QWEN_INFILL += ["<|repo_name|>", "<|file_sep|>"]
WEATHER = function("get_weather", "Get a city's weather", city={"enum": ["Paris", "Rome"]})
CLOCK = function("get_time", "Get the time", hours={"enum": [12, 24]})

# Small templates with the markers and the demands of each family's own.
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
)
_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"


def _template(call, check="", ending=""):
    calls = check + "{% for c in m.tool_calls %}" + call + "{% endfor %}"
    return _TOOLS + _TURNS.replace("CALLS", calls) + "<|im_start|>assistant\n" + ending


_NINE = "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
TEMPLATES = {
    "hermes": _template("<tool_call>\n{{ c.function | tojson }}\n</tool_call>"),
    "llama3": _template(
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
        "{# <|start_header_id|> #}{% if m.tool_calls | length > 1 %}"
        "{{ raise_exception('one call at a time') }}{% endif %}",
    ),
    "mistral": _template(_NINE + "[TOOL_CALLS][{{ c.function | tojson }}]"),
    "mistral_args": _template(
        _NINE + "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    ),
}
THINKER = _template(
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
    "{% if m.reasoning_content %} (after {{ m.reasoning_content }}){% endif %}",
    "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}",
)

_OPENING = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% if has_system %}[system]{{ messages[0].content }}{% endif %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)
_TAKE_TURNS = (
    "{% for m in SPEAKERS %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Take turns.') }}{% endif %}{% endfor %}"
)
_SAID = "[{{ m.role }}]{{ m.content }}"
_CALLED = "{% for c in CALLS %}[call]{{ c.function.arguments | tojson }}{% endfor %}"
_ENDING = "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
# Templates that refuse or drop messages in the ways that published ones do.
DEMANDING = {
    # As Gemma 3.
    "alternating": _OPENING
    + _TAKE_TURNS.replace("SPEAKERS", "turns")
    + ("{% for m in turns %}" + _SAID + _ENDING),
    # As Gemma 2.
    "no system": _TAKE_TURNS.replace("SPEAKERS", "messages")
    + ("{% for m in messages %}" + _SAID + _ENDING),
    # As Mistral: calls and results do not count as turns, and a call hides its message's text.
    "calls apart": _TOOLS
    + _OPENING
    + _TAKE_TURNS.replace("SPEAKERS", "turns if m.role != 'tool' and not m.tool_calls")
    + "{% for m in turns %}{% if m.tool_calls %}"
    + _CALLED.replace("CALLS", "m.tool_calls")
    + ("{% else %}" + _SAID + "{% endif %}" + _ENDING),
    # As gpt-oss: a later system message, and all calls but the first, vanish.
    "forgetful": _TOOLS
    + _OPENING
    + "{% for m in turns if m.role in ('user', 'assistant', 'tool') %}"
    + (_SAID + _CALLED.replace("CALLS", "(m.tool_calls or [])[:1]") + _ENDING),
}


def gist(completion):
    """What must be the same, streamed or not."""
    return [
        (
            choice.index,
            choice.finish_reason,
            choice.message.content,
            getattr(choice.message, "reasoning_content", None),
            [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
            choice.logprobs and [entry.token for entry in choice.logprobs.content],
        )
        for choice in completion.choices
    ], (
        completion.usage.prompt_tokens,
        completion.usage.completion_tokens,
        completion.usage.completion_tokens_details.reasoning_tokens,
    )


def chat_both_ways(client, **request):
    """The unstreamed reply, having checked that the client gathers the same from a stream."""
    request = {"model": "m", "temperature": 0, "max_tokens": 60} | request
    whole = client.chat.completions.create(**request)
    type(whole).model_validate(whole.to_dict())
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    ):
        type(chunk).model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    streamed = gist(state.current_completion_snapshot)
    assert streamed == gist(whole), (streamed, gist(whole))
    return whole

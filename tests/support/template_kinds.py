"""A small chat template for each way in which models write reasoning, content and calls."""

_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
_OFF = "{% if enable_thinking is false %}"
NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"


def template(calls, *, reasoning=("", ""), key="reasoning_content", content="", prompt=""):
    start, end = reasoning
    thought = "{% if m.KEY %}" + start + "{{ m.KEY }}" + end + "{% endif %}" if end else ""
    return (
        _TOOLS
        + "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}"
        + ("{% if m.role == 'assistant' %}" + thought.replace("KEY", key))
        + (content or "{{ m.content }}")
        + ("{% if m.tool_calls %}" + calls + "{% endif %}")
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
        + ("{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}")
    )


def each_call(body, between=""):
    last = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for c in m.tool_calls %}" + body + last + "{% endfor %}"


def each_argument(body, between=""):
    last = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for k, v in c.function.arguments.items() %}" + body + last + "{% endfor %}"


_BARE_KEYS = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is iterable %}[{% for i in v %}{{ show(i) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED_TAGS = (
    "{% macro show(v) %}{% if v is mapping %}{% for k in v %}<|x|><{{ k }}>{{ show(v[k]) }}"
    "<|x|></{{ k }}>{% endfor %}{% elif v is iterable and v is not string %}{% for i in v %}"
    "<|x|><item>{{ show(i) }}<|x|></item>{% endfor %}{% else %}" + TEXT_OR_JSON + "{% endif %}"
    "{% endmacro %}"
)
_NEXT = "<|end|><|next|>"
_NO_THOUGHT = _OFF + "to=self<|say|>" + _NEXT + "{% endif %}"
_HARMONY = (
    _TOOLS + "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% if m.tool_calls %}{% set c = m.tool_calls[0] %}"
    f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|return|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

KINDS = {
    "json": template(
        each_call("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", "{{ '\\n' }}"),
        reasoning=("<think>\n", "\n</think>\n\n"),
    ),
    "json array with ids": template(
        "[RUN]["
        + each_call(
            f'{{"n": {{{{ loop.index }}}}, "use": "{NAME}", "with": {JSON}, '
            + '"id": "{{ c.id }}"}',
            ", ",
        )
        + "]",
        reasoning=("[PLAN]", "[/PLAN]"),
        key="thinking",
    ),
    "bare json": template(
        each_call(f'{{"name": "{NAME}", "parameters": {JSON}}}', "; "),
        content="{{ '' if m.tool_calls else m.content }}",
    ),
    "arguments as text": template(
        each_call("<|do|>{{ c.function.name + ' ' + c.function.arguments }}")
    ),
    "xml": template(
        each_call(
            f"<tool_call>\n<use={NAME}>\n"
            + each_argument("<arg={{ k }}>\n" + TEXT_OR_JSON + "\n</arg>\n")
            + "</use>\n</tool_call>"
        ),
        reasoning=("<think>\n", "\n</think>\n"),
        prompt="<think>\n" + _OFF + "</think>\n{% endif %}",
    ),
    "xml with types": template(
        "<|calls|>"
        + each_call(
            f'<use name="{NAME}">'
            + each_argument('<arg name="{{ k }}" text="{{ v is string }}">{{ v }}</arg>')
            + "</use>"
        )
        + "<|/calls|>"
    ),
    "nested tags": _NESTED_TAGS
    + template(
        each_call(f'<|call|x|><use name="{NAME}">' + "{{ show(c.function.arguments) }}<|x|></use>")
    ),
    "python": template(
        "<|py|>["
        + each_call(NAME + "(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", ", ")
        + "]<|/py|>"
    ),
    "python without escapes": template(
        "<|py|>"
        + each_call(
            NAME
            + "("
            + each_argument('{{ k }}={{ "\'" ~ v ~ "\'" if v is string else v }}', ", ")
            + ")",
            "; ",
        )
    ),
    "bare keys": _BARE_KEYS
    + template(each_call(f"<|do|>use:{NAME}" + "{{ show(c.function.arguments) }}<|done|>")),
    "channels": template(
        "{% if m.content %}" + _NEXT + "{% endif %}" + each_call(f"to={NAME}<|say|>{JSON}", _NEXT),
        reasoning=("to=self<|say|>", _NEXT),
        key="reasoning",
        content=_NO_THOUGHT + "{% if m.content %}to=user<|say|>{{ m.content }}{% endif %}",
        prompt=_NO_THOUGHT,
    ),
    "harmony": _HARMONY,
    "calls not shown": "{# <|tool_call_start|> #}" + template(""),
}


def with_efforts(*efforts):
    """A template that refuses any other `reasoning_effort`."""
    check = f"reasoning_effort is defined and reasoning_effort not in {list(efforts)}"
    return "{% if " + check + " %}{{ raise_exception('No') }}{% endif %}" + KINDS["json"]

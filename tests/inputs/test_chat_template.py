import json

import pytest

from engine import EngineError, RequestError
from engine.inputs import jinja_sandbox
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.chat_template import ChatTemplate, load_chat_template
from engine.models.checkpoint.checkpoint import Checkpoint
from tests.support.tiny_tokenizer import CHATML

RICH = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% if tools %}
    {% for tool in tools %}
Tool: {{ tool | tojson(indent=2) }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
[{{ state.turns }} {{ message.role }}] {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[{{ mood }} in {{ strftime_now('%C') }}]{% endif %}
"""  # noqa: E501
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "<b> & 'x'"}}]
CALL = {"type": "function", "function": {"name": "météo", "arguments": {"z": 1, "a": "é"}}}
PLAIN = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "{{ 7 * 7 }} {% raw %} é😀"},
    {"role": "assistant", "content": "It is "},
]
WITH_CALL = [
    PLAIN[1],
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "fine"},
]
MODES = [
    {"add_generation_prompt": True},
    {"add_generation_prompt": False},
    {"add_generation_prompt": False, "continue_final_message": True},
]


def load(folder, override=None):
    return load_chat_template(Checkpoint(folder), {"bos_token": "<s>"}, override and str(override))


@pytest.mark.parametrize("mode", MODES)
def test_the_models_template_equals_transformers(tiny_chat_llama, tokenizer, hf_tokenizer, mode):
    template = load_chat_template(Checkpoint(tiny_chat_llama), tokenizer.named_tokens, None)
    for messages in (PLAIN, PLAIN[1:]):
        expected = hf_tokenizer.apply_chat_template(messages, **mode)["input_ids"]
        prompt = ChatPrompts(template, tokenizer, False).prompt(messages, **mode)
        assert tokenizer.encode(prompt["prompt"], False) == expected


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("messages", "tools"), [(PLAIN[1:], None), (WITH_CALL, TOOLS)])
def test_a_template_with_tools_equals_transformers(tokenizer, hf_tokenizer, messages, tools, mode):
    expected = hf_tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=RICH, tokenize=False, mood="glad", **mode
    )
    template = ChatTemplate(RICH, tokenizer.named_tokens)
    prompt = ChatPrompts(template, tokenizer, False).prompt(
        messages, tools, {"mood": "glad"}, **mode
    )
    assert prompt["prompt"] == expected


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + RICH, RICH.replace("\n", "\r\n"), f"\n\n{RICH}\n \n", RICH.rstrip()],
    ids=["bom", "crlf", "blank lines", "no final newline"],
)
def test_a_template_file_gives_the_clean_result_however_it_was_saved(tmp_path, saved):
    (tmp_path / "mine.jinja").write_bytes(saved.encode())
    clean = ChatTemplate(RICH, {"bos_token": "<s>"})
    assert load(tmp_path, tmp_path / "mine.jinja").render(PLAIN) == clean.render(PLAIN)


def test_template_files_win_over_the_config_and_tools_pick_their_own(tmp_path):
    def source(name):
        return name + " {{ messages | length }}{{ tools | length if tools }}"

    assert load(tmp_path) is None
    stored = [{"name": name, "template": source(name)} for name in ("default", "tool_use")]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
    assert load(tmp_path).render(PLAIN) == "default 3"
    assert load(tmp_path).render(PLAIN, tools=TOOLS) == "tool_use 31"
    (tmp_path / "chat_template.jinja").write_text(source("file"))
    assert load(tmp_path).render(PLAIN) == "file 3"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (RICH.encode("utf-16"), "UTF-8"),
        (b"", "not a chat template"),
        (b"{{ messages }}\n{% if %}", "line 2"),
        (b"{{ messages | nonsense }}", "nonsense"),
    ],
    ids=["missing", "utf-16", "empty", "syntax", "filter"],
)
def test_a_bad_template_file_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "mine.jinja").write_bytes(content)
    with pytest.raises(EngineError, match=message):
        load(tmp_path, tmp_path / "mine.jinja")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_may_refuse_and_is_sandboxed(source, message):
    with pytest.raises(RequestError, match=message):
        ChatTemplate(source, {}).render(PLAIN)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(100000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% for n in [60] recursive %}{{ loop([n - 1, n - 1]) if n }}{% endfor %}",
    ],
    ids=["loops", "macro", "recursive loop"],
)
def test_a_template_that_would_never_end_is_stopped(monkeypatch, source):
    monkeypatch.setattr(jinja_sandbox, "MAX_CPU_SECONDS", 0.02)
    with pytest.raises(RequestError, match=r"more than 0\.02 s.*--chat-template"):
        ChatTemplate(source, {}).render(PLAIN)


@pytest.mark.parametrize(
    "expression", ["9 ** 99999", "'a' * 10**8", "n * [0]", "2**9999 * 2**9999", "2 ** n"]
)
def test_a_huge_product_or_power_is_refused(expression):
    template = ChatTemplate("{{ (" + expression + ") is none }}", {})
    with pytest.raises(RequestError, match="too large"):
        template.render(PLAIN, chat_template_kwargs={"n": 2**26 + 1})


def test_ordinary_products_and_powers_are_as_pythons():
    source = "{{ ['=' * 3, 2 * [0], 6 * 7, 0.5 * 3, 2 ** 10, 2 ** -1, 1 ** 99999] }}"
    assert ChatTemplate(source, {}).render(PLAIN) == "['===', [0, 0], 42, 1.5, 1024, 0.5, 1]"


@pytest.mark.parametrize(
    "source",
    ["{{ tools | tojson(indent=4) | length }}", "{% for _ in range(99) %}{{ tools }}{% endfor %}"],
)
def test_a_small_request_cannot_make_a_huge_text(monkeypatch, source):
    monkeypatch.setattr(jinja_sandbox, "MAX_CHARS", 10_000)
    nested = json.loads("[" * 50 + "0," * 100 + "0" + "]" * 50)
    with pytest.raises(RequestError, match="more than 10,000 characters"):
        ChatTemplate(source, {}).render(PLAIN, tools=[{"parameters": nested}])


@pytest.mark.parametrize(
    ("messages", "options", "param"),
    [
        ([], {}, "messages"),
        ("hello", {}, "messages"),
        ([{"content": "no role"}], {}, "messages"),
        ([{"role": "user", "content": "\ud800"}], {}, "messages"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages"),
        ([{"role": "assistant", "tool_calls": "f"}], {}, "messages"),
        (PLAIN, {"tools": TOOLS}, "tools"),
        (PLAIN, {"chat_template_kwargs": '{"a": 1}'}, "chat_template_kwargs"),
        (PLAIN, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_conversation_names_its_argument(tokenizer, messages, options, param):
    with pytest.raises(RequestError) as caught:
        ChatPrompts(ChatTemplate(CHATML, {}), tokenizer, False).prompt(messages, **options)
    assert caught.value.param == param


def test_a_malformed_list_of_templates_is_named(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": [RICH]}))
    with pytest.raises(EngineError, match="needs a name and a template"):
        load_chat_template(Checkpoint(tmp_path), {}, None)

"""The grammars of tool calls and reasoning, run by llguidance on real tokens."""

import json
from itertools import permutations

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from engine.api import RequestError
from engine.api import StructuredOutputsParams as Form
from engine.grammar.compose import compiling_grammar
from engine.grammar.reply import Calls, reply_grammar
from engine.grammar.reply_format import THINK, ReplyFormat, ToolFormat
from engine.inputs.conversation import ToolSpec
from engine.outputs.formats.written import HERMES, LLAMA3, MISTRAL
from tests.support.chat import CLOCK, WEATHER, function

END = 2
_NAMED = ("[TOOL_CALLS]«name»[ARGS]",)
MISTRAL_ARGS = ToolFormat("mistral", _NAMED, _NAMED, _NAMED, "")
PARIS = '{"name": "get_weather", "arguments": {"city": "Paris"}}'
NOON = '{"name": "get_time", "arguments": {"hours":12}}'
CALL = f"<tool_call>\n{PARIS}\n</tool_call>"
BARE = PARIS.replace("arguments", "parameters")
TWO_CALLS = [
    (HERMES, f"{CALL}\n<tool_call>\n{NOON}\n</tool_call>"),
    (LLAMA3, f"{BARE}; {NOON.replace('arguments', 'parameters')}"),
    (LLAMA3, f"<|python_tag|>{BARE}; {BARE}"),
    (LLAMA3, f'{{"type": "function", {BARE[1:]}; {BARE}'),
    (MISTRAL, f"[TOOL_CALLS] [{PARIS}, {NOON}]"),
    (MISTRAL, f"[TOOL_CALLS][{PARIS}, {NOON}]"),
    (
        MISTRAL_ARGS,
        '[TOOL_CALLS]get_weather[ARGS]{"city": "Paris"}[TOOL_CALLS]get_time[ARGS]{"hours": 24}',
    ),
]


@pytest.fixture(scope="module", params=["tiny_chat_llama", "marked_llama"])
def accepts(request):
    """Whether the masks allow a whole reply. Markers are spelt out, or tokens of their own."""
    path = request.getfixturevalue(request.param) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=END)
    added = tokenizer.get_added_tokens_decoder().items()
    tokens = {token.content: id for id, token in added}
    written = {}

    def accepts(text, format=None, thinking="over", form=None, tools=(WEATHER, CLOCK), **options):
        functions = [ToolSpec(**tool["function"]) for tool in tools]
        options = {"required": False, "parallel": True} | options
        calls = format and Calls(functions, **options)
        reply = ReplyFormat(format or HERMES, THINK)
        composed = reply_grammar(reply, tokens, thinking, calls, form)
        if (grammar := written.get(repr(composed))) is None:
            grammar = written[repr(composed)] = compiling_grammar(composed)
        # The model's own choice of tokens must not matter here.
        grammar = grammar.replace("%llguidance {}", '%llguidance {"no_forcing": true}', 1)
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        for token in [*tokenizer.encode(text).ids, END]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return not matcher.is_error()

    return accepts


@pytest.mark.parametrize(("format", "text"), TWO_CALLS)
@pytest.mark.parametrize("required", [False, True])
def test_calls_are_held_to_the_tools(accepts, format, text, required):
    assert accepts(text, format, required=required)
    assert not accepts(text, format, required=required, parallel=False)
    assert not accepts(text.replace("Paris", "Oslo"), format, required=required)
    assert not accepts(text.replace('"Paris"', '"Paris", "x": 1'), format, required=required)
    assert not accepts(text + " Done.", format, required=required)
    assert accepts("No call: {a < b}.", format, required=required) != required


def test_text_may_come_before_a_call(accepts):
    assert accepts(f"Let me look.\n{CALL}", HERMES)
    assert not accepts(f"Let me look.\n{CALL.replace('get_weather', 'other')}", HERMES)


def test_llama_may_answer_in_json(accepts):
    assert accepts('{"name": "Ann"}', LLAMA3)


@pytest.mark.parametrize(("thinking", "start"), [("possible", "<think>\n"), ("open", "")])
def test_reasoning_is_free_and_what_follows_is_not(accepts, thinking, start):
    thought = f"{start}Paris or Oslo?\n</think>\n\n"
    for required in (False, True):
        assert accepts(thought + CALL, HERMES, thinking, required=required)
        assert not accepts(
            thought + CALL.replace("Paris", "x"), HERMES, thinking, required=required
        )
    assert accepts(thought + "Sunny.", HERMES, thinking)
    assert accepts(CALL, HERMES, thinking, required=True) == (thinking == "possible")
    for form, good in [
        (Form(json={"type": "integer"}), "12"),
        (Form(json_object=True), '{"a": 1}'),
        (Form(regex=r"\d/\w"), "1/é"),
        (Form(choice=["yes", "no"]), "no"),
        (Form(grammar='root ::= "a"+'), "aaa"),
        (Form(grammar='start: "b"+'), "bb"),
    ]:
        assert accepts(thought + good, None, thinking, form)
        assert not accepts(thought + "other", None, thinking, form)


def test_a_reply_with_tools_and_a_schema_is_a_call_or_the_schema(accepts):
    form = Form(json_object=True)
    assert accepts(CALL, HERMES, form=form)
    assert accepts('{"a": 1}', HERMES, form=form)
    assert not accepts("Sunny.", HERMES, form=form)


def test_only_a_strict_tool_fails_for_a_keyword_that_cannot_be_enforced(accepts):
    tool = function("f", a={"type": "array", "uniqueItems": True})
    call = '<tool_call>\n{"name": "f", "arguments": {"a": [1]}}\n</tool_call>'
    assert accepts(call, HERMES, tools=[tool])
    tool["function"]["strict"] = True
    with pytest.raises(RequestError, match=r"tool 'f' is strict.*uniqueItems"):
        accepts(call, HERMES, tools=[tool])


@pytest.mark.parametrize("pattern", [r"^(?!\.)[a-z]+$", r"(?<=a)b", r"^(a)\1$", r"\bab\b"])
@pytest.mark.slow
def test_only_a_strict_tool_fails_for_a_pattern_that_is_not_regular(accepts, pattern):
    text = {"type": "string"}
    tool = function("f", a={"anyOf": [text | {"pattern": pattern}]}, b=text | {"pattern": "^b$"})
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "ab", "b": "b"}}\n</tool_call>'
    assert accepts(call, HERMES, tools=[tool])
    assert not accepts(call.replace('"b"}', '"c"}'), HERMES, tools=[tool])
    tool["function"]["strict"] = True
    with pytest.raises(RequestError, match="tool 'f'"):
        accepts(call, HERMES, tools=[tool])


def test_a_grammar_saved_on_windows_works_after_reasoning(accepts):
    form = Form(grammar='\ufeffroot ::= a\r\na ::= "a"\r\n')
    assert accepts("So.</think>a", None, "open", form)


def calling(arguments):
    return f'<tool_call>\n{{"name": "f", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


def tool_with(parameters, strict=False):
    return {
        "type": "function",
        "function": {"name": "f", "parameters": parameters, "strict": strict},
    }


@pytest.mark.parametrize("strict", [False, True])
def test_arguments_may_come_in_any_order(accepts, strict):
    span = {"properties": {"start": {"type": "integer"}, "end": {"type": "integer"}}}
    properties = {
        "limit": {"type": "integer"},
        "path": {"type": "string"},
        "spans": {"items": span},
    }
    tools = [tool_with({"properties": properties, "required": ["path"]}, strict)]
    arguments = {"limit": 3, "path": "a", "spans": [{"end": 2, "start": 1}]}
    for order in permutations(arguments.items()):
        assert accepts(calling(dict(order)), HERMES, tools=tools)
    assert not accepts(calling({"limit": 3}), HERMES, tools=tools)
    assert not accepts(calling(arguments | {"spans": [{"end": "2"}]}), HERMES, tools=tools)
    assert not accepts(calling(arguments).replace('"limit": 3', '"path": "b"'), HERMES, tools=tools)


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
# A property's schema, a value that fits it, and one that what is left of the schema rules out.
AWKWARD = [
    (TEXT | {"pattern": r"^[a-z[\]]+$", "maxLength": 4}, "a[]", "abcde"),
    (TEXT | {"pattern": r"^[^\0]+$"}, "a", 1),
    (TEXT | {"pattern": r"^{[a-z]+}$"}, "{a}", 1),
    (TEXT | {"pattern": "a?" * 5000}, "a", 1),
    (TEXT | {"maxLength": 9007199254740991, "minLength": 2}, "ab", "a"),
    (TEXT | {"format": "path", "description": "Long. " * 50_000}, "a", 1),
    (WHOLE | {"minimum": -(2**63), "maximum": 2**63 - 1}, -5, 0.5),
    ({"type": "number", "minimum": 0, "maximum": 1e20}, 2.5, -1),
    ({"type": "object", "properties": {"b": WHOLE}, "required": None}, {"b": 1}, {"b": "1"}),
    ({"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE}, {"b": 1}, {"b": ""}),
    (
        {"type": "object", "patternProperties": {"(?!a)": WHOLE}, "additionalProperties": False},
        {"b": 1},
        1,
    ),
    (TEXT | {"required": True, "enum": []}, "a", 1),
    ({"type": "any", "enum": [1, 2]}, 2, 3),
    (WHOLE | {"$ref": "#/nowhere"}, 1, "1"),
    (WHOLE | {"$ref": "other.json"}, 1, "1"),
    ({"type": "array", "items": "string", "minItems": 1}, [1], []),
]


def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced(accepts):
    properties = {f"p{n}": schema for n, (schema, _, _) in enumerate(AWKWARD)}
    tools = [tool_with({"properties": properties, "required": None})]
    for n, (_, good, bad) in enumerate(AWKWARD):
        assert accepts(calling({f"p{n}": good}), HERMES, tools=tools), n
        assert not accepts(calling({f"p{n}": bad}), HERMES, tools=tools), n


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "array"},
        {"$ref": "#"},
        {"properties": {"a": WHOLE | {"minimum": 2, "maximum": 1}}, "required": ["a"]},
        {"properties": {"a": json.loads('{"items":' * 90 + "{}" + "}" * 90)}},
        {"properties": {"a": {"enum": list(range(100_000))}}},
        {"properties": {"a": {"allOf": [{"anyOf": [{"required": ["b"]}, WHOLE]}] * 40}}},
    ],
    ids=["no object", "endless", "contradiction", "deep", "large", "explosive"],
)
def test_a_hopeless_schema_frees_its_own_tool_and_no_other(accepts, parameters):
    tools = [tool_with(parameters), WEATHER]
    assert accepts(calling({"a": 1}), HERMES, tools=tools)
    assert accepts(CALL, HERMES, tools=tools)
    assert not accepts(CALL.replace("Paris", "Oslo"), HERMES, tools=tools)


def test_a_tool_may_have_thousands_of_optional_arguments(accepts):
    tools = [tool_with({"properties": {f"p{n}": WHOLE for n in range(3000)}, "required": ["p900"]})]
    assert accepts(calling({"p2999": 1, "p900": 2, "p0": 3}), HERMES, tools=tools)
    assert not accepts(calling({"p2999": 1, "p0": 3}), HERMES, tools=tools)
    assert not accepts(calling({"p900": 2, "p2999": "1"}), HERMES, tools=tools)

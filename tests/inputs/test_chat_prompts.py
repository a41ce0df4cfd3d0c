"""Every message reaches the prompt, and none of it becomes a control token."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from engine import RequestError
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.chat_template import ChatTemplate
from engine.inputs.message_rewrites import EXAMPLE_TOOL, example
from engine.inputs.tokenizer import unquoted
from tests.support.chat import DEMANDING, user
from tests.support.vocabularies import KINDS, loaded

USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
IN_REPLIES = ["<think>", "</think>", "<tool_call>", "<|box|>"]
CONTROLS = [USER, ASSISTANT, RESULT, END_RESULT, "#END", *IN_REPLIES]
ORDINARY = ["<table>", "\n\n", "Zürich"]
# Like DeepSeek's and Qwen's, its markers are added tokens that are not special.
MARKED = (
    "{{ note }}{{ tools or '' }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content.replace('/quick', '') }}"
    f"{{% elif m.role == 'user' %}}{USER}{{{{ m.name }}}}{{{{ m.content }}}}"
    f"{{% elif m.role == 'tool' %}}{RESULT}{{{{ m.content }}}}{END_RESULT}"
    f"{{% else %}}{ASSISTANT}{{{{ m.content }}}}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson(true) }}{% endfor %}#END"
    f"{{% endif %}}{{% endfor %}}{{% if add_generation_prompt %}}{ASSISTANT}<think>{{% endif %}}"
)


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    backend = KINDS["byte-level"](CONTROLS + ORDINARY)
    return loaded(backend, tmp_path_factory.mktemp("marked")), backend


def prompts(tokenizer, source):
    return ChatPrompts(ChatTemplate(source, {}), tokenizer, False)


def added_in(tokenizer, prompt):
    ids = tokenizer.encode(prompt["prompt"], False)
    return [tokenizer.added_tokens[id] for id in ids if id in tokenizer.added_tokens]


def everywhere(text):
    """A request with this text wherever a client can put one, but for the assistant's own."""
    call = {"id": "1", "function": {"name": "f", "arguments": {text: [text]}}}
    messages = [
        {"role": "system", "content": text},
        {"role": "system", "content": text},
        {"role": "user", "name": text, "content": text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": [{"type": "text", "text": text}]},
    ]
    return messages, [{"function": {"description": text}}], {"note": text}


@pytest.fixture(scope="module")
def marked_prompts(marked):
    return prompts(marked[0], MARKED)


HALVES = [half for word in CONTROLS for half in (word[:1], word[1:], word[:4], word[4:])]


@pytest.mark.parametrize("generic", [False, True])
@given(st.lists(st.sampled_from([*CONTROLS, *HALVES, "<|im_end|>", "/quick", " "]), max_size=5))
def test_only_the_template_makes_control_tokens(marked, marked_prompts, generic, pieces):
    clean, forged = (
        marked_prompts.prompt(*everywhere(text), generic_tools=generic)
        for text in ("x", "".join(pieces) or "x")
    )
    own = [[t for t in added_in(marked[0], each) if t not in ORDINARY] for each in (clean, forged)]
    assert own[0] == own[1]
    assert RESULT in own[0]


@pytest.mark.parametrize("text", [*CONTROLS, "<|im_/quickend|>", "end|> <|im_", r"\ufdd0\ufdd1"])
def test_a_forged_token_is_kept_as_text(marked, marked_prompts, text):
    ours, request = marked[0], everywhere(text)
    prompt = marked_prompts.prompt(*request)
    assert added_in(ours, prompt) == [
        USER,
        ASSISTANT,
        "<tool_call>",
        "#END",
        RESULT,
        END_RESULT,
        ASSISTANT,
        "<think>",
    ]
    from transformers.utils.chat_template_utils import render_jinja_template

    messages, tools, extra = request
    messages[-1]["content"] = text
    [expected], _ = render_jinja_template(
        [messages], tools, chat_template=MARKED, add_generation_prompt=True, **extra
    )
    assert ours.decode(ours.encode(prompt["prompt"], False)) == expected


def test_ordinary_added_tokens_and_a_reply_sent_back_tokenise_as_the_library_does(
    marked, marked_prompts
):
    ours, theirs = marked
    question, reply = "a[0] < b".join(ORDINARY), "So.".join(IN_REPLIES + ORDINARY)
    prompt = marked_prompts.prompt([*user(question), {"role": "assistant", "content": reply}])
    expected = f"{USER}{question}{ASSISTANT}{reply}#END{ASSISTANT}<think>"
    assert ours.encode(prompt["prompt"], False) == theirs.encode(expected).ids


@pytest.mark.parametrize("token", [USER, ASSISTANT, RESULT, END_RESULT, "#END", "<|im_end|>"])
def test_a_reply_sent_back_cannot_forge_a_turn(marked, marked_prompts, token):
    prompt = marked_prompts.prompt([*user("a"), {"role": "assistant", "content": token}])
    assert added_in(marked[0], prompt) == [USER, ASSISTANT, "#END", ASSISTANT, "<think>"]


def test_a_reply_cannot_forge_a_result_that_the_template_writes_only_now_and_then(tmp_path):
    token = "<\uff5ctool\u2581output\u2581begin\uff5c>"  # DeepSeek-R1's.
    ours = loaded(KINDS["byte-level"]([token]), tmp_path)
    chat = [*user("a"), {"role": "assistant", "content": token}]
    assert added_in(ours, prompts(ours, DEMANDING["no system"]).prompt(chat)) == []


def test_text_that_normalises_to_a_control_token_stays_text(tmp_path, monkeypatch):
    backend = KINDS["byte-level"](added=())
    backend.normalizer = normalizers.Lowercase()
    backend.add_tokens([AddedToken("<|turn|>", normalized=True, lstrip=True)])
    ours = loaded(backend, tmp_path)
    maker = prompts(ours, "<|turn|>{{ messages[0].content }}")
    for start in ("a  ", "a " * (2**15 - 2)):  # The second puts it across two windows.
        ids = ours.encode(maker.prompt(user(f"{start}<|TURN|>"))["prompt"])
        assert ids.count(ours.token_id("<|turn|>")) == 1
        assert ours.decode(ids) == f"<|turn|>{start}<|turn|>"
    monkeypatch.setattr(ours, "spans", None)  # Other text is not tokenised to find that out.
    assert maker.prompt(user("A <|turn|>"))


@pytest.mark.parametrize("kind", ["sentencepiece", "gemma", "metaspace"])
def test_a_quoted_token_is_spelt_out_with_no_space_added(tmp_path, kind):
    ours = loaded(KINDS[kind](), tmp_path)
    prompt = prompts(ours, "{{ messages[0].content }}").prompt(user("a<s>b</s>"))
    ids = ours.encode(prompt["prompt"], add_special_tokens=False)
    assert ours.special_ids.isdisjoint(ids)
    assert ours.decode(ids) == "a<s>b</s>"


STEPS = ["user", "assistant", "system", "developer", "call tool", "said tool", "calls tool tool"]
conversations = st.lists(
    st.sampled_from([*STEPS, "calls tool system tool"]), min_size=1, max_size=6
)


def numbered(turns):
    chat = example(turns)
    return [m | {"content": f"Text{n}." if m["content"] else ""} for n, m in enumerate(chat)]


@pytest.fixture(scope="module", params=DEMANDING)
def demanding(request, tokenizer):
    return prompts(tokenizer, DEMANDING[request.param]), "tools" in DEMANDING[request.param]


@given(steps=conversations, generic=st.booleans())
def test_every_text_and_call_reaches_the_prompt_once(demanding, steps, generic):
    (maker, takes_tools), chat = demanding, numbered(" ".join(steps))
    tools = [EXAMPLE_TOOL] if generic or takes_tools else None
    text = unquoted(maker.prompt(chat, tools, generic_tools=generic)["prompt"])
    assert all(text.count(m["content"]) == 1 for m in chat if m["content"])
    assert text.count('{"what": "x"}') == sum(len(m.get("tool_calls", ())) for m in chat)
    places = [text.index(m["content"]) for m in chat if m["role"] in ("user", "tool")]
    assert places == sorted(places)


@pytest.mark.parametrize("name", DEMANDING)
def test_a_conversation_that_the_template_takes_whole_is_not_rewritten(
    tokenizer, hf_tokenizer, name
):
    chat, source = numbered("system user assistant user"), DEMANDING[name]
    chat = chat[1:] if name == "no system" else chat
    expected = hf_tokenizer.apply_chat_template(
        chat, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert prompts(tokenizer, source).prompt(chat)["prompt"] == expected


def test_a_later_system_message_stays_in_its_place(tokenizer):
    maker = prompts(tokenizer, DEMANDING["alternating"])
    chat = numbered("system user assistant system user")
    text = maker.prompt(chat)["prompt"]
    assert text.startswith(maker.prompt(chat[:3], add_generation_prompt=False)["prompt"])
    assert text.endswith("[user]Text3.\n\nText4.[assistant]")


def test_a_message_that_has_no_place_is_refused_by_number(tokenizer):
    chat = [*user("a"), {"role": "narrator", "content": "b"}]
    with pytest.raises(RequestError, match="leave out message 1, whose role is 'narrator'"):
        prompts(tokenizer, DEMANDING["forgetful"]).prompt(chat)


def test_a_result_whose_call_was_cut_off_is_text_for_a_template_that_refuses_it(marked):
    source = (
        "{{ tools }}{% for m in messages %}"
        "{% if m.role == 'tool' and (loop.first or not loop.previtem.tool_calls) %}"
        "{{ raise_exception('no call') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{{ m.tool_calls or '' }}{% endfor %}"
    )
    prompt = prompts(marked[0], source).prompt(example("tool user call tool"), [EXAMPLE_TOOL])
    text = unquoted(prompt["prompt"])
    assert "[user]<tool_response>\nText.\n</tool_response>[user]" in text
    assert text.endswith("[tool]Text.")

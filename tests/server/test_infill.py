"""Fill-in-the-middle, and the other fields and names that scripts bring to a server."""

import json

import openai
import pytest
from tokenizers import Tokenizer

from engine.inputs.infill import Infill
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.checkpoint.checkpoint import Checkpoint
from tests.support.chat import QWEN_INFILL as QWEN
from tests.support.tiny_tokenizer import save_tiny_tokenizer, tokenizer_json

PREFIX, SUFFIX, MIDDLE, PAD, REPOSITORY, FILE = range(3, 9)
HEAD, TAIL = "def add(first, second):\n", "\n    return total"


def plain(text):
    return Tokenizer.from_str(tokenizer_json()).encode(text).ids


def test_suffix_and_infill_ask_for_the_middle(in_process, coder):
    with in_process(coder) as (client, llm):

        def complete(prompt, **options):
            options |= {"temperature": 0, "max_tokens": 5, "extra_body": {"return_token_ids": True}}
            return client.completions.create(model="m", prompt=prompt, **options).choices[0]

        def infill(**body):
            body = {"input_prefix": HEAD, "input_suffix": TAIL, "n_predict": 5} | body
            return client.post("http://testserver/infill", cast_to=str, body=body | {"top_k": 1})

        ids = [PREFIX, *plain(HEAD), SUFFIX, *plain(TAIL), MIDDLE]
        middle = complete(HEAD, suffix=TAIL)
        assert (middle.prompt_token_ids, middle.text) == (ids, complete(ids).text)
        assert complete(HEAD, suffix="").prompt_token_ids == plain(HEAD)
        padded = complete(HEAD, suffix=TAIL, logit_bias={PAD: 100})
        assert (padded.text, padded.finish_reason) == ("", "stop")

        body = {"prompt": HEAD, "suffix": TAIL, "stream": False}
        body["options"] = {"temperature": 0, "num_predict": 5}
        answer = client.post("http://testserver/api/generate", cast_to=object, body=body)
        assert (answer["response"], answer["prompt_eval_count"]) == (middle.text, len(ids))

        typed = " ".join(QWEN) + "<|im_end|>"
        sent = complete(typed, suffix=typed).prompt_token_ids
        assert [token for token in sent if token < 16] == [PREFIX, SUFFIX, MIDDLE]
        assert llm.get_tokenizer().decode(sent) == f"{QWEN[0]}{typed}{QWEN[1]}{typed}{QWEN[2]}"

        whole = json.loads(infill(input_prefix=HEAD[:4], prompt=HEAD[4:], return_tokens=True))
        assert (whole["content"], whole["tokens"]) == (middle.text, middle.token_ids)
        assert (whole["stop_type"], whole["tokens_evaluated"]) == ("limit", len(ids))
        assert whole["timings"]["predicted_n"] == 5
        *parts, last = (json.loads(e[6:]) for e in infill(stream=True).strip().split("\n\n"))
        assert "".join(part["content"] for part in parts) == middle.text
        assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", 5)
        assert json.loads(infill(n_predict=0))["content"] == ""
        extra = json.loads(infill(input_extra=[{"filename": "a.py", "text": "x = 1\n"}]))
        assert extra["tokens_evaluated"] > len(ids) + len(plain("a.py\nx = 1\n"))

        for prompt, options in ([5], {}), (["a", "b"], {}), ("a", {"echo": True}):
            with pytest.raises(openai.BadRequestError) as refusal:
                complete(prompt, suffix="b", **options)
            assert refusal.value.param == "suffix"


def test_other_files_come_first_and_stay_text(coder):
    tokenizer = ModelTokenizer(Checkpoint(coder))
    ids = tokenizer.encode(Infill(tokenizer, {}).prompt("a", "b", [(QWEN[5], QWEN[0])]))
    assert [id for id in ids if id < 16] == [REPOSITORY, FILE, FILE, PREFIX, SUFFIX, MIDDLE]


@pytest.mark.parametrize(
    ("tokens", "order"),
    [
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "0a1b2"),
        ([f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")], "0a1b2"),
        (["\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"], "0a1b2"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "1b0a"),
    ],
)
def test_each_family_is_found_in_its_tokenizer(tmp_path, tokens, order):
    tokenizer = ModelTokenizer(Checkpoint(save_tiny_tokenizer(tmp_path, tokens)))
    expected = [1024 + int(sign) if sign.isdigit() else plain(sign)[0] for sign in order]
    assert tokenizer.encode(Infill(tokenizer, {}).prompt("a", "b")) == expected


@pytest.mark.parametrize("keys", ["fim_pre fim_suf fim_mid", "prefix suffix middle"])
def test_a_gguf_file_names_its_own_tokens(in_process, tiny_chat_llama, tmp_path, keys):
    from tests.support.gguf_files import write_gguf

    model = json.loads(tokenizer_json())["model"]

    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))  # All are ordinary.
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        for key, token in zip(keys.split(), (9, 7, 5), strict=True):
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token)

    write_gguf(tiny_chat_llama, tmp_path / "coder.gguf", more=describe)
    with in_process(tmp_path / "coder.gguf") as (client, _):
        options = {"max_tokens": 1, "extra_body": {"return_token_ids": True}}
        [choice] = client.completions.create(model="m", prompt="a", suffix="b", **options).choices
    assert choice.prompt_token_ids == [9, *plain("a"), 7, *plain("b"), 5]


def test_a_plain_model_under_two_names_filters_tokens_and_cannot_fill(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama, server={"served_model_name": ("a", "b")}) as (client, _):
        assert [(m.id, m.parent) for m in client.models.list()] == [("a", None), ("b", None)]
        assert client.models.retrieve("b:latest").id == "b"
        one, two = plain("12")
        reply = client.chat.completions.create(
            model="b",
            messages=[{"role": "user", "content": "Hi"}],
            max_tokens=4,
            logit_bias={one: 50, 99: 100},
            extra_body={"allowed_token_ids": [one, two], "bad_words": ["11"]},
        )
        assert (reply.model, reply.choices[0].message.content) == ("a", "1212")
        with pytest.raises(openai.BadRequestError, match="no fill-in-the-middle tokens"):
            client.completions.create(model="a", prompt="a", suffix="b")

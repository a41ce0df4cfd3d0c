"""/v1/completions through the `openai` client."""

import numpy as np
import openai
import pytest

from tests.support.models import load_reference, reference_logprobs

VOCAB_SIZE, EOS = 50257, 50256  # GPT-2's
FRANCE = "The French capital city of"


def complete(client, prompt=FRANCE, extra=None, **fields):
    fields = {"model": "m", "temperature": 0, "max_tokens": 4} | fields
    return client.completions.create(prompt=prompt, extra_body=extra, **fields)


def tokens(real, text):
    return real.http.post("/tokenize", json={"prompt": text}).json()["tokens"]


def test_a_prompt_is_continued(client):
    reply = complete(client)
    assert reply.choices[0].text.startswith(" Paris")
    assert (reply.model, reply.object, reply.choices[0].finish_reason) == (
        *("m", "text_completion", "length"),
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 9)


def test_lists_of_prompts_and_of_token_ids_give_n_choices_each_in_order(real, client):
    prompts = [FRANCE, "One, two, three,"]
    alone = [complete(client, prompt).choices[0].text for prompt in prompts]
    assert complete(client, tokens(real, FRANCE)).choices[0].text == alone[0]
    for given in (prompts, [tokens(real, prompt) for prompt in prompts]):
        reply = complete(client, given, n=2)
        expected = list(enumerate([alone[0], alone[0], alone[1], alone[1]]))
        assert [(choice.index, choice.text) for choice in reply.choices] == expected
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (11, 16)


def test_a_stream_adds_up_to_the_whole_reply(client):
    fields = {"temperature": 1.5, "seed": 7, "n": 2, "echo": True, "logprobs": 2, "max_tokens": 8}
    whole = complete(client, [FRANCE, "日本の😀"], **fields)
    *chunks, last = complete(
        client, [FRANCE, "日本の😀"], **fields, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for part in parts for value in getattr(part.logprobs, name)] == values


def test_echo_with_no_new_tokens_scores_the_prompt(client):
    reply = complete(client, "Café 😀 au lait", echo=True, logprobs=1, max_tokens=0)
    [choice] = reply.choices
    assert (choice.text, reply.usage.completion_tokens) == ("Café 😀 au lait", 0)
    scores = choice.logprobs
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert all(value < 0 for value in scores.token_logprobs[1:])
    assert any(token.startswith("bytes:") for token in scores.tokens)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_logprobs_are_those_of_transformers(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama) as (client, _):
        reply = complete(client, echo=True, logprobs=3, extra={"return_token_ids": True})
    [choice] = reply.choices
    ids = choice.prompt_token_ids + choice.token_ids
    expected = reference_logprobs(load_reference(tiny_chat_llama), ids)[:-1]
    chosen = expected[np.arange(len(ids) - 1), ids[1:]]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
    for top, row in zip(choice.logprobs.top_logprobs[1:], expected, strict=True):
        assert list(top.values())[:3] == pytest.approx(np.sort(row)[::-1][:3], abs=1e-3)


def test_stop_strings_end_the_text_and_never_leak(client):
    fields = {"prompt": "1, 2, 3, 4,", "stop": ["6, 7"], "max_tokens": 12}
    [choice] = complete(client, **fields).choices
    assert (choice.text, choice.finish_reason) == (" 5, ", "stop")
    assert "".join(c.choices[0].text for c in complete(client, **fields, stream=True)) == " 5, "


def test_bias_and_penalties_steer_the_tokens(real, client):
    [paris], [cat] = tokens(real, " Paris"), tokens(real, " cat")
    assert "Paris" not in complete(client, logit_bias={paris: -100}).choices[0].text
    assert complete(client, logit_bias={cat: 100}).choices[0].text == " cat" * 4
    loop = {"prompt": "a b a b a b a b", "max_tokens": 12}
    plain = complete(client, **loop).choices[0].text
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 2}):
        assert complete(client, **loop, extra=penalty).choices[0].text != plain


def test_ignore_eos_runs_to_the_limit(client):
    ends = {"logit_bias": {EOS: 100}}
    assert complete(client, **ends).choices[0].finish_reason == "stop"
    assert complete(client, **ends, extra={"ignore_eos": True}).usage.completion_tokens == 4


def test_a_cached_prefix_is_counted_and_a_salt_keeps_it_private(client):
    def cached(salt):
        reply = complete(client, list(range(100, 170)), {"cache_salt": salt}, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("ann"), cached("ann"), cached("bob")] == [0, 64, 0]


def test_the_models_generation_defaults_apply(in_process, tiny_chat_llama, tmp_path):
    for path in tiny_chat_llama.iterdir():
        if path.name != "generation_config.json":
            (tmp_path / path.name).symlink_to(path)
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    with in_process(tmp_path) as (client, _):
        greedy = complete(client).choices[0].text
        assert complete(client, temperature=openai.omit).choices[0].text == greedy
        assert complete(client, temperature=1, seed=0, extra={"top_k": 0}).choices[0].text != greedy


def test_token_ids_work_without_a_tokenizer(in_process, tiny_llama):
    with in_process(tiny_llama, skip_tokenizer_init=True) as (client, _):
        extra = {"return_token_ids": True, "ignore_eos": True}
        [choice] = complete(client, [5, 6], extra, logprobs=0).choices
        assert choice.logprobs.tokens == [f"token_id:{token}" for token in choice.token_ids]
        assert len(choice.token_ids) == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"prompt": "word " * 3000}, "prompt", "context_length_exceeded"),
        ({"prompt": ["fine", "word " * 3000]}, "prompt", "context_length_exceeded"),
        ({"prompt": [1, VOCAB_SIZE]}, "prompt", "invalid_value"),
        ({"prompt": ""}, "prompt", "invalid_value"),
        ({"prompt": []}, "prompt", "invalid_value"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias", "invalid_value"),
        ({"stop": ["a"] * 65}, "stop", "invalid_value"),
        (
            {"prompt": [1] * 1000, "n": 128, "echo": True, "logprobs": 20},
            "logprobs",
            "invalid_value",
        ),
        ({"suffix": "end"}, "suffix", "invalid_value"),
    ],
)
def test_a_bad_request_is_refused_before_any_stream_starts(client, fields, param, code, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, **fields, stream=stream)
    assert (caught.value.param, caught.value.code) == (param, code)
    assert caught.value.type == "invalid_request_error"


def test_only_the_served_model_is_found(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    for call in (lambda: client.models.retrieve("a/b"), lambda: complete(client, model="a/b")):
        with pytest.raises(openai.NotFoundError, match="Use 'm'") as caught:
            call()
        assert caught.value.code == "model_not_found"

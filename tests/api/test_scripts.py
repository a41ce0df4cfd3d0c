"""What scripts that were written for vLLM ask of the Python API."""

import json
import sys
import time

import pytest
import torch

from engine import (
    LLM,
    EngineError,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from tests.support.models import load_reference

PROMPT = "Once upon a time"


def greedy(**params):
    return SamplingParams(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | params)


def reply(llm, params):
    return llm.generate(PROMPT, params)[0].outputs[0]


@pytest.fixture(scope="module")
def llm(tiny_chat_llama):
    with LLM(tiny_chat_llama, max_model_len=128, runner="generate") as llm:
        yield llm


def test_allowed_token_ids_equal_transformers(llm, tiny_chat_llama, hf_tokenizer):
    allowed, ids = [31, 32, 63, 500, 1023], torch.tensor([hf_tokenizer.encode(PROMPT)])
    expected = load_reference(tiny_chat_llama).generate(
        ids, do_sample=False, max_new_tokens=12, prefix_allowed_tokens_fn=lambda *_: allowed
    )
    assert reply(llm, greedy(allowed_token_ids=allowed)).token_ids == expected[0, -12:].tolist()
    [output] = llm.generate(PROMPT, greedy(temperature=50, n=4, seed=0, allowed_token_ids=allowed))
    assert {token for choice in output.outputs for token in choice.token_ids} == set(allowed)


def test_bad_words_rule_out_their_last_tokens_and_nothing_else(llm, hf_tokenizer):
    one, two, three, space = (hf_tokenizer.encode(text)[-1] for text in "123 ")
    [cat] = hf_tokenizer.encode(" cat")
    liked = {one: 90, cat: 60, two: 30}

    def written(words, bias=liked):
        return reply(llm, greedy(logit_bias=bias, bad_words=words, max_tokens=6)).token_ids

    assert written([]) == [one] * 6
    assert written(["111"]) == [one, one, cat] * 2
    assert written(["111", "cat"]) == [one, one, two] * 2
    assert written(["11", "1 cat", "cat1"]) == [one, two] * 3
    assert written(["3"], {three: 90, space: 60}) == [space] * 6


def test_the_filters_hold_beside_a_grammar_or_say_that_nothing_is_left(llm, hf_tokenizer):
    form, [one] = StructuredOutputsParams(regex="[12]{4}"), hf_tokenizer.encode("1")
    params = greedy(structured_outputs=form, logit_bias={one: 90}, bad_words=["11"], n=2)
    assert [choice.text for choice in llm.generate(PROMPT, params)[0].outputs] == ["1212"] * 2
    mixed = [params, greedy(structured_outputs=form), greedy(allowed_token_ids=[one])]
    together = [output.outputs[0] for output in llm.generate([PROMPT] * 3, mixed)]
    assert together == [reply(llm, each) for each in mixed]
    for more in ({"bad_words": ["1", "2"]}, {"bad_words": ["11"], "allowed_token_ids": [one]}):
        with pytest.raises(RequestError, match="rules out every token"):
            reply(llm, greedy(structured_outputs=form, **more))


@pytest.mark.parametrize(
    "given", [{"allowed_token_ids": []}, {"allowed_token_ids": [1024]}, {"bad_words": [" "]}]
)
def test_a_bad_filter_is_named(llm, given):
    with pytest.raises(RequestError) as caught:
        reply(llm, greedy(**given))
    assert caught.value.param == min(given)


def test_typed_prompts_and_metrics(llm, hf_tokenizer):
    prompts = [
        TextPrompt(prompt=PROMPT),
        TokensPrompt(prompt_token_ids=hf_tokenizer.encode(PROMPT)),
    ]
    wall, began = time.time(), time.monotonic()
    first, second = llm.generate(prompts, greedy(n=2))
    assert first.outputs == second.outputs
    m = first.metrics
    assert began < m.queued_ts < m.scheduled_ts < m.first_token_ts < m.last_token_ts
    assert m.first_token_ts - m.queued_ts < m.first_token_latency < m.first_token_ts - began
    assert wall - 0.01 < m.arrival_time < time.time()
    assert m.num_generation_tokens == 24
    assert llm.generate(PROMPT, greedy(max_tokens=0))[0].metrics.first_token_ts is None


@pytest.mark.parametrize(
    ("terminal", "options", "shown"),
    [(True, {}, True), (False, {}, False), (True, {"use_tqdm": False}, False)],
)
def test_a_batch_shows_progress_on_a_terminal(llm, capsys, monkeypatch, terminal, options, shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    llm.generate([PROMPT] * 2, greedy(max_tokens=1), **options)
    out, err = capsys.readouterr()
    assert (out, "100%" in err) == ("", shown)


def test_an_argument_that_we_lack_names_the_fix(llm):
    assert SamplingParams(best_of=None, guided_decoding=None) == SamplingParams()
    for attempt, message in [
        (
            lambda: SamplingParams(best_of=2),
            "SamplingParams has no argument `best_of`. Ask for `n`",
        ),
        (lambda: SamplingParams(temprature=None), "Did you mean 'temperature'"),
        (lambda: llm.generate(prompt_token_ids=[1]), r"LLM\.generate .*TokensPrompt"),
        (lambda: llm.chat([], chat_template="x"), "at start-up"),
        (lambda: llm.generate(PROMPT, zzz=1), "Its arguments are lora_request, prompts"),
    ]:
        with pytest.raises(RequestError, match=message) as caught:
            attempt()
        assert isinstance(caught.value, TypeError)


def test_defaults_come_in_layers_under_the_requests_own(llm, tiny_chat_llama, tmp_path, caplog):
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"do_sample": False, "top_k": 5, "max_new_tokens": 7})
    )
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }} {{ a }} {{ b }}")
    with LLM(
        tiny_chat_llama,
        max_model_len=128,
        generation_config=tmp_path,
        override_generation_config={"temperature": 9, "typical_p": 0.5},
        chat_template=tmp_path / "chat.jinja",
        default_chat_template_kwargs={"a": 1, "b": 2},
    ) as own:
        drawn = reply(own, greedy(temperature=None, seed=1))
        assert drawn == reply(llm, greedy(temperature=9, top_k=5, seed=1, max_tokens=7))
        assert reply(own, greedy(max_tokens=5)) == reply(llm, greedy(max_tokens=5))
        chat = [{"role": "user", "content": "Hi"}]
        assert own.chat_prompt(chat, chat_template_kwargs={"b": 3})["prompt"] == "Hi 1 3"
    assert "'typical_p' in --override-generation-config changes nothing" in caplog.text


def test_the_models_own_defaults_can_be_left_out():
    from engine.inputs.sampling_defaults import NEUTRAL, SamplingDefaults
    from engine.plugin import Config

    for source, top_k in ("auto", 3), ("vllm", 0):
        defaults = SamplingDefaults.read(Config("m", generation_config=source))
        assert defaults.over({"top_k": 3}) == NEUTRAL | {"top_k": top_k}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runner": "pooling"}, "--runner is pooling, but .* writes text"),
        ({"generation_config": "nowhere"}, "takes auto, vllm, or a folder"),
        ({"override_generation_config": {"top_p": 2}}, "--override-generation-config, `top_p`"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "above 0"),
        ({"default_chat_template_kwargs": {"messages": []}}, "cannot set `messages`"),
    ],
)
def test_a_setting_that_cannot_hold_stops_the_start(tiny_chat_llama, settings, message):
    with pytest.raises(EngineError, match=message):
        LLM(tiny_chat_llama, max_model_len=128, **settings)

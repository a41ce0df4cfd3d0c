import json
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from engine import LLM, SamplingParams
from engine.discovery.speculative import SpeculativeConfig
from engine.executor.checkpoints import find_checkpoints
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError
from engine.scheduler import Sampling, Sequence
from engine.scheduler.proposers import look_up
from tests.scheduler.fake_worker import make_scheduler, run
from tests.support import pooling
from tests.support.adapters import save_adapter
from tests.support.families import save_tiny, tiny_llm
from tests.support.images import noise, question, save_tiny_vlm
from tests.support.models import GPT2, load_reference, reference_logprobs, save_tiny_llama
from tests.support.server import serve

NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
OFF = {"method": "none"}
STATEFUL = ("mamba2", "nemotron_h", "deepseek_v4", "qwen4_exp_text", "kimi_linear")
REPEATS = {"logit_bias": {2: 99.0}, "max_tokens": 50}


@pytest.mark.parametrize(
    ("tokens", "guess"),
    [
        ([1, 2, 7, 8, 9, 1, 2], [7, 8, 9, 1]),
        ([5, 1, 2, 7, 6, 1, 2, 8, 5, 1, 2], [7, 6, 1, 2]),  # The longest match,
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1, 2]),  # and then the latest.
        ([0xD800, 200_000, 0xD800, 200_000], [0xD800, 200_000] * 2),
        ([1, 3, 2, 4, 1, 2], []),
        ([1], []),
    ],
)
def test_lookup_continues_an_earlier_occurrence(tokens, guess):
    assert look_up(Sequence(tokens, Sampling()), 2, 3, 4) == guess


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("mixed", [True, False])
def test_proposals_grow_while_they_are_accepted(mixed, in_flight):
    scheduler, worker = make_scheduler(speculation=NGRAM, mixed=mixed, in_flight=in_flight)
    run(scheduler, [[2, 2]], **REPEATS)
    lengths = [len(plan.token_ids) for plan in worker.plans[1:]]
    assert 1 < lengths[0] < lengths[1] == 9
    assert scheduler.counts.accepted_tokens == scheduler.counts.draft_tokens == 49 - len(lengths)


def test_proposals_dwindle_while_they_are_rejected():
    scheduler, worker = make_scheduler(speculation=NGRAM)
    run(scheduler, [range(6)], temperature=1.0, max_tokens=56)  # Lookup always finds something.
    lengths = [len(plan.token_ids) - 1 for plan in worker.plans[1:]]
    assert lengths[0] >= 4
    assert np.mean(lengths[10:]) < 2


def test_proposals_shrink_under_load_and_then_steps_overlap_again():
    proposed = []
    for count in (1, 6, 40):
        scheduler, worker = make_scheduler(
            speculation=NGRAM,
            max_seqs=40,
            max_tokens=400,
            max_logit_rows=400,
            num_blocks=999,
            in_flight=2,
        )
        run(scheduler, [[2, 2]] * count, logit_bias={2: 99.0}, max_tokens=8)
        proposed.append(len(worker.plans[1].token_ids) // count - 1)
    assert proposed[0] > proposed[1] > proposed[2] == 0
    assert worker.plans[1].token_ids.max() < 0


def test_guesses_follow_what_they_are_measured_to_cost():
    def timed(speculation, token_seconds):
        scheduler, worker = make_scheduler(speculation=speculation)
        worker.token_seconds = token_seconds
        for seed in range(12):  # Lookup always finds something, and is mostly wrong.
            run(scheduler, [range(6)], temperature=1.0, seed=seed, max_tokens=56)
        return worker.seconds, scheduler.counts.draft_tokens

    (cheap, many), (dear, few) = timed(NGRAM, 0.01), timed(NGRAM, 4.0)
    assert few < many / 10
    assert cheap < 0.9 * timed(None, 0.01)[0]
    assert dear < 1.05 * timed(None, 4.0)[0]


def test_guessing_resumes_after_a_slow_spell():
    scheduler, worker = make_scheduler(speculation=NGRAM)
    worker.token_seconds = 50.0
    run(scheduler, [range(6)], temperature=1.0, max_tokens=56)
    worker.token_seconds = 0.01
    run(scheduler, [[2, 2]], **REPEATS)
    assert max(len(plan.token_ids) for plan in worker.plans[-3:]) == 9


def test_steps_overlap_while_lookup_finds_nothing():
    scheduler, worker = make_scheduler(speculation=NGRAM | {"prompt_lookup_min": 12}, in_flight=2)
    run(scheduler, [range(6)], temperature=1.0, max_tokens=40)
    assert (worker.reads, worker.idle_reads) == (40, 1)


@pytest.mark.parametrize(
    ("family", "settings", "note"),
    [
        ("mistral", {}, "n-gram lookup"),
        ("mistral", {"speculative_config": OFF}, "off"),
        ("mistral", {"attention_backend": "reference"}, "off (these kernels are not batch-inv"),
        ("lfm2", {}, "n-gram lookup"),
        ("lfm2", {"speculative_config": OFF}, "off"),
    ],
)
def test_lookup_is_the_default_where_it_changes_no_token(tmp_path, family, settings, note):
    with tiny_llm(save_tiny(family, tmp_path), **settings) as llm:
        llm.generate([3] * 4, SamplingParams(max_tokens=12, seed=0, logit_bias={3: 99.0}))
        assert llm.notes["speculation"].startswith(note)
        assert (llm.stats().accepted_tokens > 0) == (note == "n-gram lookup")


@pytest.mark.parametrize("limit", ["max_tokens", "max_logit_rows"])
def test_guesses_leave_room_for_a_new_prompt(limit):
    scheduler, _ = make_scheduler(speculation=NGRAM, **{limit: 8})
    scheduler.add(old := Sequence([2, 2], Sampling(**REPEATS)))
    for _ in range(3):
        scheduler.step()
    scheduler.add(new := Sequence([0, 1, 3, 4, 5], Sampling()))
    for _ in range(2):
        scheduler.step()
    assert new.output_ids
    assert old.finish_reason is None


@pytest.mark.parametrize("max_tokens", range(3, 12))
def test_the_next_turn_finds_no_block_that_lacks_the_drafts_kv(max_tokens):
    scheduler, _ = make_scheduler(speculation={"model": "draft"}, block_size=1)
    [first] = run(scheduler, [[2, 2]], **REPEATS | {"max_tokens": max_tokens})
    [second] = run(scheduler, [[*first.tokens, 0]])  # The fake worker checks what it reads.
    assert second.cached_tokens >= len(first.tokens) - 2


def test_a_recurrent_model_takes_no_draft_model(tiny_llama, tmp_path):
    with pytest.raises(EngineError, match="recurrent state"):
        tiny_llm(save_tiny("lfm2", tmp_path), speculative_config={"model": str(tiny_llama)})


def test_kernels_that_take_sequences_in_any_order_keep_a_hybrid_from_guessing(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("engine_cpu.attention.CpuAttention.in_order", False)
    with tiny_llm(save_tiny("lfm2", tmp_path)) as llm:
        assert llm.notes["speculation"].startswith("off (these kernels cannot take")
    with pytest.raises(EngineError, match="cannot take a recurrent state back"):
        tiny_llm(tmp_path, speculative_config=NGRAM)


@pytest.mark.parametrize(
    "family",
    [
        *("gemma3n_text", "llama4_text", "deepseek_v32", "qwen3_5_text"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in STATEFUL),
    ],
)
@pytest.mark.usefixtures("untimed_guesses")
def test_guesses_cross_windows_chunks_and_states(tmp_path, family):
    save_tiny(family, tmp_path)
    bias = {3: 9.0, 4: 9.0}
    params = SamplingParams(max_tokens=90, seed=0, ignore_eos=True, logprobs=2, logit_bias=bias)
    results = []
    for config in (OFF, NGRAM):
        with tiny_llm(tmp_path, speculative_config=config, block_size=32) as llm:
            results.append(llm.generate([5, 6, 7], params)[0].outputs[0])
            stats = llm.stats()
    assert results[0] == results[1]
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, '"method": "ngram"'),
        ({"method": "eagle", "model": "x"}, "method is 'eagle', but must be one of ngram"),
        ({"method": "draft_model"}, "a draft model"),
        ({"method": "ngram", "model": "x"}, "does not go with"),
        (OFF | {"model": "x"}, "does not go with"),
        ({"model": "x", "prompt_lookup_max": 3}, "prompt_lookup_max does not apply"),
        (NGRAM | {"num_speculative_token": 3}, "Did you mean 'num_speculative_tokens'"),
        (NGRAM | {"tree": 3}, "no key 'tree'"),
        (NGRAM | {"num_speculative_tokens": 0}, "at least 1"),
        (NGRAM | {"num_speculative_tokens": True}, "a whole number"),
        ({"model": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 2}, "more than"),
    ],
)
def test_a_bad_config_is_refused_by_name(given, words):
    with pytest.raises(EngineError, match=words):
        SpeculativeConfig.parse(given)


@pytest.mark.parametrize(
    ("change", "vocabulary", "words"),
    [
        ({"vocab_size": 301}, {}, "another vocabulary.*301 tokens against 300"),
        ({}, {"a": 1, "b": 0}, "another vocabulary.*token 0 is 'b', not 'a'"),
        ({"max_position_embeddings": 64}, {}, "--max-model-len 64"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(tiny_llama, tmp_path, change, vocabulary, words):
    config = json.loads((tiny_llama / "config.json").read_text())
    for name, more, vocab in ("model", {}, {"a": 0, "b": 1}), ("draft", change, vocabulary):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config | more))
        Tokenizer(WordLevel(vocab, "a")).save(str(tmp_path / name / "tokenizer.json"))
    speculation = {"model": str(tmp_path / "draft")}
    with pytest.raises(EngineError, match=words):
        find_checkpoints(Config(str(tmp_path / "model"), speculative_config=speculation))


def test_a_model_that_writes_no_text_neither_guesses_nor_is_guessed(tiny_llama, tmp_path):
    encoder = str(pooling.save_tiny(tmp_path, "BertModel"))
    with pytest.raises(EngineError, match="writes no text"):
        find_checkpoints(Config(encoder, speculative_config=NGRAM))
    with pytest.raises(EngineError, match="must read and write text only"):
        find_checkpoints(Config(str(tiny_llama), speculative_config={"model": encoder}))


@pytest.mark.slow
@pytest.mark.usefixtures("untimed_guesses")
def test_a_vision_model_may_have_a_draft_and_be_one_without_its_encoder(tmp_path):
    model = save_tiny_vlm(tmp_path / "model", "gemma3")
    both = find_checkpoints(Config(str(model), speculative_config={"model": str(model)}))
    assert [hasattr(model_spec(each), "tower") for each in both] == [True, False]
    size = model_spec(find_checkpoints(Config(str(model)))[0]).vocab_size
    draft = {"model": str(save_tiny("mistral", tmp_path / "draft", vocab_size=size))}
    chats = [question(noise(40, 30, seed), "What is this?") for seed in (0, 1, 0)]
    bias = {3: 30.0, 4: 30.0}
    params = SamplingParams(max_tokens=20, seed=0, logprobs=2, logit_bias=bias)
    settings = {"skip_tokenizer_init": False, "max_model_len": 128, "max_num_batched_tokens": 21}
    results = []
    for config in (OFF, draft):
        with tiny_llm(model, speculative_config=config, **settings) as llm:
            results.append([output.outputs[0] for output in llm.chat(chats, params)])
            stats = llm.stats()
    assert results[0] == results[1]
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.slow
@pytest.mark.usefixtures("untimed_guesses")
def test_a_windowed_draft_serves_adapters_over_quantised_weights(tiny_llama, tmp_path):
    save_adapter(tiny_llama, tmp_path / "adapter")
    draft = {"model": str(save_tiny("mistral", tmp_path / "draft"))}
    params = SamplingParams(max_tokens=60, seed=0, logprobs=2, logit_bias={3: 30.0, 4: 30.0})
    settings = {"lora_modules": [f"a={tmp_path / 'adapter'}"], "quantization": "int8"}
    results = []
    for config in (OFF, draft):
        with tiny_llm(tiny_llama, speculative_config=config, max_model_len=128, **settings) as llm:
            outputs = llm.generate([list(range(50))] * 3, params, lora_request=["a", None, "a"])
            results.append([output.outputs[0] for output in outputs])
            stats = llm.stats()
    assert results[0] == results[1]
    assert results[0][0] == results[0][2] != results[0][1]
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.fixture(scope="module", params=["ngram", "draft_model"])
def speculation(request, tmp_path_factory):
    if request.param == "ngram":
        return NGRAM
    folder = save_tiny_llama(tmp_path_factory.mktemp("draft"))
    weights, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    blurred = {k: w + 0.004 * torch.randn(w.shape, generator=random) for k, w in weights.items()}
    (folder / "model.safetensors").unlink()
    save_file(blurred, folder / "model.safetensors")
    return {"model": str(folder)}


@pytest.mark.parametrize("platform", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.usefixtures("untimed_guesses")
def test_output_is_identical_with_and_without(tiny_llama, speculation, platform):
    prompts = [[7, 8, 9] * 4, list(range(40)), [5]]
    narrow = {"logit_bias": {3: 9.0, 4: 9.0, 5: 9.0}}
    settings = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.2, "frequency_penalty": 0.1} | narrow,
        {"temperature": 0.7, "seed": 1, "min_tokens": 30, "stop_token_ids": [4]} | narrow,
    ]
    params = [SamplingParams(max_tokens=60, logprobs=2, **each) for each in settings]
    engine = {"platform": platform, "skip_tokenizer_init": True, "max_num_seqs": 3}
    engine["max_num_batched_tokens"] = 16
    results = []
    for config in (OFF, speculation):
        with LLM(tiny_llama, speculative_config=config, max_model_len=128, **engine) as llm:
            together = llm.generate(prompts, params)
            alone = [llm.generate(*each)[0] for each in zip(prompts, params, strict=True)]
            results.append([output.outputs[0] for output in together + alone])
            stats = llm.stats()
    plain, guessed = results
    assert [each.token_ids for each in guessed] == [each.token_ids for each in plain]
    assert guessed == plain or platform != "cpu"  # Only the CPU promises the same bits.
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.generated_tokens == sum(len(each.token_ids) for each in guessed)


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.usefixtures("untimed_guesses")
def test_sampled_output_has_the_models_distribution(tiny_llama, tmp_path, drafts):
    """Pearson's test of three-token replies, against transformers' probabilities. The draft is an
    unrelated model, so that keeping its guesses too readily would show."""
    speculation = {"model": str(save_tiny("mistral", tmp_path))} if drafts else NGRAM
    prompt, count, reference = [7, 8, 8, 7, 7, 8], 600, load_reference(tiny_llama)
    bias = {7: 50.0, 8: 50.0}  # With two tokens to choose from, a guess is often right.
    expected = {(): float(count)}
    for _ in range(3):
        for reply in list(expected):
            share = expected.pop(reply)
            weights = np.exp(reference_logprobs(reference, [*prompt, *reply])[-1, list(bias)] / 2)
            for token, weight in zip(bias, weights, strict=True):
                expected[*reply, token] = share * weight / weights.sum()
    params = SamplingParams(temperature=2.0, logit_bias=bias, max_tokens=3)
    engine = {"skip_tokenizer_init": True, "max_num_seqs": 2, "max_model_len": 16, "seed": 0}
    with LLM(tiny_llama, speculative_config=speculation, **engine) as llm:
        outputs, stats = llm.generate([prompt] * count, params), llm.stats()
    seen = Counter(tuple(output.outputs[0].token_ids) for output in outputs)
    assert 5 < stats.accepted_tokens < stats.draft_tokens - 5
    assert seen.keys() <= expected.keys()
    statistic = sum((seen[reply] - mean) ** 2 / mean for reply, mean in expected.items())
    assert statistic < 24.3  # Chance exceeds this once in 1,000, with 7 degrees of freedom.


@pytest.mark.slow
def test_a_server_stops_at_a_string_among_the_guesses_and_shows_acceptance():
    words = "one two three four five six seven eight nine ten "
    with serve(GPT2, "--speculative-config", '{"method": "ngram"}') as server:
        reply = server.client().completions.create(
            model=GPT2, prompt=words * 3 + "one", temperature=0, max_tokens=40, stop=" five"
        )
        metrics = server.metrics()
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (" two three four", 4)
    assert metrics["engine_spec_decode_num_drafts_total"] == 1
    assert metrics["engine_spec_decode_num_accepted_tokens_total"] >= 3

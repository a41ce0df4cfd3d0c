import json

import numpy as np
import pytest
from safetensors.torch import save_file

from engine import EngineError, SamplingParams
from engine.executor.inspection import describe_setup
from engine.models.builder.parts import Parts
from engine.models.builder.shard import Shard, Share
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import is_native, model_spec
from engine.models.transformers_tier.model import _skeleton
from engine.plugin import Config
from tests.support.adapters import save_adapter
from tests.support.families import (
    WINDOW,
    assert_matches,
    assert_parity,
    load_eagerly,
    save_tiny,
    tiny_llm,
)
from tests.support.tier import TESTED, UNTRACED, save_shrunken

QUICK = ("qwen2_moe",)


def build(folder, context=1024, shard=None, **settings):
    config = Config(str(folder), **{"model_impl": "transformers"} | settings)
    model_spec(Checkpoint(folder, config)).build(
        parts := Parts("float32", context, shard or Shard())
    )
    return parts


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in TESTED]
)
def test_a_listed_architecture_matches_transformers_on_its_tier(tmp_path, kind):
    folder = save_shrunken(kind, tmp_path)
    native = is_native(Checkpoint(folder).hf_config)
    model_impl = "transformers" if native else "auto"
    expected = "python" if native or kind in UNTRACED else "traced"
    assert build(folder, model_impl=model_impl).tier == expected
    assert_parity(folder, model_impl=model_impl)


@pytest.mark.parametrize("kind", ["gpt_neox", pytest.param("qwen2_moe", marks=pytest.mark.slow)])
def test_one_that_could_be_traced_also_matches_from_python(tmp_path, kind):
    assert_parity(save_shrunken(kind, tmp_path), model_impl="transformers")


def test_a_window_that_only_the_mask_states_is_found_however_long_it_is(tmp_path):
    folder = save_shrunken("qwen2_moe", tmp_path)
    assert [cache.spec.window for cache in build(folder).caches] == [WINDOW, None]
    change_config(folder, sliding_window=4096, max_position_embeddings=32768)
    assert [cache.spec.window for cache in build(folder, 32768).caches] == [4096, None]


def test_chunks_are_found_in_the_mask(tmp_path):
    folder = save_tiny("llama4_text", tmp_path, attn_temperature_tuning=False)
    caches = build(folder, allow_unverified_model=True).caches
    assert [(cache.spec.chunk, cache.spec.window) for cache in caches] == [
        (WINDOW, None),
        (None, None),
    ]


def test_a_subclass_of_linear_is_packed_if_it_only_multiplies(tmp_path):
    assert len(build(save_shrunken("falcon", tmp_path)).linears) == 8


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("lfm2", {}, "depends on the tokens beside it"),
        ("llama4_text", {"floor_scale": 500}, "counted from the start of the batch"),
        ("falcon", {"alibi": True}, "cannot be served"),
        ("doge", {}, "makes its own attention mask"),
        ("olmo2", {"is_causal": False}, "not causal, windowed or chunked"),
        ("gemma", {"use_bidirectional_attention": True}, "not causal, windowed or chunked"),
        ("xglm", {}, "cannot be served"),
    ],
)
def test_what_would_give_wrong_logits_is_refused_despite_the_flag(
    tmp_path, model_type, config, message
):
    with pytest.raises(EngineError, match=message):
        build(save_shrunken(model_type, tmp_path, **config), allow_unverified_model=True)


def test_attention_with_an_unknown_twist_is_refused(tmp_path, monkeypatch):
    from transformers.models.olmo2 import modeling_olmo2

    def biased(module, query, key, value, mask, **options):
        return plain(
            module, query, key, value, mask + key.new_ones(len(mask[0, 0])).cumsum(0), **options
        )

    plain = modeling_olmo2.eager_attention_forward
    monkeypatch.setattr(modeling_olmo2, "eager_attention_forward", biased)
    with pytest.raises(EngineError, match="computes something that engine's does not"):
        build(save_shrunken("olmo2", tmp_path))


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_shrunken("olmo2", tmp_path_factory.mktemp("olmo"))


def test_settings_that_it_cannot_serve_are_named(olmo, monkeypatch):
    with pytest.raises(EngineError, match="'Olmo2ForCausalLM', is not supported"):
        build(olmo, model_impl="native")
    for kind in ("tensor", "pipeline"):
        with pytest.raises(EngineError, match=f"Leave out --{kind}-parallel-size"):
            build(olmo, shard=Shard(**{kind: Share(0, 2)}))
    monkeypatch.setattr("engine.models.transformers_tier.find_spec", lambda name: None)
    with pytest.raises(EngineError, match=r"not installed.*pip install"):
        build(olmo)


def test_weights_saved_without_the_head_or_its_prefix_are_found(tmp_path):
    reference = load_eagerly(save_shrunken("opt", tmp_path))
    save_file(reference.model.state_dict(), tmp_path / "model.safetensors")
    with tiny_llm(tmp_path) as llm:
        params = SamplingParams(max_tokens=2, logprobs=3)
        assert_matches(llm.generate([{"prompt_token_ids": [5, 6, 7]}], params)[0], reference)


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": own}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(EngineError, match="never runs a model's own code"):
        build(tmp_path, allow_unverified_model=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_lora_adapter_matches_peft(olmo, tmp_path):
    reference = save_adapter(olmo, tmp_path, 0, r=4, target_modules=["q_proj", "down_proj"])
    with tiny_llm(olmo, lora_modules=[f"mine={tmp_path}"]) as llm:
        params = SamplingParams(max_tokens=3, logprobs=3)
        [output] = llm.generate([{"prompt_token_ids": [5, 6, 7]}], params, lora_request="mine")
    assert_matches(output, reference)


def test_its_matrices_are_quantised_like_a_native_models(olmo):
    def run(**settings):
        with tiny_llm(olmo, **settings) as llm:
            params = SamplingParams(max_tokens=1, prompt_logprobs=0)
            [output] = llm.generate([{"prompt_token_ids": tokens}], params)
            scored = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
            logprobs = [entries[token].logprob for token, entries in scored]
            return logprobs, llm._model.capacity.weight_bytes

    tokens = list(range(5, 40))
    (expected, full), (found, small) = run(), run(dtype="bfloat16", quantization="int8")
    assert small < full / 3
    np.testing.assert_allclose(found, expected, atol=0.15)


def test_every_config_value_reaches_the_model():
    values = {"model_type": "olmo2", "num_hidden_layers": 1, "output_attentions": True}
    more = {"output_multiplier": 3.0, "limit": {"__float__": "Infinity"}}
    config = _skeleton("olmo2", values | more).config
    assert (config.output_multiplier, config.limit, config.output_attentions) == (3, np.inf, False)


def test_experts_that_cannot_be_packed_are_served_counted_and_survive_sleep(tmp_path):
    folder = save_shrunken("qwen2_moe", tmp_path, moe_intermediate_size=200)
    reference, params = load_eagerly(folder), SamplingParams(max_tokens=2, logprobs=3)
    whole = pytest.approx(4 * reference.num_parameters(), rel=0.05)
    assert describe_setup(Config(str(folder), platform="cpu")).weight_bytes == whole
    with tiny_llm(folder) as llm:
        assert llm._model.capacity.weight_bytes == whole
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            assert_matches(llm.generate([{"prompt_token_ids": [5, 6, 7]}], params)[0], reference)

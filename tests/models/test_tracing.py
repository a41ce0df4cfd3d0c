"""Tracing transformers' code into ops, and the check at first load."""

import json
from collections import Counter

import pytest
import torch
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP, Olmo2RotaryEmbedding

from engine import EngineError, SamplingParams
from engine.graph.record import record_function
from engine.models.builder.parts import Parts
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.reader import random_tensors
from engine.models.registry import model_spec
from engine.models.transformers_tier import check, layers, tiny
from engine.models.transformers_tier.shrinking import WINDOW, shrink
from engine.models.transformers_tier.trace import rules
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import COMPOSITES, Config, Ops, Value
from tests.support.families import assert_matches, assert_parity, load_eagerly, save_tiny, tiny_llm
from tests.support.tier import make_checks_impossible, save_shrunken

slow = pytest.mark.slow
_GRANITE = {
    "attention_multiplier": 1 / 128,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 100.0,
}


@pytest.fixture(autouse=True)
def own_verdicts(tmp_path, monkeypatch):
    """These tests change code behind the key's back."""
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def olmo(tmp_path_factory):
    return save_shrunken("olmo2", tmp_path_factory.mktemp("olmo"))


def build(folder, dtype="float32", **settings):
    spec = model_spec(Checkpoint(folder, Config(str(folder), **settings)))
    return spec.build(parts := Parts(dtype, 64)), parts


def calls_of(folder, dtype="bfloat16"):
    """The ops of a step but for views, each with the axis of its rows."""
    (model, parts), ops = build(folder, dtype), Ops(getattr(torch, dtype), torch.device("cpu"))
    with random_tensors(Checkpoint(folder)) as read:
        load_weights(parts, read, ops, Formats(2, dtype, None))
    for cache in parts.caches:
        cache.place = cache, 0  # A recording needs only its spec.
    axes = {"token_ids": "tokens", "positions": "tokens", "logit_rows": "logits"}
    inputs = {name: Value((4,), torch.int32, axis) for name, axis in axes.items()}
    calls = record_function(model, inputs, ops, COMPOSITES).calls
    return Counter((c.op, c.outputs[0].axis) for c in calls if c.op not in ("narrow", "reshape"))


@pytest.mark.parametrize("kind", ["glm", pytest.param("ernie4_5", marks=slow)])
def test_llama_in_another_spelling_makes_llamas_calls(tmp_path, kind):
    """GLM fuses its MLP's matrices, and turns neighbouring elements in half of each head."""
    native = calls_of(save_tiny("llama", tmp_path / "llama"))
    assert native["linear", "logits"] == 4
    assert calls_of(save_shrunken(kind, tmp_path / kind)) == native


def test_what_has_no_op_runs_from_python_and_is_named(olmo, monkeypatch):
    plain = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: plain(self, x).sin())
    with tiny_llm(olmo) as llm:
        assert llm.notes["model code"].endswith("slower: model.layers.0.mlp uses sin")
        [output] = llm.generate([{"prompt_token_ids": [5, 6]}], SamplingParams(logprobs=3))
    assert_matches(output, load_eagerly(olmo))


def _in_place_through_a_view(x):
    x = x.clone()
    x[..., :8] *= x[..., 8:16].sigmoid()
    return x


@slow
@pytest.mark.parametrize(
    ("twist", "why"),
    [
        (_in_place_through_a_view, None),
        (lambda x: torch.where(x > 0.1, x, 1 / (2 + x.abs())), None),
        (lambda x: x.unflatten(-1, (4, -1)).softmax(-1).flatten(-2) - x.clamp(-1, 1), None),
        (lambda x: x.flip(-1) + x.roll(3, -1), None),
        (lambda x: torch.where(x > 0, x, 2 * x.expm1()), "may be infinite"),
        (lambda x: x * (1 + (x.abs().max().item() > 1e9)), "decides what to do"),
        (lambda x: x * (1 + (x.tolist() == [])), "decides what to do"),
    ],
)
def test_unusual_code_is_traced_rightly_or_not_at_all(olmo, monkeypatch, twist, why):
    plain = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: twist(plain(self, x)))
    untraced = build(olmo)[1].untraced
    assert why in untraced if why else untraced is None
    assert_parity(olmo)


def test_a_trace_that_is_wrong_is_not_used(olmo, monkeypatch):
    monkeypatch.setattr(rules.Elementwise, "neg", lambda self, x: x)
    _, parts = build(olmo)
    assert parts.tier == "python"
    assert "the trace of a tiny model like it gives logprobs that differ" in parts.untraced


@slow
@pytest.mark.parametrize(
    ("values", "rule"),
    [
        ({"model_type": "olmo", "clip_qkv": 8.0}, "clamp"),
        ({"model_type": "granite", **_GRANITE}, "neg"),
    ],
)
def test_neither_a_high_cap_nor_small_logits_hide_a_wrong_trace(monkeypatch, values, rule):
    monkeypatch.setattr(rules.Elementwise, rule, lambda self, x, *_: x)
    verdict = check.check(values["model_type"], values, may_trace=True)
    assert "gives logprobs that differ" in str(verdict.untraced)


@slow
def test_what_begins_past_the_checked_positions_is_traced_or_refused(olmo, monkeypatch):
    plain = Olmo2RotaryEmbedding.forward

    def late(is_late):
        def forward(self, x, position_ids):
            gain = 1 + is_late(position_ids[..., None]).float()
            return [each * gain for each in plain(self, x, position_ids)]

        monkeypatch.setattr(Olmo2RotaryEmbedding, "forward", forward)

    late(lambda places: places >= 100)
    with tiny_llm(olmo) as llm:
        assert "traced" in llm.notes["model code"]
        prompt = {"prompt_token_ids": list(range(3, 113))}
        [output] = llm.generate([prompt], SamplingParams(logprobs=3, max_tokens=3))
    assert_matches(output, load_eagerly(olmo))

    late(lambda places: places.max() >= 100)
    with pytest.raises(EngineError, match="depends on the tokens beside it"):
        tiny_llm(olmo)


def test_a_model_whose_results_differ_is_refused_despite_the_flag(olmo, monkeypatch):
    plain = layers.PackedEmbedding.forward
    monkeypatch.setattr(layers.PackedEmbedding, "forward", lambda *given: plain(*given) * 1.5)
    with pytest.raises(EngineError, match=r"'Olmo2ForCausalLM'.*differ from transformers' by"):
        build(olmo, allow_unverified_model=True)


def test_one_that_cannot_be_checked_needs_the_flag_and_is_not_traced(olmo, tmp_path, monkeypatch):
    make_checks_impossible(monkeypatch, tmp_path)
    with pytest.raises(EngineError, match=r"could not be checked.*--allow-unverified-model"):
        build(olmo)
    assert build(olmo, allow_unverified_model=True)[1].tier == "python"


def test_a_verdict_is_kept_until_something_that_it_rests_on_changes(olmo, tmp_path, monkeypatch):
    compared, values = [], Checkpoint(olmo).hf_config
    monkeypatch.setattr(check, "_compare", lambda *_: compared.append(1) or check.Verdict("why"))

    def is_compared(**changes):
        compared.clear()
        assert check.check("Olmo2ForCausalLM", values | changes, True) == check.Verdict("why")
        return bool(compared)

    assert [is_compared(), is_compared(), is_compared(rms_norm_eps=0.1)] == [True, False, True]
    for name, value in (("_VERSION", -1), ("_digest", str), ("transformers.__version__", "9")):
        monkeypatch.setattr(f"{check.__name__}.{name}", value)
        assert [is_compared(), is_compared()] == [True, False]
    for file in (tmp_path / "cache").rglob("*.json"):
        file.write_text(file.read_text()[:-9])
    assert is_compared()


@slow
def test_the_text_model_inside_a_multimodal_one_is_traced(tmp_path):
    values = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
    values["text_config"] = {"model_type": "olmo2"}
    reference = tiny.save_tiny(tiny.tiny_values(values), tmp_path)
    assert build(tmp_path)[1].tier == "traced"
    assert_parity(tmp_path, reference=reference)


def test_shrinking_keeps_every_kind_of_layer_and_the_size_of_heads():
    values = {
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "num_hidden_layers": 40,
        "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 10,
        "mlp_only_layers": [5, 30],
        "sliding_window": 4096,
        "rope_scaling": {"type": "yarn", "factor": 8.0},
        "quantization_config": {"quant_method": "fp8"},
    }
    before = json.dumps(values)
    assert shrink(values, {"vocab_size": 32_000, "hidden_act": "silu"}) == {
        "hidden_size": 512,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 6,
        "layer_types": values["layer_types"][:6],
        "mlp_only_layers": [5],
        "sliding_window": WINDOW,
        "rope_scaling": values["rope_scaling"],
        "vocab_size": 300,
        "dtype": "float32",
    }
    assert json.dumps(values) == before


@pytest.mark.parametrize("count", range(1, 7))
def test_lists_of_layers_stay_as_long_as_a_shrunken_model(count):
    small = shrink({"num_hidden_layers": count, "layer_types": ["full_attention"] * count})
    assert len(small["layer_types"]) == small["num_hidden_layers"]

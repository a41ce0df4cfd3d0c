from contextlib import closing

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from engine.models.registry import model_spec
from tests.support.models import load_reference, reference_logprobs, save_tiny_llama
from tests.support.steps import score, start

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "plain": {},
    "sharded": {"max_shard_size": "100KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "odd sizes": {"hidden_size": 78, "intermediate_size": 101, "head_dim": 22, "vocab_size": 307},
    "wide heads": {"head_dim": 64, "num_key_value_heads": 6},
    "llama3 rope": {"rope_parameters": LLAMA3},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "gelu": {"hidden_act": "gelu"},
    "gelu tanh": {"hidden_act": "gelu_pytorch_tanh"},
    "relu": {"hidden_act": "relu"},
}


def assert_matches_transformers(folder, **settings):
    rng = np.random.default_rng(1)
    sequences = [rng.integers(300, size=length).tolist() for length in (300, 7, 70)]
    with closing(start(folder, dtype="float32", **settings)) as executor:
        scores = score(executor, sequences, chunk=37)
    reference = load_reference(folder)
    for tokens, ours in zip(sequences, scores, strict=True):
        theirs = reference_logprobs(reference, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(tmp_path, variant):
    assert_matches_transformers(save_tiny_llama(tmp_path, **VARIANTS[variant]))


@pytest.mark.parametrize("names", [["lm_head"], ["lm_head", "model.embed_tokens"]], ids=len)
def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path, names):
    path = save_tiny_llama(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tied = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": tied.clone() for name in names}, path)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("backend", [None, "reference"])
def test_every_way_of_running_matches_transformers(tiny_llama, eager, backend):
    assert_matches_transformers(tiny_llama, enforce_eager=eager, attention_backend=backend)


def test_dropping_a_model_frees_its_weights_with_no_collection(tiny_llama):
    import gc
    import weakref

    from engine.models.builder.parts import Parts
    from engine.models.checkpoint.checkpoint import Checkpoint

    gc.disable()
    try:
        model_spec(Checkpoint(tiny_llama)).build(parts := Parts("float32", 16))
        matrices = [weakref.ref(matrix) for matrix in parts.matrices]
        del parts
        assert matrices
        assert not any(matrix() for matrix in matrices)
    finally:
        gc.enable()

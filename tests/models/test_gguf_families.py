"""Each family's GGUF file gives what transformers gives for the model that it was made from."""

import numpy as np
import pytest
import torch

from engine import EngineError, SamplingParams
from tests.support.families import (
    SIZES,
    TINY_FAMILIES,
    assert_matches,
    load_eagerly,
    save_tiny,
    shake,
    tiny_llm,
)
from tests.support.gguf_families import convert
from tests.support.routed_families import ROUTED_FAMILIES

pytestmark = pytest.mark.slow

TOKENS = list(range(5, 65))
GEMMA = {"query_pre_attn_scalar": 32}
YARN = TINY_FAMILIES["deepseek_v3"]["rope_parameters"] | {"mscale": 0.7}
# What differs from the usual tiny models is what a GGUF file cannot record.
CASES = {
    "mixtral": ("mixtral", {}),
    "smollm3": ("smollm3", {"use_sliding_window": False, "sliding_window": None}),
    "phi3": ("phi3", {}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3n": ("gemma3n_text", {}),
    "gemma4": ("gemma4_text", {}),
    "gemma4 unified": ("gemma4_unified_text", {}),
    "llama4": ("llama4_text", {"attention_chunk_size": 8192, "floor_scale": 8192}),
    "deepseek2": ("deepseek_v3", {"rope_parameters": YARN}),
    "deepseek32": ("deepseek_v32", {"rope_parameters": YARN}),
    "mamba2": ("mamba2", {}),
    "granite": ("granitemoehybrid", {}),
    "dense granite": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "lfm2": ("lfm2", {}),
    "kimi": ("deepseek_v3", {"rope_parameters": YARN | {"beta_fast": 1.0}}),
    **{family: (family, {}) for family in ROUTED_FAMILIES},
}


def saved(case, folder):
    family, changes = CASES[case]
    return save_tiny(family, folder, **changes)


def generated(path):
    with tiny_llm(path, max_model_len=128) as llm:
        params = SamplingParams(max_tokens=2, logprobs=3, prompt_logprobs=3, ignore_eos=True)
        return llm.generate([TOKENS], params)[0], llm.notes["weights"]


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_the_logprobs_of_its_model(tmp_path, case):
    output, _ = generated(convert(saved(case, tmp_path), tmp_path / "model.gguf"))
    assert_matches(output, load_eagerly(tmp_path))


@pytest.mark.parametrize("case", ["gpt2", "llama4", "granite"])
def test_transposed_and_joined_matrices_keep_their_blocks(tmp_path, case):
    output, note = generated(convert(saved(case, tmp_path), tmp_path / "model.gguf", "Q8_0"))
    assert note.endswith("Q8_0 (as stored)")
    assert_matches(output, load_eagerly(tmp_path), atol=0.5)


def test_deepseeks_softmax_router_is_refused_by_name(tmp_path):
    path = convert(saved("deepseek2", tmp_path), tmp_path / "model.gguf", expert_gating_func=1)
    with pytest.raises(EngineError, match="the router of DeepSeek V2"):
        tiny_llm(path)


@pytest.mark.parametrize(("pooling", "rows"), [(1, slice(None)), (2, slice(1))])
def test_a_bert_file_embeds_as_its_pooling_type_says(tmp_path, pooling, rows):
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    shake(model := BertModel(BertConfig(**SIZES)).eval())
    model.save_pretrained(tmp_path)
    with tiny_llm(convert(tmp_path, tmp_path / "model.gguf", pooling_type=pooling)) as llm:
        [output] = llm.embed([{"prompt_token_ids": TOKENS}])
    with torch.no_grad():
        pooled = model(torch.tensor([TOKENS])).last_hidden_state[0, rows].mean(0)
    np.testing.assert_allclose(output.outputs.embedding, pooled / pooled.norm(), atol=1e-4)

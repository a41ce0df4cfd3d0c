"""Compiling beside the engine's other features."""

import pytest
from numpy.testing import assert_allclose

from engine import SamplingParams
from tests.support import pooling
from tests.support.adapters import save_adapter
from tests.support.compiling import assert_like_eager, start
from tests.support.families import assert_matches, save_tiny
from tests.support.images import noise, question, save_tiny_vlm

pytestmark = pytest.mark.slow


def entries(cache):
    return sorted(path.name.rpartition("-")[0] for path in cache.glob("[!.]*"))


def test_a_draft_model_has_an_entry_of_its_own(tiny_llama, tmp_path, cache):
    draft = save_tiny("llama", tmp_path / "draft", num_hidden_layers=1)
    speculation = {"model": str(draft), "num_speculative_tokens": 2}
    assert_like_eager(tiny_llama, speculative_config=speculation)
    assert entries(cache) == ["backbone-rank0", "draft-rank0"]


def test_an_image_encoder_has_an_entry_of_its_own(tmp_path, cache):
    model = save_tiny_vlm(tmp_path / "model", "gemma3")

    def ask(**settings):
        with start(model, skip_tokenizer_init=False, max_num_batched_tokens=32, **settings) as llm:
            params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
            [output] = llm.chat(question(noise(40, 30), "What?"), params)
            return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob

    tokens, logprob = ask(compile=False)
    assert ask(acme_graphs=True) == (tokens, pytest.approx(logprob, abs=1e-3))
    assert entries(cache) == ["backbone-rank0", "encoder-rank0"]


@pytest.mark.parametrize("flag", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_has_an_entry_of_its_own(tiny_llama, cache, flag):
    assert_like_eager(tiny_llama, platform="cpu", compile_backend="eager", **{flag: 2})
    assert entries(cache) == ["backbone-rank0", "backbone-rank1"]


def test_embeddings_are_eagers(tmp_path):
    model = pooling.save_tiny(tmp_path / "model", "BertModel")

    def embed(**settings):
        usual = {"skip_tokenizer_init": False, "max_model_len": 64, "max_num_batched_tokens": 64}
        with start(model, **usual, **settings) as llm:
            return pooling.embeddings(llm.embed(pooling.TEXTS))

    assert_allclose(embed(acme_graphs=True), embed(compile=False), atol=1e-5)


def test_a_lora_adapter_matches_peft(tiny_llama, tmp_path):
    adapter = tmp_path / "adapter"
    reference = save_adapter(tiny_llama, adapter, r=4, target_modules=["q_proj", "down_proj"])
    with start(tiny_llama, lora_modules=[f"mine={adapter}"]) as llm:
        params = SamplingParams(max_tokens=3, logprobs=3)
        [output] = llm.generate([{"prompt_token_ids": [5, 6, 7]}], params, lora_request="mine")
    assert_matches(output, reference)


def test_an_adapter_that_is_replaced_during_sleep_gets_its_own_code(tiny_llama, tmp_path):
    adapter = tmp_path / "adapter"
    save_adapter(tiny_llama, adapter, r=4, target_modules=["q_proj"])
    with start(tiny_llama, lora_modules=[f"mine={adapter}"]) as llm:
        llm.sleep(2)
        reference = save_adapter(tiny_llama, adapter, r=4, target_modules=["q_proj", "down_proj"])
        llm.wake_up()
        params = SamplingParams(max_tokens=3, logprobs=3)
        [output] = llm.generate([{"prompt_token_ids": [5, 6, 7]}], params, lora_request="mine")
    assert_matches(output, reference)

"""Pooling and images under the settings that change how a step runs."""

import pytest
from numpy.testing import assert_allclose

from engine import LLM, EngineError, SamplingParams
from engine.models.builder.parts import Parts
from engine.models.builder.shard import Shard, Share
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import model_spec
from tests.support.images import noise, question, save_tiny_vlm
from tests.support.pooling import TEXTS, embeddings, save_tiny

SMALL = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 32, "max_model_len": 64}
EAGER = pytest.param({"enforce_eager": True}, id="eager")
XLA = pytest.param({"platform": "xla"}, id="xla", marks=pytest.mark.slow)
STAGES = pytest.param({"pipeline_parallel_size": 2}, id="stages", marks=pytest.mark.slow)
SHARED = pytest.param({"tensor_parallel_size": 2}, id="shared", marks=pytest.mark.slow)
COMPILED = pytest.param(
    {"compile": True, "compile_backend": "eager"}, id="compiled", marks=pytest.mark.slow
)
SETTINGS = [EAGER, XLA, STAGES, SHARED, COMPILED]


def run(folder, work, **settings):
    with LLM(folder, kv_cache_memory_bytes="1M", **SMALL | settings) as llm:
        result = work(llm)
        llm.sleep(2)
        llm.wake_up()
        assert work(llm) == result
    return result


def embed(llm):
    return embeddings(llm.embed(TEXTS))


@pytest.mark.parametrize("settings", SETTINGS)
def test_embeddings_are_the_same(tmp_path, settings):
    parallel = any(name.endswith("parallel_size") for name in settings)
    folder = save_tiny(tmp_path, "LlamaModel" if parallel else "BertModel")
    assert_allclose(run(folder, embed, **settings), run(folder, embed), atol=1e-4)


def test_a_quantised_encoder_is_close(tmp_path):
    folder = save_tiny(tmp_path, "BertModel")
    assert_allclose(run(folder, embed, quantization="int8"), run(folder, embed), atol=0.1)


def test_an_encoder_is_not_shared_out(tmp_path):
    spec = model_spec(Checkpoint(save_tiny(tmp_path, "BertModel")))
    with pytest.raises(EngineError, match="--data-parallel-size"):
        spec.build(Parts("float32", 64, Shard(tensor=Share(0, 2))))


@pytest.mark.parametrize("settings", SETTINGS)
def test_answers_about_an_image_are_the_same(tmp_path, settings):
    def ask(llm):
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
        image = {"url": noise(9, 9), "detail": "low"}
        [output] = llm.chat(question("What is in this picture?", image), params)
        return [*output.outputs[0].token_ids, output.outputs[0].cumulative_logprob]

    folder = save_tiny_vlm(tmp_path, "idefics3" if "platform" in settings else "gemma3")
    assert_allclose(run(folder, ask, **settings), run(folder, ask), atol=1e-3)

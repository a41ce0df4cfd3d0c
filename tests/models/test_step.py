"""A step's named outputs, and the state that its layers declare."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from engine import EngineError, SamplingParams
from engine.models.builder.parts import Parts
from engine.models.families import DECODERS, hybrids
from engine.models.families import reading as read
from engine.models.hf_config import HfConfig, read_json
from engine.models.layers.recurrent import ShortConvolution
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import Ops, StepPlan
from engine.worker.runner import Runner
from engine_cpu.graphs import NativeReplay
from tests.support.families import VOCAB, load_eagerly, save_tiny, tiny_llm
from tests.support.steps import start

TOKENS = np.random.default_rng(0).integers(3, VOCAB, size=30, dtype=np.int32)
ROWS = np.array([4, 29], np.int32)
SMALL = {"dtype": "float32", "kv_cache_memory_bytes": 8 << 20}
slow = pytest.mark.slow


@pytest.fixture
def seen(monkeypatch):
    """Asks every model for three outputs, and holds those of the last step."""
    seen, init, forward = {}, Parts.__init__, Runner.forward

    def asking(parts, *args, **kwargs):
        init(parts, *args, **kwargs | {"outputs": ("hidden", "logits", "last_hidden")})

    def noting(runner, plan):
        seen.update(outputs := forward(runner, plan))
        return outputs

    monkeypatch.setattr(Parts, "__init__", asking)
    monkeypatch.setattr(Runner, "forward", noting)
    return seen


@pytest.mark.parametrize(
    ("family", "platform", "how"),
    [
        ("llama", "cpu", "one native call"),
        pytest.param("llama", "cpu", "eager", marks=slow),
        pytest.param("gemma3n_text", "cpu", "one native call", marks=slow),  # It shares KV.
        pytest.param("llama", "xla", "compiled", marks=slow),
    ],
)
def test_one_step_gives_logits_and_hidden_states(
    tmp_path, monkeypatch, seen, family, platform, how
):
    monkeypatch.setattr(NativeReplay, "several_outputs", how != "eager")
    reference = load_eagerly(save_tiny(family, tmp_path))
    limits = {"max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    limits |= {"cpu_threads": 1} if platform == "cpu" else {}
    with closing(start(tmp_path, platform=platform, **SMALL, **limits)) as executor:
        capacity = executor.capacity
        assert how in capacity.notes["kernels"]
        count, width = len(capacity.tables), -(-len(TOKENS) // capacity.block_size)
        tables = tuple(np.arange(count * width, dtype=np.int32).reshape(count, 1, width))
        starts = np.array([0, len(TOKENS)], np.int32)
        executor.submit(StepPlan(TOKENS, starts, starts[1:], tables, ROWS)).result()
        ours = {name: rows.cpu().clone() for name, rows in seen.items()}
    with torch.no_grad():
        ids = torch.from_numpy(TOKENS).long()[None]
        hidden, logits = reference.model(ids).last_hidden_state[0], reference(ids).logits[0]
    theirs = {"hidden": hidden, "last_hidden": hidden[ROWS], "logits": logits[ROWS]}
    for name, expected in theirs.items():
        torch.testing.assert_close(ours[name][: len(expected)], expected, rtol=0, atol=2e-4)


@slow
def test_several_outputs_are_not_compiled(tiny_llama, seen):
    with pytest.raises(EngineError, match="Leave out --compile"):
        start(tiny_llama, compile=True, compile_backend="eager", **SMALL)


def test_layers_may_each_have_state_of_another_shape(tmp_path, monkeypatch):
    def uneven(config):
        def layer(i):
            if i % 2:
                mixer = read.attention(config.with_defaults(head_dim=16 * i), i)
            else:
                mixer = ShortConvolution(f"model.layers.{i}.conv", width=2 + i)
            return read.layer(config, i, mixer, read.mlp(config, i))

        return replace(hybrids.lfm2(config), layers=tuple(map(layer, range(4))), num_layers=4)

    monkeypatch.setitem(DECODERS, "Lfm2ForCausalLM", uneven)
    save_tiny("lfm2", tmp_path)
    parts = Parts("float32", 64)
    uneven(HfConfig(read_json(tmp_path / "config.json"))).build(parts)
    shapes = [cache.spec.state_shape for cache in parts.caches]
    assert shapes == [(1, 64, 1), (2, 2, 16), (1, 64, 3), (2, 2, 48)]
    random, tensors = torch.Generator().manual_seed(0), {}

    def draw(name, shape):
        return tensors.setdefault(
            name, torch.randn(shape, generator=random) * 0.2 + (len(shape) == 1)
        )

    load_weights(parts, draw, Ops(torch.float32, torch.device("cpu")), Formats(4, "float32", None))
    save_file(tensors, tmp_path / "model.safetensors")

    def logprobs(**settings):
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        with tiny_llm(tmp_path, max_model_len=64, **settings) as llm:
            [output] = llm.generate([TOKENS.tolist()], params)
        return [entry.logprob for each in output.prompt_logprobs[1:] for entry in each.values()]

    # In one step no state is read back, so it cannot matter where any was put.
    whole = logprobs(attention_backend="reference", enforce_eager=True)
    np.testing.assert_allclose(logprobs(max_num_batched_tokens=7), whole, atol=1e-3)

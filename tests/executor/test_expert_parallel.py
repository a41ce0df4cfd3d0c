"""--enable-expert-parallel on CPU ranks, against transformers."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from engine import EngineError, SamplingParams
from engine.models.builder.parts import Parts
from engine.models.builder.rows import Rows
from engine.models.builder.shard import Shard, Share
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.reader import Reader, stored_tensors
from engine.models.checkpoint.stored import read_pieces
from engine.models.layers.experts import Experts
from engine.models.layers.router import ExpertRouter
from engine.models.registry import model_spec
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import Ops
from tests.models.test_quantized_checkpoints import quantize
from tests.support.checkpoints import save_mxfp4_gpt_oss
from tests.support.families import assert_matches, load_eagerly, save_tiny, tiny_llm
from tests.support.interpreter import interpreter

__all__ = ["interpreter"]

STACKS = "gate_up_proj", "down_proj"
slow = pytest.mark.slow
PROMPTS = [list(range(20, 61)), [7, 8, 9]]


def served(folder, ranks, **settings):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=3, prompt_logprobs=3)
    settings |= {"tensor_parallel_size": ranks, "enable_expert_parallel": True}
    with tiny_llm(folder, max_model_len=64, max_num_batched_tokens=32, **settings) as llm:
        assert f"tensor {ranks} with whole experts" in llm.notes["workers"]
        return llm.generate([{"prompt_token_ids": each} for each in PROMPTS], params), llm.notes


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("gpt_oss", 3, {}),  # Interleaved stacks with biases, and 4 experts.
        ("deepseek_v3", 2, {}),  # A shared expert, and groups.
        pytest.param("qwen3_moe", 4, {}, marks=slow),  # 6 experts.
        pytest.param("mixtral", 2, {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("llama4_text", 3, {}, marks=slow),
        pytest.param("granitemoehybrid", 2, {}, marks=slow),
        pytest.param("qwen3_moe", 2, {"enforce_eager": True}, marks=slow),
    ],
)
def test_ranks_with_whole_experts_match_transformers(in_threads, tmp_path, family, ranks, settings):
    reference = load_eagerly(save_tiny(family, tmp_path))
    for output in served(tmp_path, ranks, **settings)[0]:
        assert_matches(output, reference)


@slow
@pytest.mark.parametrize("settings", [{}, {"compile": True, "compile_backend": "eager"}], ids=str)
def test_it_runs_in_processes_and_compiled(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    folder = save_tiny("qwen3_moe", tmp_path / "model")
    for output in served(folder, 2, **settings)[0]:
        assert_matches(output, load_eagerly(folder))


@slow
def test_a_checkpoints_integers_are_kept(in_threads, tmp_path):
    folder, plain = quantize(save_tiny("qwen3_moe", tmp_path / "first"), tmp_path, "int8-channel")
    outputs, notes = served(folder, 2)
    assert "int8 (repacked without loss" in notes["weights"]
    for output in outputs:  # The CPU rounds the activations of such a matmul too.
        reference = load_eagerly(plain)(torch.tensor([output.prompt_token_ids])).logits[0]
        errors = [
            abs(entry.logprob - reference[position].log_softmax(0)[token].item())
            for position, entries in enumerate(output.prompt_logprobs[1:])
            for token, entry in entries.items()
        ]
        assert torch.tensor(errors).median() < 0.05


@slow
def test_stacks_of_mxfp4_experts_are_shared_out(in_threads, tmp_path):
    folder, plain = save_mxfp4_gpt_oss(tmp_path)
    for output in served(folder, 3)[0]:
        assert_matches(output, load_eagerly(plain), 0.04)  # The CPU rounds their activations.


def loaded(folder, rank, size):
    checkpoint = Checkpoint(folder)
    parts = Parts("float32", 64, Shard(Share(rank, size), whole_experts=True))
    model_spec(checkpoint).build(parts)
    formats = Formats(model_spec(checkpoint).num_layers, "float32", None)
    with stored_tensors(model_spec(checkpoint).tensors(checkpoint), parts.names) as read:
        load_weights(parts, read, Ops(torch.float32, torch.device("cpu")), formats)
    return {m.role: m.value.unpack() for m in parts.matrices if m.layer == 1}


def test_a_rank_reads_and_holds_only_its_own_experts(tmp_path, monkeypatch):
    stored = load_file(save_tiny("qwen3_moe", tmp_path) / "model.safetensors")
    asked, source = set(), Reader.source
    monkeypatch.setattr(Reader, "source", lambda self, name: asked.add(name) or source(self, name))
    for rank, own in enumerate([[0], [1, 2], [3], [4, 5]]):
        asked.clear()
        held = loaded(tmp_path, rank, 4)
        assert {int(name.split(".")[5]) for name in asked if ".experts." in name} == set(own)
        for role, kinds in (("gate_up", ["gate", "up"]), ("down", ["down"])):
            names = [f"model.layers.1.mlp.experts.{e}.{k}_proj.weight" for e in own for k in kinds]
            assert torch.equal(held[role], torch.cat([stored[name] for name in names]))


def test_a_rank_reads_and_holds_only_its_part_of_a_stack(tmp_path, monkeypatch):
    stored = load_file(save_tiny("gpt_oss", tmp_path) / "model.safetensors")
    name, seen = "model.layers.1.mlp.experts.down_proj", {}

    def noted(pieces, read):
        found = read_pieces(pieces, read)
        seen[pieces[0].name] = found, read(pieces[0].name, pieces[0].shape)
        return found

    monkeypatch.setattr("engine.models.weights.loading.read_pieces", noted)
    for rank, own in enumerate([[0], [1], [2, 3]]):
        assert torch.equal(loaded(tmp_path, rank, 3)["down"], stored[name][own].mT.flatten(0, 1))
        pieces, mapped = seen[name]  # A view reads nothing until it is packed.
        assert [piece.data_ptr() for piece in pieces] == [mapped[i].data_ptr() for i in own]


@slow
@pytest.mark.parametrize("bias", [False, True])
def test_the_triton_kernels_leave_out_other_ranks_experts(interpreter, bias):
    from engine_triton.ops import TritonOps

    router, cpu = ExpertRouter("router", 5, 2), torch.device("cpu")
    stacked = {"matrices": STACKS, "layout": "transposed"}
    experts = Experts("experts", router, 32, "silu", bias=bias, **stacked)

    def read(name, shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(len(name))) / 4

    def share(ops, shard):
        parts = Parts("float32", 64, shard)
        parts.tensor_peers.value = SimpleNamespace(all_reduce=lambda x: x)
        block = experts.build(parts, 64)
        load_weights(parts, read, ops, Formats(1, "float32", None))
        return block.finish(Rows(ops, {}), read("x", (7, 64)))

    shards = [Shard(Share(rank, 2), whole_experts=True) for rank in range(2)]
    total = sum(share(TritonOps(torch.float32, cpu), shard) for shard in shards)
    torch.testing.assert_close(total, share(Ops(torch.float32, cpu), Shard()), atol=1e-4, rtol=0)


def test_every_rank_needs_an_expert(tmp_path):
    with pytest.raises(EngineError, match=r"only 2 experts.*leave out --enable-expert-parallel"):
        loaded(save_tiny("mixtral", tmp_path, num_local_experts=2), 0, 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dense_model_refuses_the_flag(in_threads, tiny_llama, ranks, caplog):
    with pytest.raises(EngineError, match=r"--enable-expert-parallel is for a mixture.*Leave"):
        tiny_llm(tiny_llama, tensor_parallel_size=ranks, enable_expert_parallel=True)
    assert ("no effect without --tensor-parallel-size" in caplog.text) == (ranks == 1)

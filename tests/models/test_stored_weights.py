"""A device that computes from a stored format is handed the checkpoint's own bits."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from engine import EngineError
from engine.models.builder.shard import Shard, Share
from engine.models.checkpoint.reader import random_tensors, stored_tensors
from engine.models.hub.finding import find_checkpoint
from engine.models.weights.loading import load_weights
from engine.plugin import Blocks, Config, Device, Minifloats, Ops, Weight, join_pieces
from engine.worker.setup import build_setup, formats_of
from engine_attention.reference import ReferenceBackend
from tests.models.test_quantized_checkpoints import (
    awq,
    compressed,
    declared_beside,
    eight_bit_floats,
    fp8,
    gptq,
    group_of,
    modelopt,
    scores,
)
from tests.support.checkpoints import rewrite, save_mxfp4_gpt_oss
from tests.support.families import save_tiny
from tests.support.gguf_files import write_gguf

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")  # AutoRound's.

KINDS = ("FP8", "MXFP4", "NVFP4", "Q4_K", "Q6_K", "Q5_0", "Q8_0")
SECOND_OF_TWO = Shard(Share(1, 2))
WIDE = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 1}


class KeepingOps(Ops):
    """A weight's tensors are the ones that it was handed."""

    stored_kinds = KINDS
    quantizations = ("int8", "int4")

    def pack(self, matrix, format):
        weight = super().pack(matrix, "float32")
        return Weight(weight.shape, format, weight.tensors)

    def pack_stored(self, pieces):
        pieces = join_pieces(pieces)
        fields = [each for piece in pieces for each in vars(piece).values()]
        tensors = tuple(each for each in fields if isinstance(each, torch.Tensor))
        assert all(tensor.is_contiguous() for tensor in tensors)
        shape = sum(piece.shape[0] for piece in pieces), pieces[0].shape[1]
        return Kept(shape, "int8", tensors).of(pieces)

    def pack_quantized(self, matrix):
        return Kept(tuple(matrix.values.shape), f"int{matrix.bits}", ()).of([matrix])


class Kept(Weight):
    def of(self, pieces):
        self.pieces = pieces
        return self

    def unpack(self):
        return torch.cat([piece.unpack() for piece in self.pieces])


class Host(Device):
    def __init__(self, ops):
        super().__init__()
        self._ops = ops

    def ops(self, dtype):
        return self._ops(torch.float32, self.torch_device)

    def free_memory(self):
        return 1 << 30


class Loaded:
    def __init__(self, model, shard=None, ops=KeepingOps, **settings):
        self.setup, self.config = planned(model, shard, ops, **settings)
        [built] = self.setup.models
        files, parts = built.tensors, built.parts
        dummy = self.config.load_format == "dummy"
        with (
            random_tensors(files.checkpoint)
            if dummy
            else stored_tensors(files, parts.names) as read
        ):
            self.note = load_weights(
                parts, read, self.setup.ops, formats_of(self.config, built, self.setup.ops)
            )
        self.weights = {(each.layer, each.role): each.value for each in parts.matrices}

    def kinds(self):
        """By role, those of the pieces that the device was handed."""
        kept = {role: each for (_, role), each in self.weights.items() if isinstance(each, Kept)}
        return {role: [piece.kind for piece in each.pieces] for role, each in kept.items()}


def planned(model, shard=None, ops=KeepingOps, **settings):
    config = Config(str(model), dtype="float32", **settings)
    backends = {"reference": ReferenceBackend()}
    return build_setup(
        config, [find_checkpoint(config)], Host(ops), backends, shard or Shard()
    ), config


def checked(model, plain, shard=None, rtol=0.0):
    """It has the values of `plain`, and the size that was estimated."""
    found, expected = Loaded(model, shard), Loaded(plain, shard, Ops)
    assert found.weights.keys() == expected.weights.keys()
    for key, weight in expected.weights.items():
        assert found.weights[key].shape == weight.shape
        torch.testing.assert_close(found.weights[key].unpack(), weight.unpack(), rtol=rtol, atol=0)
    assert found.setup.weight_bytes == pytest.approx(found.setup.loaded_bytes(), rel=0.01)
    return found


def fp4(weight, format, config_groups):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**config_groups["all"])
    shape = len(weight), weight.shape[1] // scheme.weights.group_size
    if format.startswith("mx"):
        state = {"weight_scale": torch.randint(-6, -2, shape).float().exp2()}
    else:
        scales = (100 + 300 * torch.rand(shape)).to(torch.float8_e4m3fn).float()
        state = {"weight_scale": scales, "weight_global_scale": 3000 + 3000 * torch.rand(1)}
    library = BaseCompressor.get_value_from_registry(format)
    tensors = library.compress(state | {"weight": weight}, scheme)
    values = library.decompress(tensors, scheme)["weight"].float()
    return tensors | {"input_global_scale": torch.ones(1)}, values


def modelopt_fp4(weight):
    """The same numbers as compressed-tensors', but for a global scale that multiplies."""
    tensors, values = fp4(weight, **NVFP4)
    renamed = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}
    return renamed | {"weight_scale_2": 1 / tensors["weight_global_scale"][0]}, values


four_bit_floats = partial(group_of, type="float", num_bits=4)
NVFP4 = four_bit_floats("nvfp4-pack-quantized", strategy="tensor_group", group_size=16)
MXFP4 = four_bit_floats("mxfp4-pack-quantized", strategy="group", group_size=32)
BF16 = 2**-8  # compressed-tensors rounds its NVFP4 values to bfloat16.


def case(method, writer, settings, kind, rtol=0.0):
    return {"quant_method": method, **settings}, partial(writer, **settings), kind, rtol


CASES = {
    "fp8-blocks": case("fp8", fp8, {"weight_block_size": [128, 128]}, "FP8"),
    "fp8-tensor": case("fp8", fp8, {}, "FP8"),
    "channel": case("compressed-tensors", compressed, eight_bit_floats(strategy="channel"), "FP8"),
    "ragged-blocks": case(
        "compressed-tensors",
        compressed,
        eight_bit_floats(strategy="block", block_structure=[48, 128]),
        "FP8",
    ),
    "mxfp4": case("compressed-tensors", fp4, MXFP4, "MXFP4"),
    "nvfp4": case("compressed-tensors", fp4, NVFP4, "NVFP4", BF16),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, modelopt_fp4, "NVFP4", BF16),
}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = WIDE | {"moe_intermediate_size": 256, "num_experts": 2, "mlp_only_layers": []}
    return save_tiny("qwen3_moe", tmp_path_factory.mktemp("mixture"), **sizes)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("dense"), **WIDE, intermediate_size=512)


def quantize(original, root, config, writer, ends=("_proj.weight",)):
    """The quantised model's folder, and that of a plain one with its library's values."""
    stored, plain = {}, load_file(original / "model.safetensors")
    torch.manual_seed(0)
    for name, weight in list(plain.items()):
        pieces = {"weight": weight}
        if name.endswith(ends):
            pieces, plain[name] = writer(weight)
        stem = name.removesuffix("weight")
        stored |= {stem + end: x for end, x in pieces.items()} if stem != name else {name: weight}
    folder = rewrite(original, root / "quantized", stored, quantization_config=config)
    return folder, rewrite(original, root / "plain", plain)


def slow_unless(names, *quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_unless(CASES, "fp8-blocks", "nvfp4", "modelopt"))
def test_layers_and_experts_keep_their_minifloats(mixture, tmp_path, name):
    config, writer, kind, rtol = CASES[name]
    folder, plain = quantize(mixture, tmp_path, config, writer)
    kinds = {role: [kind] for role in ("qkv", "out", "gate_up", "down")}
    checked(folder, plain, SECOND_OF_TWO, rtol)
    found = checked(folder, plain, None, rtol)
    assert (found.kinds(), found.note, found.setup.format) == (kinds, f"{kind} (as stored)", kind)

    (folder / "model.safetensors").unlink()
    assert planned(folder)[0].weight_bytes == found.setup.weight_bytes
    random = Loaded(folder, load_format="dummy")
    assert random.kinds() == kinds
    assert random.setup.weight_bytes == random.setup.loaded_bytes() == found.setup.loaded_bytes()
    for weight in random.weights.values():
        assert weight.unpack().std() == pytest.approx(0.02, rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("shard", [None, SECOND_OF_TWO])
def test_the_delta_rules_layers_keep_their_fp8_blocks(tmp_path, shard):
    """As Qwen publishes them: the few rows that give the gates are not quantised."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    original = save_tiny("qwen3_5_text", tmp_path / "original", **sizes)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config["modules_to_not_convert"] = ["in_proj_a", "in_proj_b"]
    writer = partial(fp8, weight_block_size=[128, 128])
    ends = "_proj.weight", "_qkv.weight", "_z.weight"
    assert (
        checked(*quantize(original, tmp_path, config, writer, ends), shard).note
        == "FP8 (as stored)"
    )


def test_modelopt_may_give_each_module_its_own_format(mixture, tmp_path):
    def writer(weight):
        return (modelopt_fp4 if next(experts) else fp8)(weight)

    names = [name for name in load_file(mixture / "model.safetensors") if "_proj" in name]
    experts = (".experts." in name for name in names)
    listed = {
        f"model.language_model.layers.{layer}.{module}": {"quant_algo": algorithm}
        for layer in range(2)
        for module, algorithm in (("self_attn", "FP8"), ("mlp.experts", "W4A16_NVFP4"))
    }
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    folder, plain = quantize(mixture, tmp_path, config, writer)
    found, random = checked(folder, plain, rtol=BF16), Loaded(folder, load_format="dummy")
    assert found.note == "FP8 and NVFP4 (as stored)"
    assert random.setup.weight_bytes == found.setup.loaded_bytes()


def test_a_head_keeps_its_minifloats_too(dense, tmp_path):
    config, writer, *_ = CASES["channel"]
    found = checked(*quantize(dense, tmp_path, config, writer, "lm_head.weight"), SECOND_OF_TWO)
    assert found.kinds() == {"head": ["FP8"]}


def test_scales_for_rows_and_for_blocks_are_joined(dense, tmp_path):
    def writer(weight):
        return fp8(weight, [128, 128] if len(weight) == 256 else None)

    folder, plain = quantize(dense, tmp_path, CASES["fp8-blocks"][0], writer)
    assert checked(folder, plain).kinds()["qkv"] == ["FP8"]


@pytest.mark.parametrize(
    "listed",
    [
        {"modules_to_not_convert": ["model.layers.*.self_attn"]},
        {"ignored_layers": ["o_proj", "model.layers.0.self_attn.k_proj", "mlp.exp"]},
        {"ignore": ["re:.*attn.*"]},
    ],
)
def test_random_weights_leave_out_what_the_config_does(mixture, tmp_path, listed):
    folder = rewrite(mixture, tmp_path, {}, quantization_config=CASES["fp8-blocks"][0] | listed)
    assert Loaded(folder, load_format="dummy").kinds().keys() == {"gate_up", "down"}


def test_random_experts_differ_and_are_not_copied(mixture):
    class Viewing(Ops):
        def pack(self, matrix, format):
            return Weight(tuple(matrix.shape), format, (matrix,))

    weights = Loaded(mixture, ops=Viewing, load_format="dummy").weights
    gate_up, down = (weights[0, role].unpack() for role in ("gate_up", "down"))
    assert gate_up.data_ptr() == down.data_ptr()
    assert not torch.equal(*down.chunk(2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvfp4", "modelopt"])
def test_a_device_without_nvfp4_expands_it(dense, tmp_path, name):
    folder, plain = quantize(dense, tmp_path, *CASES[name][:2])
    found, expected = Loaded(folder, ops=Ops), Loaded(plain, ops=Ops)
    assert "float32 (dequantised from" in found.note
    for key, weight in expected.weights.items():
        torch.testing.assert_close(found.weights[key].unpack(), weight.unpack(), rtol=BF16, atol=0)
    (found, capacity), (expected, _) = scores(folder), scores(plain)  # The CPU has it.
    assert "NVFP4 (as stored)" in capacity.notes["weights"]
    assert np.abs(found - expected).mean() < 0.05


@pytest.mark.parametrize(
    ("piece", "change"),
    [
        ("weight_scale_2", None),
        ("weight_scale", lambda x: x[:, :3]),
        ("weight_scale", lambda x: x.float()),
    ],
)
@pytest.mark.parametrize("ops", [Ops, KeepingOps])
def test_nvfp4_pieces_that_do_not_fit_are_named(dense, tmp_path, piece, change, ops):
    def writer(weight):
        tensors, values = modelopt_fp4(weight)
        old = tensors.pop(piece)
        return tensors | ({piece: change(old)} if change else {}), values

    folder, _ = quantize(dense, tmp_path, CASES["modelopt"][0], writer, "o_proj.weight")
    with pytest.raises(EngineError, match=r"o_proj.weight in .* is damaged"):
        Loaded(folder, ops=ops)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    folder, plain = save_mxfp4_gpt_oss(tmp_path, num_hidden_layers=1)
    kinds = {"gate_up": ["MXFP4"], "down": ["MXFP4"]}
    for shard in (None, SECOND_OF_TWO):
        assert checked(folder, plain, shard).kinds() == kinds
    assert Loaded(folder, load_format="dummy").kinds() == kinds


@pytest.mark.parametrize("form", slow_unless(["tensor", "expert", "output", "NVFP4"], "NVFP4"))
def test_modelopts_transposed_stacks_keep_their_bits(tmp_path, form):
    original = save_tiny("llama4_text", tmp_path / "original", num_hidden_layers=2)
    stored, plain = (load_file(original / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if name.endswith("_proj")]:
        stack = stored[name]
        if form == "NVFP4":
            tensors, values = modelopt_fp4(stack.mT.flatten(0, 1))
            turned = (tensors["weight"], tensors["weight_scale"], values)
            stored[name], scales, plain[name] = (
                x.view(len(stack), -1, x.shape[1]).mT for x in turned
            )
            stored[f"{name}_weight_scale_2"] = tensors["weight_scale_2"]
        else:
            axes = {"tensor": (), "expert": (0,), "output": (0, 2)}[form]
            shape = [size if axis in axes else 1 for axis, size in enumerate(stack.shape)]
            stored[name], scales = (stack * 500).to(torch.float8_e4m3fn), torch.rand(shape) / 300
            plain[name] = stored[name].float() * scales
        stored[f"{name}_weight_scale"] = scales.squeeze()
    kind = form if form == "NVFP4" else "FP8"
    folder, plain = (
        rewrite(original, tmp_path / "q", stored),
        rewrite(original, tmp_path / "p", plain),
    )
    declared_beside(folder, "hf_quant_config.json", modelopt(kind))
    assert checked(folder, plain, SECOND_OF_TWO, BF16).note == f"{kind} (as stored)"
    expanded = Loaded(folder, ops=Ops).weights
    for key, weight in Loaded(plain, ops=Ops).weights.items():
        torch.testing.assert_close(expanded[key].unpack(), weight.unpack(), rtol=BF16, atol=0)


@pytest.mark.slow
def test_latent_attention_expands_only_the_matrix_that_it_transposes(tmp_path):
    original = save_tiny("deepseek_v3", tmp_path / "original")
    found = checked(
        *quantize(original, tmp_path, *CASES["channel"][:2], ("_proj.weight", "mqa.weight"))
    )
    assert found.kinds().keys() == {"qkv", "q", "expand", "out", "gate_up", "down"}
    assert found.note.endswith("compressed-tensors, since the model rearranges it)")


@pytest.mark.slow
@pytest.mark.parametrize(("method", "writer"), [("gptq", gptq), ("awq", awq)])
def test_gptq_and_awq_experts_stay_integers(mixture, tmp_path, method, writer):
    config = {"quant_method": method, "bits": 4, "group_size": 32}
    folder, plain = quantize(mixture, tmp_path, config, writer)
    found, expected = Loaded(folder, SECOND_OF_TWO), Loaded(plain, SECOND_OF_TWO, Ops)
    for key in ((0, "gate_up"), (0, "down")):
        assert [piece.bits for piece in found.weights[key].pieces] == [4]
        assert torch.equal(found.weights[key].unpack(), expected.weights[key].unpack())


def as_gguf(original, root, kind, kinds=None):
    values = write_gguf(original, root / "model.gguf", kind, kinds=kinds)
    return root / "model.gguf", rewrite(original, root / "plain", values)


def test_a_device_with_integer_kernels_alone_repacks_q4_0_and_q8_0(dense, tmp_path):
    class IntegerOps(KeepingOps):
        stored_kinds = ()

    kinds = {"v_proj.weight": "Q8_0", "down_proj.weight": "Q5_0"}
    path, plain = as_gguf(dense, tmp_path, "Q4_0", kinds)
    found, expected = Loaded(path, SECOND_OF_TWO, IntegerOps), Loaded(plain, SECOND_OF_TWO, Ops)
    assert found.note == (
        "float32 (dequantised from Q5_0), int4 (repacked without loss from Q4_0), "
        "int8 (repacked without loss from Q4_0 and Q8_0)"
    )
    for key, weight in expected.weights.items():
        assert torch.equal(found.weights[key].unpack(), weight.unpack())


def test_a_gguf_file_keeps_its_blocks_everywhere(dense, tmp_path):
    finer = dict.fromkeys(["v_proj.weight", "down_proj.weight", "lm_head.weight"], "Q6_K")
    files = as_gguf(dense, tmp_path, "Q4_K", finer)
    found = checked(*files)
    assert found.note == "Q4_K and Q6_K (as stored)"
    assert found.kinds() == {
        "qkv": ["Q4_K", "Q6_K"],
        **{role: ["Q4_K"] for role in ("embedding", "out", "gate_up")},
        **{role: ["Q6_K"] for role in ("down", "head")},
    }
    shared = checked(*files, SECOND_OF_TWO)
    assert found.kinds().keys() - shared.kinds().keys() == {"out"}  # 128 inputs each
    assert shared.note.endswith("(dequantised from Q4_K, since workers' shares split its blocks)")


@pytest.mark.parametrize(
    ("kind", "form"), [("Q5_0", Blocks), ("MXFP4", Blocks), ("NVFP4", Minifloats)]
)
def test_a_gguf_files_experts_keep_their_blocks(mixture, tmp_path, kind, form):
    files = as_gguf(mixture, tmp_path, kind, {"gate.weight": "F32"})
    for shard in (SECOND_OF_TWO, Shard(Share(1, 2), whole_experts=True)):
        found = checked(*files, shard)
        assert found.note == f"{kind} (as stored)"
        assert [type(piece) for piece in found.weights[0, "down"].pieces] == [form]


def test_a_gpt_oss_gguf_file_keeps_its_mxfp4_experts(tmp_path):
    original = save_tiny("gpt_oss", tmp_path / "original", num_hidden_layers=1)
    path, plain = as_gguf(original, tmp_path, "Q8_0", {"_proj": "MXFP4", "router.weight": "F32"})
    for shard in (None, SECOND_OF_TWO):
        assert checked(path, plain, shard).note == "MXFP4 and Q8_0 (as stored)"
    expanded, expected = (Loaded(each, ops=Ops).weights for each in (path, plain))
    assert all(torch.equal(expanded[key].unpack(), expected[key].unpack()) for key in expected)


def test_padding_rows_are_zeros(tmp_path):
    original = save_tiny(
        "llama", tmp_path / "original", **WIDE, vocab_size=301, intermediate_size=512
    )
    head = checked(*as_gguf(original, tmp_path, "Q6_K"), SECOND_OF_TWO).weights[None, "head"]
    assert isinstance(head, Kept)
    assert not head.unpack()[-1].any()


def test_a_stack_of_mixed_kinds_is_expanded_and_the_log_says_so(mixture, tmp_path):
    kinds = {"gate.weight": "F32", "up_proj.weight": "Q6_K"}
    found = checked(*as_gguf(mixture, tmp_path, "Q4_K", kinds))
    assert "gate_up" not in found.kinds()
    assert found.note.endswith("(dequantised from Q4_K and Q6_K, since a stack mixes kinds)")


def test_only_what_is_wider_than_asked_is_rounded_again(tmp_path):
    sizes = WIDE | {"num_hidden_layers": 2, "intermediate_size": 256}
    original = save_tiny("llama", tmp_path / "original", **sizes)
    path, _ = as_gguf(original, tmp_path, "Q4_K", {"lm_head.weight": "Q6_K"})
    note = Loaded(path, quantization="int4").note
    assert note == "Q4_K (as stored), int4 (quantised again from Q6_K)"

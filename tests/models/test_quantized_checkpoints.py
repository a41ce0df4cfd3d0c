"""Each format is written by a library that makes it, and read back against that one's values."""

import json
import shutil
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from engine import EngineError, SamplingParams
from engine.executor.inspection import describe_setup
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.reader import Reader
from engine.models.checkpoint.stored import Stored
from engine.models.formats.pieces import join_floats, join_integers
from engine.models.formats.quantization_config import read_scheme
from engine.models.registry import model_spec
from engine.plugin import Config
from tests.support.checkpoints import rewrite, save_mxfp4_gpt_oss
from tests.support.families import assert_matches, load_eagerly, save_tiny, tiny_llm
from tests.support.steps import score, start

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")  # AutoRound's.

DOWN = "model.layers.0.mlp.down_proj."
TOKENS = [list(range(5, 45))]


def auto_round(module):
    """One of Intel AutoRound's modules that pack and dequantise in plain torch.

    Its packages' own __init__ files are passed over, since they patch transformers.
    """
    root = Path(sys.prefix, "quantizers")
    for name in ("", "_extension", ".utils", ".export", ".export.export_to_awq"):
        package = sys.modules.setdefault(f"auto_round{name}", ModuleType(f"auto_round{name}"))
        package.__path__ = [str(root.joinpath(*package.__name__.split(".")))]
        package.get_packing_device = lambda device: "cpu"
    return import_module(f"auto_round{module}")


@pytest.fixture(scope="module", autouse=True)
def forget_auto_round():
    yield
    for name in [name for name in sys.modules if name.startswith("auto_round")]:
        del sys.modules[name]


def grid(weight, bits, group, symmetric):
    """Scales and zero points, [outputs, groups], for unsigned numbers."""
    groups = weight.unflatten(1, (-1, group if group > 0 else weight.shape[1]))
    scales = (groups.abs().amax(-1) / 2 ** (bits - 1)).half().float()
    shifts = 0 if symmetric else torch.randint(-1, 2, scales.shape)
    return scales, torch.full_like(scales, 2 ** (bits - 1)) + shifts


def as_linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = weight
    return linear


def gptq(weight, bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    maker = auto_round("_extension.torch.qlinear_torch" + "_zp" * (checkpoint_format == "gptq"))
    outputs, inputs = weight.shape
    layer = maker.QuantLinear(bits, group_size, inputs, outputs, False)
    layer.device = "cpu"
    layer.pack(as_linear(weight), *grid(weight, bits, group_size, sym), device="cpu")
    if outputs <= inputs:  # The library follows g_idx only then.
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        layer.register_buffer("g_idx", (order // layer.group_size).int())
    layer.scales = layer.scales.float()  # Or the library would round its products to float16.
    values = layer(torch.eye(inputs)).T
    # The first tools wrote a bias whether the layer had one or not.
    extra = {"scales": layer.scales.half(), "bias": torch.zeros(outputs).half()}
    return layer.state_dict() | extra, values


def awq(weight, bits=4, group_size=32):
    maker = auto_round(".export.export_to_awq.utils")
    scales, zeros = (x.T.contiguous() for x in grid(weight, bits, group_size, False))
    layer = maker.WQLinear_GEMM.from_linear(
        as_linear(weight), bits, group_size, False, scales, zeros, "cpu"
    )
    values = maker.dequantize_gemm(layer.qweight, layer.qzeros, scales, bits, group_size)
    return layer.state_dict(), values.T


def compressed(weight, format, config_groups):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**config_groups["all"])
    args, (outputs, inputs) = scheme.weights, weight.shape
    height, width = args.block_structure or (1, args.group_size or inputs)
    shape = (1,) if args.strategy == "tensor" else (-(-outputs // height), -(-inputs // width))
    top = 448 if args.type == "float" else 2 ** (args.num_bits - 1)
    state = {"weight_scale": ((1 + torch.rand(shape)) * weight.abs().max() / top).half().float()}
    if not args.symmetric:
        state["weight_zero_point"] = torch.randint(-2, 3, shape, dtype=torch.int8)
    library = BaseCompressor.get_value_from_registry(format)
    tensors = library.compress(state | {"weight": weight}, scheme)
    return tensors | {"input_scale": torch.ones(1)}, library.decompress(tensors, scheme)["weight"]


def fp8(weight, weight_block_size=None, strategy=None):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    shape = [n // b for n, b in zip(weight.shape, weight_block_size or (), strict=False)]
    shape = [len(weight), 1] if strategy == "channel" else shape
    values, scales = (weight * 500).to(torch.float8_e4m3fn), (1 + torch.rand(shape)) / 700
    name = "weight_scale_inv" if weight_block_size else "weight_scale"
    expected = Fp8Dequantize(None)._dequantize_one(values, scales.view(shape or (1, 1)))
    return {"weight": values, name: scales}, expected


def group_of(format, **weights):
    return {"format": format, "config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


packed = partial(group_of, "pack-quantized", type="int", strategy="group", group_size=32)
integers = partial(group_of, "int-quantized", type="int", num_bits=8)
eight_bit_floats = partial(group_of, "float-quantized", type="float", num_bits=8)
WRITERS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed, "fp8": fp8}
# The method, its settings, and the bits of the integers that stay as they are.
CASES = {
    "gptq": ("gptq", {"bits": 4, "group_size": 32}, 4),
    "gptq-v2": (
        "gptq",
        {"bits": 4, "group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"},
        4,
    ),
    "gptq-8-rows": ("gptq", {"bits": 8, "group_size": -1}, 8),
    "gptq-3": ("gptq", {"bits": 3, "group_size": 32, "sym": False}, 4),
    "gptq-2": ("gptq", {"bits": 2, "group_size": 32}, 4),
    "gptq-small-groups": ("gptq", {"bits": 4, "group_size": 16}, None),
    "gptq-act-order": ("gptq", {"bits": 4, "group_size": 32, "desc_act": True}, None),
    "awq": ("awq", {"bits": 4, "group_size": 64}, 4),
    "packed-4": ("compressed-tensors", packed(num_bits=4), 4),
    "packed-4-zeros": ("compressed-tensors", packed(num_bits=4, symmetric=False), 4),
    "packed-6": ("compressed-tensors", packed(num_bits=6), 8),
    "packed-8": ("compressed-tensors", packed(num_bits=8), 8),
    "int8-channel": ("compressed-tensors", integers(strategy="channel"), 8),
    "int8-tensor-zeros": ("compressed-tensors", integers(strategy="tensor", symmetric=False), 8),
    "float-channel": ("compressed-tensors", eight_bit_floats(strategy="channel"), None),
    "float-ragged-blocks": (
        "compressed-tensors",
        eight_bit_floats(strategy="block", block_structure=[48, 48]),
        None,
    ),
    "fp8-tensor": ("fp8", {}, None),
    "fp8-channel": ("fp8", {"strategy": "channel"}, None),
    "fp8-blocks": ("fp8", {"weight_block_size": [16, 32]}, None),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("original"), intermediate_size=128)


def quantize(original, root, case):
    """The quantised model's folder, and that of a plain one with its library's values."""
    method, settings, _ = CASES[case]
    stored, plain = {}, load_file(original / "model.safetensors")
    torch.manual_seed(0)
    for name, weight in list(plain.items()):
        if name.endswith("_proj.weight"):
            pieces, plain[name] = WRITERS[method](weight, **settings)
            stored |= {name.removesuffix("weight") + end: piece for end, piece in pieces.items()}
        else:
            stored[name] = weight
    config = {"quant_method": method, **settings}
    folder = rewrite(original, root / "quantized", stored, quantization_config=config)
    return folder, rewrite(original, root / "plain", plain)


def scores(folder, **settings):
    with closing(start(folder, kv_cache_memory_bytes=1 << 20, **settings)) as executor:
        return score(executor, TOKENS, 16)[0], executor.capacity


@pytest.mark.parametrize("case", CASES)
def test_pieces_of_a_matrix_have_the_values_that_its_library_gives(original, tmp_path, case):
    folder, plain = quantize(original, tmp_path, case)
    name, shape = DOWN + "weight", (64, 128)
    whole = load_file(plain / "model.safetensors")[name].float()
    pieces = [
        Stored(name, shape, range(8, 40), range(32, 96)),
        Stored(name, shape, [5, -1, 2], range(64, 128)),
    ]
    picked = whole[[5, 0, 2], 64:] * torch.tensor([[1], [0], [1]])
    read = Reader(Checkpoint(folder).sources(), folder)
    assert torch.equal(read(name, shape), whole)
    assert torch.equal(Stored(name, shape, None, range(8, 50)).read(read), whole[:, 8:50])
    found = [each for piece in pieces for each in piece.read_pieces(read)]
    integers, expected = join_integers(found), torch.cat([whole[8:40, 32:96], picked])
    assert getattr(integers, "bits", None) == CASES[case][2]
    assert torch.equal(join_floats(found), expected)
    assert not integers or torch.equal(integers.unpack(), expected)


@pytest.mark.parametrize(
    ("case", "note"),
    [
        ("gptq", "int4 (repacked without loss from GPTQ)"),
        ("awq", "int4 (repacked without loss from AWQ)"),
        ("int8-channel", "int8 (repacked without loss from compressed-tensors)"),
        ("gptq-small-groups", "float32 (dequantised from GPTQ)"),
        ("fp8-blocks", "float32 (dequantised from FP8)"),
    ],
)
def test_a_quantised_model_is_served_and_the_log_says_how(original, tmp_path, case, note):
    folder, plain = quantize(original, tmp_path, case)
    (found, capacity), (expected, _) = scores(folder), scores(plain)
    assert capacity.notes["weights"].endswith(note)
    estimate = describe_setup(Config(str(folder), platform="cpu")).weight_bytes
    assert estimate == pytest.approx(capacity.weight_bytes, rel=0.1)
    # Integer kernels round the activations too.
    np.testing.assert_allclose(found, expected, atol=0.1 if "int" in note else 1e-5)


def test_the_estimate_allows_for_a_device_that_declines_to_repack(original, tmp_path):
    folder, _ = quantize(original, tmp_path, "int8-channel")
    tensors = load_file(folder / "model.safetensors")
    finer = {name: x * 1.0001 for name, x in tensors.items() if name.endswith("weight_scale")}
    folder = rewrite(folder, tmp_path / "finer", tensors | finer)  # Too fine for float16.
    capacity, setup = scores(folder)[1], describe_setup(Config(str(folder), platform="cpu"))
    assert "float32 (dequantised from" in capacity.notes["weights"]
    assert setup.weight_format == "float32"
    assert setup.weight_bytes == pytest.approx(capacity.weight_bytes, rel=0.03)


def test_one_declined_matrix_does_not_decide_the_estimate(original, tmp_path):
    folder, _ = quantize(original, tmp_path, "int8-channel")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.o_proj.weight_scale"][0] = 1e-9  # A row that is unused.
    folder = rewrite(folder, tmp_path / "odd", tensors)
    capacity, setup = scores(folder)[1], describe_setup(Config(str(folder), platform="cpu"))
    assert "float32 (dequantised from" in capacity.notes["weights"]
    assert setup.weight_bytes == pytest.approx(capacity.weight_bytes, rel=0.15)


def test_fewer_bits_can_be_asked_for(original, tmp_path):
    folder, _ = quantize(original, tmp_path, "packed-8")
    _, capacity = scores(folder, quantization="int4")
    assert "int4 (quantised again from compressed-tensors)" in capacity.notes["weights"]


@pytest.mark.parametrize(
    ("kinds", "note", "atol"),
    [((), "dequantised from MXFP4", 1e-3), (("MXFP4",), "MXFP4 (as stored)", 0.04)],
    ids=["float activations", "8-bit activations"],
)
def test_mxfp4_experts_are_transformers_values(tmp_path, monkeypatch, kinds, note, atol):
    monkeypatch.setattr("engine_cpu.ops.CpuOps.stored_kinds", kinds)
    folder, plain = save_mxfp4_gpt_oss(tmp_path)
    with tiny_llm(folder) as llm:
        params = SamplingParams(max_tokens=1, logprobs=1, prompt_logprobs=5)
        [output] = llm.generate([{"prompt_token_ids": TOKENS[0]}], params)
        assert note in llm.notes["weights"]
    assert_matches(output, load_eagerly(plain), atol)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'.*gptq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ layout 'marlin'"),
        ({"quant_method": "AWQ", "version": "GEMV"}, "AWQ version 'gemv'"),
        ({"quant_method": "awq", "format": "llm-awq"}, "AWQ version 'llm-awq'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "compressed-tensors", **group_of("mxfp6-pack-quantized")}, "'mxfp6-pack"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_a_scheme_that_cannot_be_read_is_refused_by_name(original, tmp_path, config, message):
    with pytest.raises(EngineError, match=message):
        model_spec(Checkpoint(rewrite(original, tmp_path, {}, quantization_config=config)))


@pytest.mark.parametrize(
    ("case", "piece", "change"),
    [
        ("gptq", "qzeros", None),
        ("gptq", "g_idx", lambda x: x + 9),
        ("gptq", "g_idx", lambda x: x - 1),
        ("awq", "qweight", lambda x: x.short()),
        ("fp8-blocks", "weight_scale_inv", lambda x: x[:3]),
        ("fp8-blocks", "weight_scale_inv", None),
    ],
)
def test_pieces_that_do_not_fit_are_named(original, tmp_path, case, piece, change):
    folder, _ = quantize(original, tmp_path, case)
    tensors = load_file(folder / "model.safetensors")
    old = tensors.pop(DOWN + piece)
    tensors |= {DOWN + piece: change(old)} if change else {}
    with pytest.raises(EngineError, match=DOWN + "weight (in .* is damaged|is stored as)"):
        start(rewrite(folder, tmp_path / "damaged", tensors))


def test_a_worker_reads_only_its_own_rows(original):
    name = DOWN + "weight"
    read = Reader(Checkpoint(original).sources(), original)
    whole, part = read(name, (64, 128)), Stored(name, (64, 128), range(32, 64)).read(read)
    assert part.data_ptr() == whole[32:].data_ptr()  # Both are views of the mapped file.
    assert torch.equal(part, load_file(original / "model.safetensors")[name][32:])


@pytest.mark.parametrize("bits", [3, 5, 6, 7])
def test_words_with_gaps_are_not_read_as_dense_ones(original, tmp_path, bits):
    """compressed-tensors used to start a new word when the next number did not fit."""
    folder, _ = quantize(original, tmp_path, "packed-4")
    tensors = load_file(folder / "model.safetensors")
    tensors[DOWN + "weight_packed"] = torch.zeros(64, -(-128 // (32 // bits)), dtype=torch.int32)
    config = {"quant_method": "compressed-tensors", **packed(num_bits=bits)}
    folder = rewrite(folder, tmp_path / "old", tensors, quantization_config=config)
    with pytest.raises(EngineError, match="left gaps"):
        Checkpoint(folder).sources()[DOWN + "weight"].read()


def test_a_scheme_is_found_wherever_its_makers_put_it():
    section = {"quant_method": "compressed-tensors", **integers(num_bits=4, strategy="channel")}
    inner = {"quantization_config": section}
    for values in (inner, {"compression_config": section}, {"text_config": inner}):
        assert read_scheme(values).bits == 8  # Each of its numbers has a byte to itself.


def declared_beside(folder, name, content):
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / name).write_text(json.dumps(content))
    return folder


def modelopt(algorithm, **more):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **more}}


@pytest.mark.parametrize(
    ("case", "name", "content"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
        ("fp8-tensor", "hf_quant_config.json", modelopt("FP8", kv_cache_quant_algo=None)),
        ("fp8-channel", "hf_quant_config.json", modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    ],
)
def test_a_scheme_may_be_in_a_file_of_its_own(original, tmp_path, case, name, content):
    folder, _ = quantize(original, tmp_path, case)
    expected, inline = scores(folder)
    found, beside = scores(declared_beside(folder, name, content))
    np.testing.assert_array_equal(found, expected)
    assert beside.notes["weights"] == inline.notes["weights"]


@pytest.mark.parametrize("beside", [True, False])
def test_modelopts_blocks_are_read(original, tmp_path, beside):
    stored, plain = (load_file(original / "model.safetensors") for _ in range(2))
    pieces, plain[DOWN + "weight"] = fp8(plain[DOWN + "weight"], [32, 32])
    scales = pieces["weight_scale_inv"][:, None, :, None]
    stored |= {DOWN + "weight": pieces["weight"], DOWN + "weight_scale": scales}
    stored |= {DOWN + "input_scale": torch.tensor(0.1)}
    config = {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32}
    folder = rewrite(original, tmp_path / "fp8", stored, quantization_config=config)
    if beside:
        declared_beside(folder, "hf_quant_config.json", modelopt("fp8_pb_wo", group_size=32))
    expected = scores(rewrite(original, tmp_path / "plain", plain))[0]
    np.testing.assert_allclose(scores(folder)[0], expected, atol=1e-5)


@pytest.mark.parametrize("axes", [(), (0,), (0, 2)])
def test_modelopts_stacks_of_experts_are_read(tmp_path, axes):
    original = save_tiny("llama4_text", tmp_path / "original", attention_chunk_size=1024)
    stored, plain = (load_file(original / "model.safetensors") for _ in range(2))
    for name in [name for name in stored if name.endswith("_proj")]:
        shape = [size if axis in axes else 1 for axis, size in enumerate(stored[name].shape)]
        values, scales = (stored[name] * 500).to(torch.float8_e4m3fn), (1 + torch.rand(shape)) / 700
        stored |= {name: values, f"{name}_weight_scale": scales.squeeze()}
        plain[name] = values.float() * scales
    folder = rewrite(original, tmp_path / "fp8", stored)
    found = scores(declared_beside(folder, "hf_quant_config.json", modelopt("FP8")))[0]
    expected = scores(rewrite(original, tmp_path / "plain", plain))[0]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hf_quant_config.json", modelopt("NVFP4_AWQ"), "hf_quant_config.json has .* 'NVFP4_AWQ'"),
        ("hf_quant_config.json", modelopt("NVFP4", group_size=32), "NVFP4 group_size '32'"),
        ("hf_quant_config.json", modelopt("W4A16_AWQ"), "ModelOpt quant_algo 'W4A16_AWQ'"),
        ("hf_quant_config.json", modelopt("MIXED_PRECISION"), "no quantized_layers"),
        ("quantize_config.json", {"bits": 4, "checkpoint_format": "marlin"}, "layout 'marlin'"),
        ("quant_config.json", {"w_bit": 4, "version": "GEMV"}, "AWQ version 'gemv'"),
        ("quantization_config.json", {"quant_method": "exl3"}, "'exl3'"),
        ("quantization_map.json", {"lm_head": {"weights": "qint8"}}, "'quanto'"),
    ],
)
def test_such_a_file_is_refused_without_the_weights(original, tmp_path, name, content, message):
    folder = declared_beside(Path(shutil.copytree(original, tmp_path / "copy")), name, content)
    assert Checkpoint(folder).scheme is None  # Left over beside weights that are plain.
    (folder / "model.safetensors").unlink()
    with pytest.raises(EngineError, match=message):
        model_spec(Checkpoint(folder))


def test_an_mlx_model_is_refused_by_name(original, tmp_path):
    folder = rewrite(original, tmp_path, {}, quantization={"group_size": 64, "bits": 4})
    with pytest.raises(EngineError, match="MLX's quantization"):
        model_spec(Checkpoint(folder))


def test_a_weight_is_not_mistaken_for_an_activations_scale(tmp_path):
    original = save_tiny("gemma3n_text", tmp_path / "original")
    tensors = load_file(original / "model.safetensors")
    assert "model.layers.0.altup.correct_output_scale" in tensors
    tensors |= {DOWN + "output_scale": torch.ones(1), "model.layers.0.k_scale": torch.ones(1)}
    config = {"quant_method": "fp8"}
    folder = rewrite(original, tmp_path / "fp8", tensors, quantization_config=config)
    with tiny_llm(folder) as llm:
        [output] = llm.generate([{"prompt_token_ids": [5, 6, 7]}], SamplingParams(logprobs=3))
    assert_matches(output, load_eagerly(original))


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_experts_and_latent_attention_keep_their_integers(tmp_path, family):
    folder, plain = quantize(save_tiny(family, tmp_path / "original"), tmp_path, "int8-channel")
    (found, capacity), (expected, _) = scores(folder), scores(plain)
    assert "int8 (repacked without loss" in capacity.notes["weights"]
    estimate = describe_setup(Config(str(folder), platform="cpu")).weight_bytes
    assert estimate == pytest.approx(capacity.weight_bytes, rel=0.15)
    assert np.median(np.abs(found - expected)) < 0.05


def test_the_doctor_names_the_format_that_the_weights_will_have(original, tmp_path):
    config = Config(str(quantize(original, tmp_path, "awq")[0]), platform="cpu")
    assert describe_setup(config).weight_format == "int4"
    assert describe_setup(replace(config, load_format="dummy")).weight_format == "float32"
    Path(config.model, "model.safetensors").unlink()  # As before a download.
    assert describe_setup(config).weight_format == "int4"

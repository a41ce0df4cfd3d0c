"""GGUF files of real layer widths and random weights. Speed depends on the shape alone.

llama-quantize chooses each tensor's type, and llama.cpp's quantiser rounds a small pool of
Gaussian weights, from which the tensors are drawn. So a file takes as long to make as to write.
"""

import ctypes
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter, TokenType, quant_shape_to_byte_shape
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.harness.cache import making, model_folder, peers_folder
from benchmarks.peers import llama_cpp
from engine_bench.limit import Costs

FORMATS = ("Q4_K_M", "Q4_0", "Q8_0", "MXFP4")
TOKENIZER = "openai-community/gpt2"
VOCABULARY = 50_304

_DELTA_KEY_HEADS, _DELTA_SIZE, _DELTA_TAPS = 16, 128, 4
_EMBEDDING = "token_embd.weight"
_RUN, _POOL = 256, 4096  # weights drawn at once (whole blocks of every type), and runs in a pool
_DEVIATION = 0.02
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@dataclass(frozen=True)
class Shape:
    title: str
    layers: int
    """Those that are measured by default, of the model's `all_layers`."""
    all_layers: int
    hidden: int
    mlp: int
    kv_heads: int
    experts: int = 0
    chosen_experts: int = 0
    heads: int = 32
    head_size: int = 128
    delta_heads: int = 0
    """With these it is a Qwen3.5: three layers in four have the delta rule, and not attention."""
    full_kv_heads: int = 0
    """With these it is a Gemma 4: every sixth layer and the last have them, twice as wide, and the
    others have a window."""
    dense_mlp: int = 0
    """Gemma 4's MLP beside the experts."""

    def attends(self, layer: int) -> bool:
        return not self.delta_heads or layer % 4 == 3

    def slides(self, layer: int, layers: int) -> bool:
        return bool(self.full_kv_heads) and layer % 6 != 5 and layer != layers - 1

    def of_layer(self, layer: int, layers: int) -> "Shape":
        """With that layer's heads."""
        if self.slides(layer, layers) or not self.full_kv_heads:
            return self
        return replace(self, kv_heads=self.full_kv_heads, head_size=2 * self.head_size)


SHAPES = {
    "dense": Shape("Qwen3-4B", 10, 36, hidden=2560, mlp=9728, kv_heads=8),
    "moe": Shape("Qwen3-30B-A3B", 3, 48, 2048, 768, kv_heads=4, experts=128, chosen_experts=8),
    "qwen3.5": Shape(
        "Qwen3.5-27B", 4, 64, 5120, 17_408, 4, heads=24, head_size=256, delta_heads=48
    ),
    "qwen3.5-moe": Shape(
        "Qwen3.5-35B-A3B", 4, 40, 2048, 512, 2, 256, 8, heads=16, head_size=256, delta_heads=32
    ),
    "gemma4": Shape("Gemma-4-31B", 6, 60, 5376, 21_504, 16, head_size=256, full_kv_heads=4),
    "gemma4-moe": Shape(
        "Gemma-4-26B-A4B", 3, 30, 2816, 704, 8, 128, 8, 16, 256, full_kv_heads=2, dense_mlp=2112
    ),
}


def cached_file(shape: str, format: str, layers: int | None = None) -> Path:
    """The file, made if this is the first time. `layers` is the shape's own by default."""
    layers = layers or SHAPES[shape].layers
    suffix = "" if layers == SHAPES[shape].layers else f"-{layers}-layers"
    file = peers_folder() / f"{shape}-{format}{suffix}.gguf"
    if not file.exists():
        with making(file, f"writing {file.name}") as partial:
            write_file(partial, SHAPES[shape], format, layers)
    return file


def write_file(file: Path, shape: Shape, format: str, layers: int) -> None:
    types, random = choose_types(shape, format, layers), np.random.default_rng(0)
    writer = _write_header(file, shape, layers, types)
    for name, size in tensor_sizes(shape, layers).items():
        if types[name] == Type.F32:
            writer.write_tensor_data(_float_tensor(shape, name, size, random))
            continue
        drawn = random.integers(_POOL, size=math.prod(size) // _RUN)
        rows = _pool(types[name]).take(drawn, axis=0).reshape(size[0], -1)
        if name == _EMBEDDING:
            rows[_unprintable_tokens()] = 0
        writer.write_tensor_data(rows)
    writer.close()


def tensor_sizes(shape: Shape, layers: int) -> dict[str, tuple[int, ...]]:
    sizes = {_EMBEDDING: (VOCABULARY, shape.hidden), "output_norm.weight": (shape.hidden,)}
    if shape.full_kv_heads:
        return sizes | _gemma_sizes(shape, layers)
    for index in range(layers):
        mixer = _attention_sizes(shape) if shape.attends(index) else _delta_sizes(shape)
        for name, size in ({"attn_norm": (shape.hidden,)} | mixer | _mlp_sizes(shape)).items():
            end = {"ssm_a": "", "ssm_dt": ".bias"}.get(name, ".weight")
            sizes[f"blk.{index}.{name}{end}"] = size
    return sizes


def _gemma_sizes(shape: Shape, layers: int) -> dict[str, tuple[int, ...]]:
    hidden, experts, mlp = shape.hidden, shape.experts, shape.mlp
    norms = ["attn_norm", "post_attention_norm", "post_ffw_norm"]
    norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"] * bool(experts)
    common = _mlp_sizes(replace(shape, experts=0, mlp=shape.dense_mlp or mlp))
    common |= dict.fromkeys(norms, (hidden,)) | {"layer_output_scale": (1,)}
    if experts:
        common |= {"ffn_gate_inp": (experts, hidden), "ffn_gate_inp.scale": (hidden,)}
        common |= {"ffn_down_exps": (experts, hidden, mlp), "ffn_down_exps.scale": (experts,)}
        common["ffn_gate_up_exps"] = experts, 2 * mlp, hidden
    sizes: dict[str, tuple[int, ...]] = {"rope_freqs.weight": (shape.head_size,)}
    for index in range(layers):
        own = _attention_sizes(shape.of_layer(index, layers)) | common
        if not shape.slides(index, layers):
            del own["attn_v"]  # The keys' matrix gives the values too.
        sizes |= {f"blk.{index}.{k}{'' if '.' in k else '.weight'}": v for k, v in own.items()}
    return sizes


def _attention_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, size = shape.hidden, shape.head_size
    queries, keys = shape.heads * size, shape.kv_heads * size
    return {
        "attn_q": (2 * queries if shape.delta_heads else queries, hidden),  # With their gates.
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_q_norm": (size,),
        "attn_k_norm": (size,),
        "attn_output": (hidden, queries),
    }


def _delta_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, heads, inner = shape.hidden, shape.delta_heads, shape.delta_heads * _DELTA_SIZE
    channels = 2 * _DELTA_KEY_HEADS * _DELTA_SIZE + inner
    return {
        "attn_qkv": (channels, hidden),
        "attn_gate": (inner, hidden),
        "ssm_beta": (heads, hidden),
        "ssm_alpha": (heads, hidden),
        "ssm_conv1d": (channels, _DELTA_TAPS),
        "ssm_dt": (heads,),
        "ssm_a": (heads,),
        "ssm_norm": (_DELTA_SIZE,),
        "ssm_out": (hidden, inner),
    }


def _mlp_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden = shape.hidden

    def gated(suffix: str, *stack: int) -> dict[str, tuple[int, ...]]:
        ups = {f"ffn_{part}{suffix}": (*stack, shape.mlp, hidden) for part in ("gate", "up")}
        return ups | {f"ffn_down{suffix}": (*stack, hidden, shape.mlp)}

    sizes: dict[str, tuple[int, ...]] = {}
    sizes["post_attention_norm" if shape.delta_heads else "ffn_norm"] = (hidden,)
    if not shape.experts:
        return sizes | gated("")
    sizes |= gated("_exps", shape.experts) | {"ffn_gate_inp": (shape.experts, hidden)}
    return sizes | (
        gated("_shexp") | {"ffn_gate_inp_shexp": (hidden,)} if shape.delta_heads else {}
    )


@cache
def choose_types(shape: Shape, format: str, layers: int) -> dict[str, Type]:
    """What llama-quantize would make of each tensor, asked of a bf16 file with a hole for data."""
    sizes = tensor_sizes(shape, layers)
    types = {
        name: Type.F32 if len(size) == 1 or "gate_inp" in name or "conv1d" in name else Type.BF16
        for name, size in sizes.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        _write_header(file := Path(folder, "hollow.gguf"), shape, layers, types).close()
        data = sum(_bytes(size, types[name]) + 32 for name, size in sizes.items())
        os.truncate(file, file.stat().st_size + data + 32)  # With room for any padding.
        plan = llama_cpp.tool("quantize", "--dry-run", file, format.replace("MXFP4", "MXFP4_MOE"))
    for name, chosen in re.findall(r"\] (\S+) .*-> .*\((\w+)\)", plan):
        # llama-quantize keeps MXFP4 for experts, and would make a dense model all Q8_0.
        forced = format == "MXFP4" and not shape.experts and name != _EMBEDDING
        types[name] = Type.MXFP4 if forced else Type[chosen.upper()]
    return types


def file_bytes(shape: Shape, format: str, layers: int) -> int:
    """Without the header."""
    types = choose_types(shape, format, layers)
    return sum(_bytes(size, types[name]) for name, size in tensor_sizes(shape, layers).items())


def costs(shape: Shape, format: str, layers: int, batch: int = 1) -> Costs:
    """A step of `batch` tokens reads the experts that they are expected to choose between them."""
    types, chosen = choose_types(shape, format, layers), shape.chosen_experts / (shape.experts or 1)
    read, weights = 0.0, [0.0] * layers
    for name, size in tensor_sizes(shape, layers).items():
        used = chosen if "_exps.weight" in name else 1
        read += _bytes(size, types[name]) * (1 - (1 - used) ** batch)
        if name.startswith("blk.") and len(size) > 1:
            weights[int(name.split(".")[1])] += math.prod(size) * used
    # Layers with a window count as reading no keys, which leaves the limit a limit.
    attending = sum(shape.attends(i) and not shape.slides(i, layers) for i in range(layers))
    shape = shape.of_layer(layers - 1, layers)
    keys_and_values = 2 * shape.kv_heads * shape.head_size
    return Costs(
        step_bytes=int(read),
        kv_bytes=2 * keys_and_values * attending,
        prompt_ops=2 * int(sum(weights[:-1]) + keys_and_values * shape.hidden),
        output_ops=2 * int(sum(weights) + VOCABULARY * shape.hidden),
        attention_ops=4 * shape.heads * shape.head_size,
        layers=max(attending, 1),
    )


def cache_bytes(shape: Shape, layers: int) -> int:
    """A token's keys and values, in all of the layers."""
    each = (shape.of_layer(i, layers) for i in range(layers) if shape.attends(i))
    return sum(4 * layer.kv_heads * layer.head_size for layer in each)


def _bytes(size: tuple[int, ...], type: Type) -> int:
    return math.prod(quant_shape_to_byte_shape(size, type))


def _write_header(file: Path, shape: Shape, layers: int, types: Mapping[str, Type]) -> GGUFWriter:
    qwen = ("qwen35" if shape.delta_heads else "qwen3") + "moe" * bool(shape.experts)
    writer = GGUFWriter(file, "gemma4" if shape.full_kv_heads else qwen)
    each = [shape.of_layer(index, layers) for index in range(layers)]
    writer.add_block_count(layers)
    writer.add_context_length(40_960)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.dense_mlp or shape.mlp * (shape.chosen_experts or 1))
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv([x.kv_heads for x in each] if shape.full_kv_heads else shape.kv_heads)
    writer.add_key_length(each[-1].head_size)
    writer.add_value_length(each[-1].head_size)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.chosen_experts)
        writer.add_expert_feed_forward_length(shape.mlp)
    if shape.delta_heads:
        _add_delta_keys(writer, shape)
    if shape.full_kv_heads:
        _add_gemma_keys(writer, shape, layers)
    _add_vocabulary(writer)
    for name, size in tensor_sizes(shape, layers).items():
        stored = quant_shape_to_byte_shape(size, types[name])
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def _add_delta_keys(writer: GGUFWriter, shape: Shape) -> None:
    writer.add_rope_dimension_count(shape.head_size // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(_DELTA_TAPS)
    writer.add_ssm_state_size(_DELTA_SIZE)
    writer.add_ssm_group_count(_DELTA_KEY_HEADS)
    writer.add_ssm_time_step_rank(shape.delta_heads)
    writer.add_ssm_inner_size(shape.delta_heads * _DELTA_SIZE)
    if shape.experts:
        writer.add_expert_shared_feed_forward_length(shape.mlp)


def _add_gemma_keys(writer: GGUFWriter, shape: Shape, layers: int) -> None:
    writer.add_sliding_window(1024)
    writer.add_sliding_window_pattern([shape.slides(index, layers) for index in range(layers)])
    writer.add_key_length_swa(shape.head_size)
    writer.add_value_length_swa(shape.head_size)
    writer.add_rope_dimension_count(2 * shape.head_size)
    writer.add_rope_dimension_count_swa(shape.head_size)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_embedding_length_per_layer_input(0)
    writer.add_final_logit_softcapping(30.0)


def _add_vocabulary(writer: GGUFWriter) -> None:
    model = json.loads(_tokenizer().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    end, padding = len(tokens) - 1, [f"[PAD{i}]" for i in range(len(tokens), VOCABULARY)]
    kinds = [TokenType.NORMAL] * end + [TokenType.CONTROL] + [TokenType.UNUSED] * len(padding)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(end)
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(False)
    writer.add_chat_template(_TEMPLATE)


@cache
def _tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(model_folder(TOKENIZER) / "tokenizer.json"))


@cache
def _unprintable_tokens() -> list[int]:
    """With a zero row they are never the likeliest. llama-server fails on half a character."""
    texts = _tokenizer().decode_batch([[token] for token in range(VOCABULARY)])
    return [token for token, text in enumerate(texts) if not text or "\ufffd" in text]


def _float_tensor(
    shape: Shape, name: str, size: tuple[int, ...], random: np.random.Generator
) -> NDArray[np.float32]:
    if name == "rope_freqs.weight":  # A quarter of the pairs turn.
        return np.where(np.arange(size[0]) < size[0] // 4, 1, 1e30).astype(np.float32)
    if shape.full_kv_heads and "attn_q_norm" in name:  # Its scores are not scaled otherwise.
        return np.full(size, size[0] ** -0.5, np.float32)
    if "gate_inp.weight" in name or "gate_inp_shexp" in name:
        return random.normal(0, _DEVIATION, size).astype(np.float32)
    if "conv1d" in name:
        return random.normal(0, 0.5, size).astype(np.float32)
    if name.endswith("ssm_a"):  # Decay rates, from a memory of one token to one of a thousand.
        return -np.geomspace(1e-3, 1, size[0], dtype=np.float32)
    if "output_norm" in name:  # With these signs, a tied head does not just repeat its input.
        return random.choice(np.array([-1, 1], np.float32), size)
    # Strong random attention makes all tokens alike, and they would choose the same experts.
    weak = "post_attention_norm" if shape.full_kv_heads else "attn_norm"
    return np.full(size, 0.025 if weak in name else 1, np.float32)


@cache
def _pool(type: Type) -> NDArray[np.uint8]:
    """[runs, bytes] of Gaussian weights, rounded by llama.cpp."""
    weights = np.random.default_rng(0).normal(0, _DEVIATION, (_POOL, _RUN)).astype(np.float32)
    pool = np.empty(quant_shape_to_byte_shape(weights.shape, type), np.uint8)
    quantize = ctypes.CDLL(str(llama_cpp.build() / "lib/libggml-base.so")).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    quantize(type, weights.ctypes.data, pool.ctypes.data, 0, _POOL, _RUN, None)
    return pool

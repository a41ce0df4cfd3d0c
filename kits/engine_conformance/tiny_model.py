"""The kit's random Llama: as files, and loaded onto any ops."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from zlib import crc32

import torch
from torch import Tensor

from engine.models.builder.parts import Parts
from engine.models.builder.spec import Model
from engine.models.registry import decoder_spec
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import Attention, AttentionSpec, Device, Ops
from engine.worker.attention.choice import refusal
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.reference import ReferenceOps

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 203,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
SPEC = decoder_spec(_CONFIG)


@dataclass(frozen=True)
class TinyModel:
    """All of its layers use the one attention."""

    parts: Parts
    model: Model
    attention: Attention

    def __call__(self, ops: Ops, **inputs: Tensor) -> Tensor:
        return self.model(ops, **inputs)


def _read(name: str, shape: tuple[int, ...]) -> Tensor:
    """Every activation has a scale near 1, so that a fault anywhere reaches the logits."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(crc32(name.encode())))
    if len(shape) == 1:
        return (0.2 * noise + ("norm" in name)).bfloat16()
    return (noise if "embed" in name else noise * shape[1] ** -0.5).bfloat16()


def save(folder: Path) -> None:
    from safetensors.torch import save_file

    tensors = {}

    def keep(name: str, shape: tuple[int, ...]) -> Tensor:
        tensors[name] = _read(name, shape)
        return tensors[name]

    SPEC.build(parts := Parts("float32", 1))
    load_weights(parts, keep, ReferenceOps(), Formats(1, "float32", None))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(_CONFIG), encoding="utf-8")


def attention_spec(variant: Variant) -> AttentionSpec:
    SPEC.build(parts := Parts(variant.dtype, 1))
    return replace(parts.caches[0].spec, num_layers=len(parts.caches))


def first_attention(checked: CheckedPlatform, device: Device, variant: Variant) -> Attention | None:
    """From the first backend that accepts. There is no trial run, which would hide a bad one."""
    spec, forced = attention_spec(variant), checked.request.attention_backend
    for name in [forced] if forced else device.attention_priority(spec):
        if name in checked.backends and not refusal(checked.backends[name], spec, device):
            return checked.backends[name].create(spec, device)
    return None


def load(ops: Ops, attention: Attention, variant: Variant) -> TinyModel:
    model = SPEC.build(parts := Parts(variant.dtype, SPEC.context))
    for layer, cache in enumerate(parts.caches):
        cache.place = attention, layer
    load_weights(parts, _read, ops, Formats(SPEC.num_layers, variant.dtype, variant.quantization))
    return TinyModel(parts, model, attention)

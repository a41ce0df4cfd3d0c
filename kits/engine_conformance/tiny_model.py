"""The kit's random models: as files, and loaded onto any ops."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from engine.models.builder.parts import Parts
from engine.models.builder.spec import Model, ModelSpec
from engine.models.registry import decoder_spec
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import Attention, AttentionSpec, Device, Ops
from engine.worker.attention.choice import refusal
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.reference import ReferenceOps

VOCABULARY, CONTEXT = 203, 1024
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
_GPT2 = {
    "architectures": ["GPT2LMHeadModel"],
    "vocab_size": VOCABULARY,
    "n_embd": 128,
    "n_inner": 168,
    "n_layer": 1,
    "n_head": 2,
    "n_positions": CONTEXT,
}
# Every token takes every expert, in an order of its own, so that rounding cannot change the choice.
_QWEN3_MOE = _LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_hidden_layers": 1,
    "attention_bias": False,
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}


@dataclass(frozen=True)
class TinyModel:
    """All of its layers use the one attention."""

    parts: Parts
    model: Model
    attention: Attention

    def __call__(self, ops: Ops, **inputs: Tensor) -> Tensor:
        logits: Tensor = self.model(ops, **inputs)
        return logits


def _read(name: str, shape: tuple[int, ...]) -> Tensor:
    """Every activation has a scale near 1, so that a fault anywhere reaches the logits."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(crc32(name.encode())))
    if len(shape) == 1:
        return (0.2 * noise + ("norm" in name or ".ln_" in name)).bfloat16()
    return (noise if re.search("embed|wte|wpe", name) else noise * shape[1] ** -0.5).bfloat16()


@dataclass(frozen=True)
class Family:
    name: str
    config: dict[str, Any]

    @cached_property
    def spec(self) -> ModelSpec:
        return decoder_spec(self.config)

    def title(self, case: str) -> str:
        return f"{case}, {self.name}" if self.name else case

    def save(self, folder: Path) -> None:
        from safetensors.torch import save_file

        tensors = {}

        def keep(name: str, shape: tuple[int, ...]) -> Tensor:
            tensors[name] = _read(name, shape)
            return tensors[name]

        self.spec.build(parts := Parts("float32", 1))
        load_weights(parts, keep, ReferenceOps(), Formats(1, "float32", None))
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config), encoding="utf-8")

    def attention_spec(self, variant: Variant) -> AttentionSpec:
        self.spec.build(parts := Parts(variant.dtype, 1))
        return replace(parts.caches[0].spec, num_layers=len(parts.caches))

    def first_attention(
        self, checked: CheckedPlatform, device: Device, variant: Variant
    ) -> Attention | None:
        """From the first backend that accepts, with no trial run, which would hide a bad one."""
        spec, forced = self.attention_spec(variant), checked.request.attention_backend
        for name in [forced] if forced else device.attention_priority(spec):
            if name in checked.backends and not refusal(checked.backends[name], spec, device):
                return checked.backends[name].create(spec, device)
        return None

    def load(self, ops: Ops, attention: Attention, variant: Variant) -> TinyModel:
        model = self.spec.build(parts := Parts(variant.dtype, self.spec.context))
        for layer, cache in enumerate(parts.caches):
            cache.place = attention, layer
        load_weights(
            parts, _read, ops, Formats(self.spec.num_layers, variant.dtype, variant.quantization)
        )
        return TinyModel(parts, model, attention)


DENSE = Family("", _LLAMA)
_OTHERS = Family("learned positions", _GPT2), Family("experts", _QWEN3_MOE)


def families(variant: Variant, quick: bool) -> tuple[Family, ...]:
    return (DENSE,) if quick and variant.quantization else (DENSE, *_OTHERS)

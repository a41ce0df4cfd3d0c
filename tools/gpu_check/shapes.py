"""The models that are timed, as configs with random weights, and other models' layers."""

from dataclasses import dataclass, replace
from typing import Any, Literal

_CONTEXT = 32768
_BITS = {"fp8": 8.0, "int4": 4.75}


@dataclass(frozen=True)
class Shape:
    """A Llama, or with experts a Qwen3-MoE."""

    about: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    experts: int = 0
    chosen: int = 0
    format: Literal["fp8", "int4"] | None = None
    shrink: int = 1
    """The workloads' lengths are divided by this."""

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = 3 * self.intermediate * max(self.experts, 1) + self.experts
        return self.layers * self.hidden * (attention + mlp)

    @property
    def weights(self) -> int:
        return self.layer_weights + self.vocabulary * self.hidden * (1 if self.tied else 2)

    def cache_bytes(self, dtype: str) -> int:
        """A KV cache that holds every workload."""
        token = 2 * self.layers * self.kv_heads * self.head_size * _size(dtype)
        return token * 3 * _CONTEXT // 2

    def memory_bytes(self, dtype: str) -> int:
        """About what it takes to run: the weights, a tenth more for the work, and the KV cache."""
        layers = self.layer_weights * (_BITS[self.format] / 8 if self.format else _size(dtype))
        rest = (self.weights - self.layer_weights) * _size(dtype)
        return int(1.1 * (layers + rest)) + self.cache_bytes(dtype)

    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": _CONTEXT,
            "rms_norm_eps": 1e-5,
        }
        if self.experts:
            config |= {
                "architectures": ["Qwen3MoeForCausalLM"],
                "model_type": "qwen3_moe",
                "num_experts": self.experts,
                "num_experts_per_tok": self.chosen,
                "moe_intermediate_size": self.intermediate,
                "norm_topk_prob": True,
            }
        if self.format == "fp8":
            config["quantization_config"] = {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
            }
        return config


def _size(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


_8B = Shape("Llama-3.1-8B", 32, 4096, 14336, 32, 8, 128, 128256)
_MOE = Shape("Qwen3-30B-A3B", 48, 2048, 768, 32, 4, 128, 151936, experts=128, chosen=8)
_TINY = Shape("a Llama for tests", 2, 128, 256, 4, 2, 32, 256, tied=True, shrink=8)
SHAPES = {
    "8b": _8B,
    "8b-fp8": replace(_8B, about="Llama-3.1-8B in FP8, 128 by 128 blocks", format="fp8"),
    "8b-int4": replace(_8B, about="Llama-3.1-8B with --quantization int4", format="int4"),
    "1b": Shape("Llama-3.2-1B", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "moe": replace(_MOE, about="16 of Qwen3-30B-A3B's 48 layers", layers=16),
    "moe-48": _MOE,
    "tiny": _TINY,
    "tiny-fp8": replace(_TINY, about="an FP8 Llama for tests", format="fp8"),
    "tiny-moe": replace(_TINY, about="a Qwen3-MoE for tests", experts=8, chosen=2),
}

_LATENT: dict[str, Any] = {"kind": "mla", "value_size": 512, "partial": True}
# Heads, KV heads, head size, and the other fields of an `AttentionSpec`.
LAYERS: dict[str, tuple[int, int, int, dict[str, Any]]] = {
    "gpt-oss": (64, 8, 64, {"window": 128, "sinks": True}),
    "gemma": (16, 8, 256, {"window": 1024, "soft_cap": 50.0, "lookahead": True}),
    "gemma-4": (16, 2, 512, {}),
    "partial": (40, 8, 128, {"chunk": 8192, "partial": True}),
    "encoder": (12, 12, 64, {"kind": "encoder"}),
    "mla": (128, 1, 576, {"kind": "mla", "value_size": 512}),
    "sparse": (128, 1, 576, {"kind": "mla", "value_size": 512, "top_k": 2048}),
    "groups": (16, 2, 256, {"top_k": 512, "selected_group": 4}),
    "indexer": (64, 1, 128, {"kind": "indexer", "top_k": 2048}),
    "recent": (64, 1, 512, _LATENT | {"window": 128, "sinks": True}),
    "compressed": (64, 1, 512, _LATENT | {"compression": 128}),
    "compressor": (1, 1, 512, {"kind": "compressor", "window": 128}),
    "conv": (1, 1, 4352, {"kind": "conv", "state_size": 3}),
    "ssm": (64, 1, 64, {"kind": "ssm", "state_size": 128}),
    "delta": (32, 16, 128, {"kind": "delta", "state_size": 128}),
}

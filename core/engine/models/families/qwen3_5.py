"""Qwen3.5 and later, and Qwen3-Next: layers of the gated delta rule beside gated attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.decoder.predictor import with_predictor
from engine.models.families import reading as read
from engine.models.families.rope import read_mrope, read_rope, rope_settings
from engine.models.hf_config import HfConfig
from engine.models.layers.attention import SelfAttention
from engine.models.layers.block import BlockSpec, Gated
from engine.models.layers.delta import GatedDeltaNet
from engine.models.layers.experts import Experts
from engine.models.layers.norm import Norm

if TYPE_CHECKING:
    from engine.plugin import Unary

Family = Callable[[HfConfig], DecoderSpec]

DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
}
# transformers gives a text model that it saves the names that it has in a multimodal one.
_RENAMES = ((r"^model\.language_model\.", "model."),)
_PREDICTORS = ("mtp.*", "model.mtp.*")
_PREDICTOR = {  # Its parts, by DeepSeek's names for them, which GGUF files have too.
    r"layers\.0": "",
    "fc": ".eh_proj",
    "pre_fc_norm_embedding": ".enorm",
    "pre_fc_norm_hidden": ".hnorm",
    "norm": ".shared_head.norm",
}


def qwen3_5(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(**DEFAULTS | {"num_key_value_heads": 4})
    return _hybrid(config, lambda i: read.mlp(config, i))


def qwen3_5_moe(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(**DEFAULTS)
    return _hybrid(config, lambda i: experts(config, f"model.layers.{i}.mlp"))


def qwen3_next(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(**DEFAULTS)
    dense, step = config.indices("mlp_only_layers", []), config.count("decoder_sparse_step", 1)

    def feed_forward(i: int) -> BlockSpec:
        if i in dense or (i + 1) % step or not config.count("num_experts", least=0):
            return read.mlp(config, i)
        return experts(config, f"model.layers.{i}.mlp", config.flag("norm_topk_prob", True))

    return _hybrid(config, feed_forward, by_key_head=True)


def with_axes(family: Family) -> Family:
    """Beside an image encoder, positions have three axes even if the config does not say how."""

    def spec(config: HfConfig) -> DecoderSpec:
        rope = {"mrope_section": [11, 11, 10], **rope_settings(config).values}
        return family(HfConfig({**config.values, "rope_parameters": rope, "rope_scaling": None}))

    return spec


def norm(config: HfConfig, name: str) -> Norm:
    return replace(read.norm(config, name), unit_offset=True)


def attends(config: HfConfig, *names: str) -> list[bool]:
    """For each layer. `names` are further ones for attention in layer_types."""
    kinds = {"linear_attention": False} | dict.fromkeys(("full_attention", *names), True)
    interval, layers = config.count("full_attention_interval", 4), read.layer_indices(config)
    usual = [f"{'linear' if (i + 1) % interval else 'full'}_attention" for i in layers]
    return read.layer_types(config, kinds, usual)


def attention(config: HfConfig, name: str) -> SelfAttention:
    config.require("attn_output_gate", True)
    size, settings = read.head_size(config), rope_settings(config)
    if settings.has("mrope_section"):
        settings.require("mrope_interleaved", True)
        rope = read_mrope(config, size, interleaved=True, partial=True)
    else:
        rope = read_rope(config, size, partial=True)
    norms = norm(config, f"{name}.q_norm"), norm(config, f"{name}.k_norm"), None
    return read.attention(config, 0, name=name, rope=rope, norms=norms, gated=True)


def delta_net(config: HfConfig, name: str, *gates: "Unary") -> GatedDeltaNet:
    """`gates` are what output_gate_type may be besides SiLU."""
    heads = config.count("linear_num_value_heads", 32)
    key_heads = config.count("linear_num_key_heads", 16)
    if heads % key_heads:
        config.refuse("linear_num_key_heads", f"it must divide the {heads} value heads")
    choices: dict[str, Unary] = {"silu": "silu", "swish": "silu", **{gate: gate for gate in gates}}
    return GatedDeltaNet(
        name,
        heads,
        config.count("linear_value_head_dim", 128),
        key_heads,
        config.count("linear_key_head_dim", 128),
        config.count("linear_conv_kernel_dim", 4, least=2),
        read.activation(config),
        config.choice("output_gate_type", choices, "silu"),
        config.number("rms_norm_eps", 1e-6),
        tiled=config.flag("linear_tiled_heads", False),  # A GGUF file's.
    )


def experts(config: HfConfig, name: str, normalized: bool = True) -> Experts:
    router = read.router(config, f"{name}.gate", "num_experts", normalized=normalized)
    size = config.count("shared_expert_intermediate_size", 512)
    mlp = read.mlp(config, 0, name=f"{name}.shared_expert", size=size)
    shared, size = Gated(mlp, f"{name}.shared_expert_gate"), config.count("moe_intermediate_size")
    return Experts(f"{name}.experts", router, size, mlp.activation, shared)


def decoder(config: HfConfig, layer: Callable[[int], LayerSpec], final_norm: Norm) -> DecoderSpec:
    spec = read.decoder(config, layer, final_norm=final_norm, renames=_RENAMES)
    return replace(spec, ignored=(*spec.ignored, *_PREDICTORS))


def _hybrid(
    config: HfConfig, feed_forward: Callable[[int], BlockSpec], by_key_head: bool = False
) -> DecoderSpec:
    attending = attends(config)

    def layer(i: int) -> LayerSpec:
        name = f"model.layers.{i}"
        mixer: BlockSpec
        if i == len(attending) or attending[i]:
            mixer = attention(config, f"{name}.self_attn")
        else:
            mixer = replace(delta_net(config, f"{name}.linear_attn"), by_key_head=by_key_head)
        first, second = (norm(config, f"{name}.{n}_layernorm") for n in ("input", "post_attention"))
        return (first, mixer), (second, feed_forward(i))

    last = f"model.layers.{len(attending)}"
    names = ((rf"^(model\.)?mtp\.{old}\.", f"{last}{new}.") for old, new in _PREDICTOR.items())
    spec = decoder(config, layer, norm(config, "model.norm"))
    spec = replace(spec, renames=(*spec.renames, *names), ignored=(*spec.ignored, f"{last}.*"))
    return with_predictor(spec, layer(len(attending)))

"""Step 3.5, which is also the text model of Step 3.7."""

from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.across_heads import GatedHeads
from engine.models.layers.block import BlockSpec
from engine.models.layers.experts import Experts
from engine.models.layers.norm import Norm

_OTHER_NAMES = {
    "num_attention_groups": "num_key_value_heads",
    "num_experts": "n_routed_experts",
    "moe_num_experts": "n_routed_experts",
    "moe_top_k": "num_experts_per_tok",
    "share_expert_dims": "share_expert_dim",
    "norm_expert_weight": "norm_topk_prob",
    "moe_router_scaling_factor": "routed_scaling_factor",
}
_PER_LAYER = (
    *("layer_types", "mlp_layer_types", "moe_layer_freq", "rope_theta", "partial_rotary_factors"),
    *("swiglu_limits", "swiglu_limits_shared"),
)
_REQUIRED = {
    "use_qk_norm": True,
    "use_head_wise_attn_gate": True,
    "use_moe_router_bias": True,
    "moe_router_activation": "sigmoid",
    "scoring_func": "sigmoid",
    "sink": False,
}


def step3p5(config: HfConfig) -> DecoderSpec:
    layers = read.layer_indices(config)
    lists = {key: config.get(key) for key in _PER_LAYER if isinstance(config.get(key), list)}
    config = config.with_values(
        **{key: config.get(other) for other, key in _OTHER_NAMES.items() if config.has(other)},
        # The lists go on through the layers that predict further tokens.
        **{key: listed[: len(layers)] for key, listed in lists.items()},
        hidden_act="silu",
    ).with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=128_000, rms_norm_eps=1e-5
    )
    for key, only in _REQUIRED.items():
        config.require(key, only)
    if config.get("use_rope_layers"):
        config.refuse("use_rope_layers", "engine rotates in every layer")
    windows, sparse = read.windows(config, lambda _: False), _sparse_layers(config)
    kinds = config.each("layer_types", len(layers), HfConfig.text, ["full_attention"] * len(layers))

    def norm(name: str) -> Norm:
        return replace(read.norm(config, f"model.{name}"), unit_offset=True)

    def layer(i: int) -> LayerSpec:
        own, size = _of_layer(config, i, str(kinds[i])), read.head_size(config)
        q, k = (norm(f"layers.{i}.self_attn.{part}_norm") for part in "qk")
        inner = read.attention(
            own,
            i,
            rope=read_rope(own, size, partial=True),
            norms=(q, k, None),
            window=windows[i],
            scale=config.number("query_pre_attn_scalar", size) ** -0.5,
        )
        attention = GatedHeads(inner, f"{inner.name}.g_proj", inner.heads, inner.kv_heads)
        return (
            (norm(f"layers.{i}.input_layernorm"), attention),
            (norm(f"layers.{i}.post_attention_layernorm"), _feed_forward(config, i, sparse[i])),
        )

    extra = config.count("num_nextn_predict_layers", 0, least=0)
    return read.decoder(
        config,
        layer,
        final_norm=norm("norm"),
        renames=((r"moe\.router_bias$", "moe.gate.e_score_correction_bias"),),
        ignored=(*read.predicting_layers(len(layers), extra), "vit_large_projector.*"),
    )


def _sparse_layers(config: HfConfig) -> list[int]:
    layers, listed = read.layer_indices(config), config.get(key := "moe_layers_enum")
    if isinstance(listed, str):
        words = (word.strip() for word in listed.split(","))
        listed = [int(word) if word.isdecimal() else word for word in words if word]
    first = config.count("first_k_dense_replace", 3, least=0)
    sparse = config.with_values(**{key: listed}).indices(key, layers[first:])
    return read.sparse_layers(config, [int(i in sparse) for i in layers])


def _of_layer(config: HfConfig, i: int, kind: str) -> HfConfig:
    """With one layer's own heads and rotary settings."""
    rope = config.nested("rope_parameters").section(kind)
    if not rope:
        scaled = config.each("yarn_only_types", None, HfConfig.text, ["full_attention"])
        rope = config.section("rope_scaling") if kind in scaled else {}
    changes: dict[str, object] = {"rope_parameters": rope, "rope_scaling": None}
    for key in ("rope_theta", "partial_rotary_factors"):
        if isinstance(config.get(key), list):
            each = config.each(key, config.layer_count(), HfConfig.number)
            changes[key.removesuffix("s")] = each[i]
    if kind == "sliding_attention":
        other = config.nested("attention_other_setting")
        other.require("head_dim", read.head_size(config))
        heads = other.count("num_attention_heads", config.count("num_attention_heads"))
        changes["num_attention_heads"] = config.count("num_sliding_attention_heads", heads)
        if other.has("num_attention_groups"):
            changes["num_key_value_heads"] = other.count("num_attention_groups")
    return config.with_values(**changes)


def _feed_forward(config: HfConfig, i: int, sparse: int) -> BlockSpec:
    def limit(key: str) -> float | None:
        if not config.get(key):
            return None
        return config.each(key, config.layer_count(), lambda c, k: c.amount(k, 0))[i] or None

    dense = read.mlp(config, i, cap=limit("swiglu_limits_shared"))
    if not sparse:
        return dense
    name = f"model.layers.{i}"
    return Experts(
        f"{name}.moe",
        read.corrected_router(config, f"{name}.moe.gate", "n_routed_experts"),
        config.count("moe_intermediate_size"),
        "silu",
        replace(dense, name=f"{name}.share_expert", size=config.count("share_expert_dim")),
        cap=limit("swiglu_limits"),
        matrices=("gate_proj.weight", "up_proj.weight", "down_proj.weight"),
        layout="apart",
    )

"""Nemotron-H, which is also Nemotron 3. A layer is one block: Mamba 2, attention or an MLP."""

from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.hybrids import mamba
from engine.models.hf_config import HfConfig
from engine.models.layers.block import BlockSpec
from engine.models.layers.experts import Experts, Latent
from engine.models.layers.mlp import ACTIVATIONS, Mlp
from engine.models.layers.norm import Norm

_KINDS = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), "mamba"),
    **dict.fromkeys(("*", "attention", "full_attention"), "attention"),
    **dict.fromkeys(("-", "mlp"), "mlp"),
    **dict.fromkeys(("E", "moe"), "moe"),
}
_ACTIVATIONS = {name: (kind, False) for name, kind in ACTIVATIONS.items()}
_ACTIVATIONS["relu2"] = "relu", True  # It is squared.
_MAMBA_KEYS = (
    *("mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel", "expand"),
    *("use_bias", "use_conv_bias"),
)
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def nemotron_h(config: HfConfig) -> DecoderSpec:
    kinds = _kinds(config)
    config = config.with_values(
        **{key: config.get(older) for older, key in _OLDER_KEYS.items() if config.has(older)},
        num_hidden_layers=len(kinds),
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-5),
    ).with_defaults(
        num_key_value_heads=8,
        head_dim=config.count("attention_head_dim", 128),
        max_position_embeddings=4096,
        n_groups=8,
        ssm_state_size=128,
    )
    config.require("sliding_window", None)
    config.require("attention_bias", False)

    def norm(name: str) -> Norm:
        wide = config.flag("residual_in_fp32", False)
        return replace(read.norm(config, f"backbone.{name}"), fp32_residual=wide)

    def block(i: int) -> BlockSpec:
        name = f"backbone.layers.{i}.mixer"
        match kinds[i]:
            case "mamba":
                size = config.count("mamba_head_dim", 64)
                activation = config.choice("mamba_hidden_act", ACTIVATIONS, "silu")
                return replace(mamba(config, name, _MAMBA_KEYS, size), activation=activation)
            case "attention":
                return read.attention(config, i, name=name, rope=None)
            case "mlp":
                return _mlp(config, name, config.count("intermediate_size"))
        return _experts(config, name)

    def layer(i: int) -> LayerSpec:
        return ((norm(f"layers.{i}.norm"), block(i)),)

    return read.decoder(
        config,
        layer,
        "backbone.embeddings",
        final_norm=norm("norm_f"),
        renames=((r"^model\.", "backbone."), (r"^backbone\.embedding\.", "backbone.embeddings.")),
        ignored=("mtp.*",),
    )


def _kinds(config: HfConfig) -> list[str]:
    key = "layers_block_type"
    if not config.has(key):
        letters = config.text(key := "hybrid_override_pattern")
        config = config.with_values(**{key: letters and list(letters)})
    return config.each(key, None, lambda item, name: item.choice(name, _KINDS))


def _mlp(config: HfConfig, name: str, size: int) -> Mlp:
    kind, squared = config.choice("mlp_hidden_act", _ACTIVATIONS, "relu2")
    bias = config.flag("mlp_bias", False)
    return Mlp(f"{name}.up_proj", f"{name}.down_proj", size, kind, bias, squared=squared)


def _experts(config: HfConfig, name: str) -> Experts:
    config.require("n_shared_experts", 1)
    size = config.count("moe_shared_expert_intermediate_size")
    shared, latent = _mlp(config, f"{name}.shared_experts", size), None
    if width := config.count_or_none("moe_latent_size"):
        latent = Latent(f"{name}.fc1_latent_proj", f"{name}.fc2_latent_proj", width, shared.bias)
    return Experts(
        f"{name}.experts",
        read.corrected_router(config, f"{name}.gate", "n_routed_experts"),
        config.count("moe_intermediate_size"),
        shared.activation,
        shared,
        gated=False,
        squared=shared.squared,
        latent=latent,
        matrices=("up_proj", "down_proj"),
    )

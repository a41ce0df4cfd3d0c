"""DeepSeek V3, which is also R1 and V3.1, and V3.2."""

from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.rope import read_rope, rope_settings, yarn_gain
from engine.models.hf_config import HfConfig
from engine.models.layers.experts import Experts
from engine.models.layers.latent_attention import Indexer, LatentAttention


def deepseek_v3(config: HfConfig, indexed: bool = False) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=4096, q_lora_rank=1536)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    config.require("moe_layer_freq", 1)
    layers, first = read.layer_indices(config), config.count("first_k_dense_replace", 3, least=0)
    usual, kinds = ["dense" if i < first else "sparse" for i in layers], {"dense": 0, "sparse": 1}
    sparse = config.each("mlp_layer_types", len(layers), lambda c, k: c.choice(k, kinds), usual)

    def layer(i: int) -> LayerSpec:
        mlp = _experts(config, i) if sparse[i] else read.mlp(config, i)
        return read.layer(config, i, _attention(config, i, indexed), mlp)

    # Layers that predict further tokens follow the model's own.
    extra = min(config.count("num_nextn_predict_layers", 1, least=0), len(layers))
    ignored = tuple(f"model.layers.{len(layers) + i}.*" for i in range(extra))
    return read.decoder(config, layer, ignored=("*inv_freq", *ignored))


def deepseek_v32(config: HfConfig) -> DecoderSpec:
    config.require("rope_interleave", True)
    config.count("q_lora_rank")  # The indexer reads the compressed queries.
    return deepseek_v3(config.with_defaults(max_position_embeddings=163_840), indexed=True)


def _attention(config: HfConfig, i: int, indexed: bool) -> LatentAttention:
    name = f"model.layers.{i}.self_attn"
    nope_dim, rope_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    rope = read_rope(config, rope_dim)
    gain = yarn_gain(rope.factor, rope_settings(config).amount("mscale_all_dim", 0))
    indexer = None
    if indexed:
        size = config.count("index_head_dim", least=rope_dim + 1)
        heads, top_k = config.count("index_n_heads"), config.count("index_topk")
        indexer = Indexer(f"{name}.indexer", heads, size, top_k)
    return LatentAttention(
        name,
        config.count("num_attention_heads"),
        config.count_or_none("q_lora_rank"),
        config.count("kv_lora_rank"),
        nope_dim,
        rope_dim,
        config.count("v_head_dim"),
        replace(rope, interleaved=config.flag("rope_interleave", True)),
        scale=(nope_dim + rope_dim) ** -0.5 * gain**2,
        bias=config.flag("attention_bias", False),
        indexer=indexer,
    )


def _experts(config: HfConfig, i: int) -> Experts:
    name, size = f"model.layers.{i}.mlp", config.count("moe_intermediate_size")
    groups, kept = config.count("n_group", 8), config.count("topk_group", 4)
    router = read.router(
        config,
        f"{name}.gate",
        "n_routed_experts",
        scoring="sigmoid",
        normalized=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 2.5),
        groups=(groups, kept),
        wide=True,
    )
    each, rest = divmod(router.experts, groups)
    if rest or each < 2:
        config.refuse(
            "n_group", f"the {router.experts} experts must make equal groups of 2 or more"
        )
    if kept > groups or kept * each < router.top_k:
        config.refuse("topk_group", f"it must pick {router.top_k} experts from {groups} groups")
    shared = None
    if count := config.count("n_shared_experts", 1, least=0):
        shared = read.mlp(config, i, name=f"{name}.shared_experts", size=count * size)
    return Experts(f"{name}.experts", router, size, read.activation(config), shared)

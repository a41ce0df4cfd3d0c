"""DeepSeek V3, which is also R1 and V3.1, and V3.2. Kimi K2 is a V3."""

from collections.abc import Callable
from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.decoder.predictor import with_predictor
from engine.models.families import reading as read
from engine.models.families.rope import read_rope, rope_settings, yarn_gain
from engine.models.hf_config import HfConfig
from engine.models.layers.block import BlockSpec
from engine.models.layers.experts import Experts
from engine.models.layers.latent_attention import Indexer, LatentAttention


def deepseek_v3(config: HfConfig, indexed: bool = False) -> DecoderSpec:
    config = config.with_defaults(
        max_position_embeddings=4096,
        q_lora_rank=1536,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
    )

    def attention(i: int) -> LatentAttention:
        return replace(latent_attention(config, i), indexer=indexer(config, i) if indexed else None)

    return mixture(config, attention)


def deepseek_v32(config: HfConfig) -> DecoderSpec:
    config.require("rope_interleave", True)
    config.count("q_lora_rank")  # It has no default here.
    return deepseek_v3(config.with_defaults(max_position_embeddings=163_840), indexed=True)


def kimi_k25(config: HfConfig) -> DecoderSpec:
    """Its text model. transformers saves the layers under its name for the vision tower's."""
    return replace(deepseek_v3(config), renames=((r"^model\.blocks\.", "model.layers."),))


def mixture(
    config: HfConfig, attention: Callable[[int], BlockSpec], predicts: bool = True
) -> DecoderSpec:
    """A few dense layers and then experts, around any attention. With `predicts`, the layer after
    the last is of the same kind."""
    layers, first = read.layer_indices(config), config.count("first_k_dense_replace", 3, least=0)
    sparse = read.sparse_layers(config, [int(i >= first) for i in layers])
    shared = config.count("n_shared_experts", 1, least=0)

    def layer(i: int) -> LayerSpec:
        mlp = experts(config, i, shared) if sparse[min(i, layers[-1])] else read.mlp(config, i)
        return read.layer(config, i, attention(i), mlp)

    extra = config.count("num_nextn_predict_layers", 1, least=0)
    spec = read.decoder(config, layer, ignored=read.predicting_layers(len(layers), extra))
    return with_predictor(spec, layer(len(layers))) if extra and predicts else spec


def indexer(config: HfConfig, i: int) -> Indexer:
    config.count("q_lora_rank")  # It reads the compressed queries.
    size = config.count("index_head_dim", least=config.count("qk_rope_head_dim") + 1)
    heads, top_k = config.count("index_n_heads"), config.count("index_topk")
    return Indexer(f"model.layers.{i}.self_attn.indexer", heads, size, top_k)


def latent_attention(config: HfConfig, i: int) -> LatentAttention:
    name = f"model.layers.{i}.self_attn"
    nope_dim, rope_dim = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    rope = read_rope(config, rope_dim)
    gain = yarn_gain(rope.factor, rope_settings(config).amount("mscale_all_dim", 0))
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
    )


def experts(config: HfConfig, i: int, shared: int) -> Experts:
    """Every token also uses `shared` more."""
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    name, size = f"model.layers.{i}.mlp", config.count("moe_intermediate_size")
    router = read.corrected_router(config, f"{name}.gate", "n_routed_experts")
    mlp = read.mlp(config, i, name=f"{name}.shared_experts", size=shared * size) if shared else None
    return Experts(f"{name}.experts", router, size, read.activation(config), mlp)

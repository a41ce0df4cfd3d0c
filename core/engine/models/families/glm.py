"""GLM-4.5 to 4.7, and the later GLMs, which are built as DeepSeek's models are."""

from dataclasses import replace

from engine.models.decoder.decoder import DecoderSpec
from engine.models.families import deepseek
from engine.models.families import reading as read
from engine.models.families.rope import read_rope
from engine.models.hf_config import HfConfig
from engine.models.layers.attention import SelfAttention
from engine.models.layers.latent_attention import LatentAttention

_USUAL = {"rms_norm_eps": 1e-5, "max_position_embeddings": 202_752}


def glm4_moe(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        partial_rotary_factor=0.5,
        first_k_dense_replace=1,
    ).with_defaults(**_USUAL)
    rope = read_rope(config, read.head_size(config), partial=True)

    def attention(i: int) -> SelfAttention:
        norms = read.qk_norms(config, i) if config.flag("use_qk_norm", False) else (None,) * 3
        return read.attention(config, i, rope=rope, norms=norms, out_bias=False)

    return deepseek.mixture(config, attention)


def glm4_moe_lite(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        q_lora_rank=768, first_k_dense_replace=1, routed_scaling_factor=1.8, **_USUAL
    )
    return deepseek.mixture(config, lambda i: deepseek.latent_attention(config, i))


def glm5(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(routed_scaling_factor=2.5, **_USUAL)
    if config.has("num_experts"):
        config = config.with_values(n_routed_experts=config.count("num_experts"))
    config.require("rope_interleave", True)
    config.require("indexer_rope_interleave", True)
    selects = _selecting_layers(config)

    def attention(i: int) -> LatentAttention:
        owner = max(each for each in (*selects, config.layer_count()) if each <= i)
        indexer = replace(deepseek.indexer(config, owner), interleaved=True)
        return replace(deepseek.latent_attention(config, i), indexer=indexer)

    spec = deepseek.mixture(config, attention)
    others = (i for i in read.layer_indices(config) if i not in selects)
    unused = (f"model.layers.{i}.self_attn.indexer.*" for i in others)
    return replace(spec, ignored=(*spec.ignored, *unused), stage_starts=selects)


def _selecting_layers(config: HfConfig) -> tuple[int, ...]:
    """Those with an indexer. Any other attends to the keys that the last of them selected."""
    layers, key = read.layer_indices(config), "indexer_types"
    if not config.has(key) and config.has("index_topk_pattern"):
        pattern = config.get(key := "index_topk_pattern")
        config = config.with_values(**{key: list(pattern) if isinstance(pattern, str) else pattern})
    every = max(config.count("index_topk_freq", 1, least=0), 1)
    first = config.count("index_skip_topk_offset", 2, least=0) - 1
    usual = ["shared" if max(i - first, 0) % every else "full" for i in layers]
    kinds = {"full": True, "shared": False, "F": True, "S": False}
    selects = config.each(key, len(layers), lambda item, name: item.choice(name, kinds), usual)
    if not selects[0]:
        config.refuse(key, "the first layer needs an indexer of its own")
    return tuple(i for i in layers if selects[i])

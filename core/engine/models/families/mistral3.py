"""Ministral 3, and the text model of Mistral 3, which is that or Mistral."""

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.families.llama import mistral
from engine.models.families.multimodal import text_of
from engine.models.families.rope import rope_settings
from engine.models.hf_config import HfConfig

_ROPE = {  # Of a config that says nothing of it.
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, head_dim=128, max_position_embeddings=262_144, rms_norm_eps=1e-5
    )
    if not config.has("rope_scaling"):
        config = config.with_defaults(rope_parameters=_ROPE)
    rope, window = rope_settings(config), config.count_or_none("sliding_window")
    strength = rope.amount("llama_4_scaling_beta")
    temperature = (
        (rope.count("original_max_position_embeddings"), strength, 0) if strength else None
    )

    def layer(i: int) -> LayerSpec:
        attention = read.attention(config, i, window=window, temperature=temperature)
        return read.layer(config, i, attention, read.mlp(config, i))

    return read.decoder(config, layer)


def mistral3(config: HfConfig) -> DecoderSpec:
    families = {"mistral": mistral, "ministral3": ministral3}
    family = config.nested("text_config").choice("model_type", families, "mistral")
    return text_of(family)(config.with_defaults(tie_word_embeddings=True))

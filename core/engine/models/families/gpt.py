"""GPT-2 and gpt-oss."""

from engine.models.decoder.decoder import DecoderSpec, LayerSpec
from engine.models.families import reading as read
from engine.models.hf_config import HfConfig
from engine.models.layers.attention import SelfAttention
from engine.models.layers.experts import Experts
from engine.models.layers.mlp import ACTIVATIONS, Mlp
from engine.models.layers.norm import Norm
from engine.models.layers.vocabulary import Embedding


def gpt2(config: HfConfig) -> DecoderSpec:
    hidden, heads = config.count("n_embd"), config.count("n_head")
    context, eps = config.count("n_positions", 1024), config.number("layer_norm_epsilon", 1e-5)
    if hidden % heads:
        config.refuse("n_head", f"it must divide the {hidden} of n_embd")
    config.require("add_cross_attention", False)
    config = config.with_defaults(
        hidden_size=hidden,
        num_hidden_layers=config.layer_count("n_layer"),
        max_position_embeddings=context,
        tie_word_embeddings=True,
    )
    size, inner = hidden // heads, config.count("n_inner", 4 * hidden)
    kind = config.choice("activation_function", ACTIVATIONS, "gelu_new")

    def layer(i: int) -> LayerSpec:
        name = f"transformer.h.{i}"
        scale = size**-0.5 if config.flag("scale_attn_weights", True) else 1
        scale /= i + 1 if config.flag("scale_attn_by_inverse_layer_idx", False) else 1
        attention = SelfAttention(
            f"{name}.attn",
            heads,
            heads,
            size,
            rope=None,
            bias=True,
            scale=scale,
            fused="c_attn",
            out="c_proj",
            transposed=True,
        )
        mlp = Mlp(f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", inner, kind, transposed=True)
        first, second = (Norm(f"{name}.ln_{n}", eps, layer_norm=True) for n in (1, 2))
        return (first, attention), (second, mlp)

    table, positions = "transformer.wte", ("transformer.wpe", context)
    return read.decoder(
        config,
        layer,
        table,
        embedding=Embedding(table, config.count("vocab_size"), positions=positions),
        final_norm=Norm("transformer.ln_f", eps, layer_norm=True),
        renames=((r"^(?=wte|wpe|h\.|ln_f)", "transformer."),),
        ignored=("*.attn.bias", "*.attn.masked_bias"),  # causal masks
    )


def gpt_oss(config: HfConfig) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        sliding_window=128,
        max_position_embeddings=131_072,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        attention_bias=True,
    )
    windows = read.windows(config, lambda i: i % 2 == 0)

    def layer(i: int) -> LayerSpec:
        name = f"model.layers.{i}.mlp"
        experts = Experts(
            f"{name}.experts",
            read.router(config, f"{name}.router", bias=True),
            config.count("intermediate_size"),
            "silu",
            bias=True,
            clamped=(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)),
            matrices=("gate_up_proj", "down_proj"),
            layout="interleaved",
        )
        attention = read.attention(config, i, window=windows[i], sinks=True)
        return read.layer(config, i, attention, experts)

    return read.decoder(config, layer)

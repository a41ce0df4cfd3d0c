"""The image encoders of mmproj files. Their tensors get the names that `towers` has for them."""

from typing import Any

from engine.models.checkpoint.gguf_files import restoring as undo
from engine.models.checkpoint.gguf_files.config import unsupported
from engine.models.checkpoint.gguf_files.family import GgufFamily, Names
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.checkpoint.gguf_files.mmproj import Projection, Projector
from engine.models.families.gguf.usual import Json, gated_mlp
from engine.plugin import EngineError

_CONTROL = 3  # of tokenizer.ggml.token_type
_QWENS = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "qwen4exp")
_QWEN_AREA = {"shortest_edge": 256**2, "longest_edge": 4096**2}  # Files lack it.


def _tower(header: Header, **more: Any) -> Json:
    """What every kind's vision_config has."""
    keys = header.keys
    hidden, heads = keys.count("embedding_length"), keys.count("attention.head_count")
    return {
        "num_hidden_layers": keys.layer_count("block_count"),
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_attention_heads": heads,
        "head_dim": (header.outputs("attn_q") or hidden) // heads,
        "patch_size": keys.count("patch_size"),
        "image_size": keys.count("image_size"),
        **more,
    }


def _config(kind: str, tower: Json, model: Header, *tokens: str, **more: Any) -> Json:
    """The image token is the first of `tokens` that the model has."""
    texts, types = (model.metadata.get(f"tokenizer.ggml.{end}") for end in ("tokens", "token_type"))
    listed = enumerate(zip(texts or (), types or (), strict=False))
    controls = {text: index for index, (text, type) in listed if type == _CONTROL}
    if (token := next((controls[text] for text in tokens if text in controls), None)) is None:
        raise EngineError(
            f"The model has no control token {tokens[0]}, which images need. Use another file."
        )
    return {"vision_kind": kind, "vision_config": tower, "image_token_id": token, **more}


def _tensors(layers: str, names: Names, ends: Names) -> GgufFamily:
    return GgufFamily("", "", names, ends=ends, layers=f"vision.{layers}")


def _attention(name: str, out: str) -> dict[str, str]:
    return {f"attn_{part}": f"{name}.{part}_proj" for part in "qkv"} | {"attn_out": f"{name}.{out}"}


def _siglip(header: Header, connector: Names) -> tuple[Json, GgufFamily]:
    tower = _tower(header, layer_norm_eps=header.keys.number("attention.layer_norm_epsilon"))
    # The first files had the two names the other way round.
    swapped = header.outputs("ffn_down") != tower["hidden_size"]
    mlp = zip(("ffn_up", "ffn_down")[:: -1 if swapped else 1], ("mlp.fc1", "mlp.fc2"), strict=True)
    names = _attention("self_attn", "out_proj") | {"ln1": "layer_norm1", "ln2": "layer_norm2"}
    ends = {
        "patch_embd": "vision.embeddings.patch_embedding",
        "position_embd": "vision.embeddings.position_embedding",
        "post_ln": "vision.post_layernorm",
    }
    return tower, _tensors("encoder.layers", names | dict(mlp), {**ends, **connector})


def _idefics3(header: Header, model: Header) -> Projection:
    tower, tensors = _siglip(header, {"mm.model.fc": "projector.modality_projection.proj"})
    factor = header.keys.count("projector.scale_factor", 2)
    edge = header.keys.count("preproc_image_size", 4 * tower["image_size"])
    config = _config("idefics3", tower, model, "<image>", scale_factor=factor)
    return Projection(config, {"size": {"longest_edge": edge}}, tensors)


def _gemma3(header: Header, model: Header) -> Projection:
    connector: Names = {
        "mm.input_projection.weight": "projector.mm_input_projection_weight",
        "mm.soft_emb_norm": ("projector.mm_soft_emb_norm", undo.less_one),
    }
    tower, tensors = _siglip(header, connector)
    side = tower["image_size"] // tower["patch_size"]
    tokens = (side // header.keys.count("projector.scale_factor", 4)) ** 2
    # Most files end their vocabulary before the first. Its row is never read, so any will do.
    stand_ins = "<image_soft_token>", "<pad>"
    config = _config("gemma3", tower, model, *stand_ins, mm_tokens_per_image=tokens)
    return Projection(config, {}, tensors)


def _gemma4(header: Header, model: Header) -> Projection:
    tower = _tower(
        header,
        rms_norm_eps=header.keys.number("attention.layer_norm_epsilon"),
        pooling_kernel_size=header.keys.count("projector.scale_factor", 3),
        position_embedding_size=header.outputs("position_embd"),
        standardize="std_bias" in header.entries,
        use_clipped_linears=bool(header.find("attn_q.input_max")),
    )
    matrices = {**_attention("self_attn", "o_proj"), **gated_mlp("", "mlp")}
    bounds = ("input_min", "input_max", "output_min", "output_max")
    names: Names = {
        **matrices,
        **{
            f"{a}.{end}": (f"{b}.{end}", undo.scalar) for a, b in matrices.items() for end in bounds
        },
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    ends: Names = {
        "patch_embd": ("vision.patch_embedder.input_proj", undo.by_pixel),
        "position_embd.weight": "vision.patch_embedder.position_embedding_table",
        "std_bias": "vision.std_bias",
        "std_scale": "vision.std_scale",
        "mm.input_projection": "projector.embedding_projection",
    }
    # Files lack it. Of the published models, those with per-layer inputs are causal throughout.
    causal = "per_layer_token_embd.weight" in model.entries
    text = {
        "use_bidirectional_attention": None if causal else "vision",
        "pad_token_id": model.metadata.get("tokenizer.ggml.padding_token_id", 0),
    }
    config = _config("gemma4", tower, model, "<|image|>", **text)
    return Projection(config, {}, _tensors("encoder.layers", names, ends))


def _qwen(header: Header, model: Header) -> Projection:
    deep = [i for i, flag in enumerate(header.keys.get("is_deepstack_layers", ())) if flag]
    if len(deep) != (taken := model.keys.count("n_deepstack_layers", 0, least=0)):
        raise EngineError(
            f"The mmproj file has {len(deep)} deepstack layers, but the model takes {taken}. Give "
            "the one that was published with the model."
        )
    tower = _tower(
        header,
        spatial_merge_size=header.keys.count("spatial_merge_size", 2),
        num_position_embeddings=header.outputs("position_embd"),
        deepstack_visual_indexes=deep,
    )
    names = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
    names |= {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
    merger = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
    ends: Names = {
        "patch_embd.weight patch_embd.weight.1": ("vision.patch_embed.proj.weight", undo.frames),
        "patch_embd.bias": "vision.patch_embed.proj.bias",
        "position_embd": "vision.pos_embed",
        "post_ln": "vision.merger.norm",
        "mm.0": "vision.merger.linear_fc1",
        "mm.2": "vision.merger.linear_fc2",
        **{
            f"deepstack.{layer}.{theirs}": f"vision.deepstack_merger_list.{index}.{ours}"
            for index, layer in enumerate(deep)
            for theirs, ours in merger.items()
        },
    }
    config = _config("qwen3_vl", tower, model, "<|image_pad|>")
    return Projection(config, {"size": _QWEN_AREA}, _tensors("blocks", names, ends))


def _pixtral(header: Header, model: Header) -> Projection:
    if "mm.patch_merger.weight" not in header.entries:
        raise unsupported("Pixtral's encoder with no patch merger", "a Mistral 3 model")
    tower = _tower(header, hidden_act="gelu" if header.keys.get("use_gelu") else "silu")
    names: Names = {
        **_attention("attention", "o_proj"),
        **{f"attn_{part}": (f"attention.{part}_proj", undo.unpaired) for part in "qk"},
        **gated_mlp("", "feed_forward"),
        "ln1": "attention_norm",
        "ln2": "ffn_norm",
    }
    ends = {
        "patch_embd": "vision.patch_conv",
        "pre_ln": "vision.ln_pre",
        "mm.input_norm": "projector.norm",
        "mm.patch_merger": "projector.patch_merger.merging_layer",
        "mm.1": "projector.linear_1",
        "mm.2": "projector.linear_2",
        "token_embd.img_break": "vision.head.break",  # A copy of a row of the model's embedding.
    }
    more = {
        "spatial_merge_size": header.keys.count("spatial_merge_size", 2),
        "multimodal_projector_bias": "mm.1.bias" in header.entries,
    }
    size = {"longest_edge": header.keys.count("preproc_image_size", tower["image_size"])}
    config = _config("mistral3", tower, model, "[IMG]", **more)
    return Projection(config, {"size": size}, _tensors("transformer.layers", names, ends))


PROJECTORS = {
    "idefics3": Projector(("llama",), _idefics3),
    "gemma3": Projector(("gemma3",), _gemma3),
    "gemma4v": Projector(("gemma4",), _gemma4),
    "qwen3vl_merger": Projector(_QWENS, _qwen),
    "pixtral": Projector(("llama", "mistral3"), _pixtral),
}
"""By `clip.projector_type`."""

"""Tiny random models whose images differ in size, and transformers as their reference."""

import json
import sys
from pathlib import Path

import torch
import transformers

from engine import SamplingParams
from tests.support.images import Reference, noise, question
from tests.support.tiny_tokenizer import VOCAB_SIZE, save_tiny_tokenizer

GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
CHATS = [
    question(noise(70, 41), "What is this?"),
    question("Compare these three", noise(20, 90, 1), noise(9, 7, 2), "and", noise(70, 41)),
    question("No image here."),
]
SMALL = {"dtype": "float32", "kv_cache_memory_bytes": "8M", "cpu_threads": 1}

_TEXT = {
    "vocab_size": VOCAB_SIZE + 8,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.2}
_QWEN_TOWER = _TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 25}
_QWEN_TOWER |= {"out_hidden_size": 32}
_DEEP_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
_PIXTRAL = _TOWER | {"model_type": "pixtral", "num_hidden_layers": 3, "num_attention_heads": 2}
_PIXTRAL |= {"image_size": 48}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
_GEMMA_TOWER |= {"num_key_value_heads": 2, "position_embedding_size": 900}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_QWEN3 = {"rope_parameters": _MROPE}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = {
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
_QWEN4 = _QWEN3_5 | {"hc_count": 3, "hc_lowrank": 8, "indexer_n_heads": 24, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 24, "indexer_budget": 12, "indexer_compress_ratio": 4}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 32.0, "llama_4_scaling_beta": 0.3}
_YARN |= {"original_max_position_embeddings": 32, "mscale": 1.0, "mscale_all_dim": 1.0}
_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 40,
    "global_head_dim": 32,
    "pad_token_id": 2,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": VOCAB_SIZE + 8,
}
# By case: the model type, and what differs in the text model and in the tower.
CASES = {
    "qwen3_vl": ("qwen3_vl", _QWEN3, _DEEP_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN3 | _EXPERTS, _DEEP_TOWER),
    "qwen3_5": ("qwen3_5", _QWEN3_5, _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5 | _SHARED, _QWEN_TOWER),
    "qwen4": ("qwen4", _QWEN4, _QWEN_TOWER),
    "qwen4_moe": ("qwen4_moe", _QWEN4 | _SHARED | _NGRAMS | {"eos_token_id": 2}, _QWEN_TOWER),
    "qwen4_exp": ("qwen4_exp", _QWEN4 | _SHARED, _QWEN_TOWER),
    "mistral3": ("mistral3", {"model_type": "mistral", "sliding_window": None}, _PIXTRAL),
    "ministral3": (
        "mistral3",
        {"model_type": "ministral3", "rope_parameters": _YARN},
        _PIXTRAL | {"hidden_act": "silu"},
    ),
    "gemma4": (
        "gemma4",
        _GEMMA | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        _GEMMA_TOWER | {"standardize": True},
    ),
    "gemma4_small": (
        "gemma4",
        _GEMMA | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
        _GEMMA_TOWER | {"use_clipped_linears": True},
    ),
}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
# By the start of a model type: its special tokens, the image's first, and its processor's settings.
_STYLES = {
    "qwen": (
        {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"}
        | {"vision_end_token": "<|vision_end|>", "video_token": "<|video_pad|>"},
        _COLOURS | {"size": {"shortest_edge": 256, "longest_edge": 2000}, "patch_size": 4},
    ),
    "mistral": (
        {
            "image_token": "[IMG]",
            "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
        },
        _COLOURS | {"size": {"longest_edge": 48}, "patch_size": 4},
    ),
    "gemma": (
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        {"max_soft_tokens": 70, "patch_size": 4, "image_mean": [0.0] * 3, "image_std": [1.0] * 3},
    ),
}
# As Mistral's does, it takes a string or parts, but a tool's result only as a string.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}: "
    "{% if message.content is string or message.role == 'tool' %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def _style(model_type):
    return next(style for style in _STYLES if model_type.startswith(style))


def save_tower(folder, case, text=(), tower=(), processor=()):
    """The last three are changes to the case."""
    model_type, own_text, own_tower = CASES[case]
    tokens, settings = _STYLES[style := _style(model_type)]
    ids = {"image_token_id": VOCAB_SIZE}
    if style == "qwen":
        ids |= {"vision_start_token_id": VOCAB_SIZE + 1, "video_token_id": VOCAB_SIZE + 3}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=_TEXT | json.loads(json.dumps(own_text)) | dict(text),
        vision_config=own_tower | dict(tower),
        tie_word_embeddings=style == "gemma",
        **ids,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for name, values in model.state_dict().items():
            if name.endswith(("put_min", "put_max")):
                values.uniform_(1, 2).mul_(1 if name.endswith("max") else -1)
            elif name.endswith(("std_bias", "std_scale", "position_embedding_table")):
                values.normal_()
            elif values.is_floating_point() and (values.dim() == 1 or not values.any()):
                values += 0.2 * torch.randn_like(values)  # Ones and zeros would hide faults.
        if style == "gemma":  # Its embedding is scaled up and tied, so it would repeat itself.
            model.get_input_embeddings().weight *= 0.4
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings | dict(processor)))
    image = "<|vision_start|>{}<|vision_end|>" if style == "qwen" else "{}"
    template = _TEMPLATE.replace("IMAGE", image.format(tokens["image_token"]))
    return save_tiny_tokenizer(
        folder, tokens.values(), chat_template=template, extra_special_tokens=tokens
    )


def image_processor(style):
    name = {"qwen": "Qwen2VL", "mistral": "Pixtral", "gemma": "Gemma4"}[style]
    return getattr(transformers, f"{name}ImageProcessorPil")


def _pixtral_processor():
    """Its module takes one function from the image processor that needs torchvision."""
    from transformers.models.pixtral import image_processing_pil_pixtral as pillow

    name = "transformers.models.pixtral.image_processing_pixtral"
    sys.modules.setdefault(name, pillow)
    from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    return PixtralProcessor


class TowerReference(Reference):
    def __init__(self, folder):
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        config, tokenizer = self.model.config, transformers.AutoTokenizer.from_pretrained(folder)
        images = image_processor(style := _style(config.model_type)).from_pretrained(folder)
        if style == "mistral":
            patch = config.vision_config.patch_size
            self.processor = _pixtral_processor()(images, tokenizer, patch, 2)
            return
        whole = transformers.Qwen3VLProcessor if style == "qwen" else transformers.Gemma4Processor

        class WithoutVideo(whole):  # Its processor would need torchvision.
            def check_argument_for_proper_class(self, *_):
                pass

        others = {"feature_extractor": None} if style == "gemma" else {}
        self.processor = WithoutVideo(
            image_processor=images, tokenizer=tokenizer, video_processor=None, **others
        )
